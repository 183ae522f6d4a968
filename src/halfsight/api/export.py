"""`export`: a run's decentralised policy as one ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfsight.api.load_policy import load_policy
from halfsight.methods.registry import METHODS
from halfsight.storage.run_directory import Run
from halfsight.utils.files import PathLike, atomic_write, prepare_output_file
from halfsight.utils.imports import import_extra


def export(
    run: PathLike,
    task: Any = None,
    *,
    out: PathLike = "policy.onnx",
    best: bool = False,
    method: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Write one step of a run's decentralised policy as an ONNX file.

    The model maps `obs` [agent, feature], `legal` [agent, action] and `memory` to
    `actions` and `next_memory`. `memory` is one vector, zero at an episode's start.

    Args:
        run: A run directory.
        task: Only for a method that needs an oracle route, which becomes part of the
            file. It defaults to the run's own task, unless that is user code.
        out: The output path, which must end in `.onnx`.
        best: Use the run's best policy instead of its last.
        method: As for `load_policy`.
        settings: As for `load_policy`.

    Returns:
        The path of the file.

    Raises:
        UsageError: If the `onnx` extra is missing, the run cannot be read, or the
            policy uses an operation that cannot be exported.
    """
    stored_run = Run.open(run)
    import_extra("onnx", "onnx", "Export")
    entry = METHODS.get(stored_run.get_method_and_task()[0])
    if entry and "oracle_route" in entry.required_capabilities:
        task = stored_run.resolve_task_source(task, "export")

    from halfsight.exporters.onnx_model import build_onnx_model

    controller = load_policy(
        stored_run.path, best=best, task=task, method=method, settings=settings
    ).controller
    model = build_onnx_model(
        controller,
        " on ".join(
            name.rpartition("/")[2] for name in stored_run.get_method_and_task()
        ),
    )
    with atomic_write(path := prepare_output_file(out, ".onnx")) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
    return path
