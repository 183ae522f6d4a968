from pathlib import Path

import onnx

import halfsight as hs


def test_every_exported_node_has_a_unique_name(tmp_path):
    # onnxruntime 1.19 needs this. .ci/lowest loads exported files in that version.
    run = Path(__file__).parents[1] / "storage/stored/format-1/mappo"
    nodes = onnx.load(hs.export(run, out=tmp_path / "policy.onnx")).graph.node
    assert len({node.name for node in nodes} - {""}) == len(nodes) > 0
