"""One step of a controller as an ONNX model, with its carry in one vector."""

from importlib import metadata
from typing import Any

import numpy as np
import onnx
from jaxtyping import Array, Bool, Float

from halfsight.exporters.memory import MemoryLayout
from halfsight.exporters.translator import trace_graph

# Read by onnxruntime 1.14 and later.
OPSET, IR_VERSION = 18, 8


def build_onnx_model(controller: Any, title: str) -> onnx.ModelProto:
    """Translate one step of `controller`.

    Args:
        controller: Has `spec`, `reset()` and `act(obs, legal, carry)`.
        title: Names the policy in the model's description.

    Returns:
        A model from `obs`, `legal` and `memory` to `actions` and `next_memory`.

    Raises:
        UsageError: If an operation, or the type of a leaf of the carry, is unsupported.
    """
    spec, layout = controller.spec, MemoryLayout(controller.reset())

    def step(
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        memory: Float[Array, " memory"],
    ) -> tuple[Array, Float[Array, " memory"]]:
        actions, next_carry = controller.act(obs, legal, layout.unpack_carry(memory))
        return actions, layout.pack_carry(next_carry)

    inputs = {
        "obs": np.zeros((spec.agents, spec.obs_size), np.float32),
        "legal": np.ones((spec.agents, spec.actions), bool),
        "memory": np.zeros(layout.size, np.float32),
    }
    graph = trace_graph(step, inputs, ("actions", "next_memory"))
    if spec.obs_offsets:
        _subtract_offsets(graph, spec.dense_obs_offsets)
    model = onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="halfsight",
        producer_version=metadata.version("halfsight"),
        doc_string=f"The decentralised policy of {title}.",
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def _subtract_offsets(
    graph: onnx.GraphProto, offsets: Float[np.ndarray, "agent feature"]
) -> None:
    """Make `obs` a float64 input, from whose nonzero values `offsets` are taken."""
    for node in graph.node:
        node.input[:] = ["obs_float32" if x == "obs" else x for x in node.input]
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    graph.initializer.append(onnx.numpy_helper.from_array(offsets, "obs_offsets"))
    operations = [
        ("Cast", ["obs"], "obs_nonzero", {"to": onnx.TensorProto.BOOL}),
        ("Sub", ["obs", "obs_offsets"], "obs_shifted", {}),
        ("Where", ["obs_nonzero", "obs_shifted", "obs"], "obs_centred", {}),
        ("Cast", ["obs_centred"], "obs_float32", {"to": onnx.TensorProto.FLOAT}),
    ]
    for index, (op_type, inputs, output, attributes) in enumerate(operations):
        node = onnx.helper.make_node(op_type, inputs, [output], output, **attributes)
        graph.node.insert(index, node)
