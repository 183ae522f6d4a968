"""Reductions over whole axes, over sliding windows, and over prefixes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from halfsight.exporters.onnx_graph import Graph, Operand, Value
from halfsight.exporters.rules.elementwise import cast_to_number, restore_boolean
from halfsight.exporters.rules.registry import RULES
from halfsight.exporters.rules.shapes import pad_array, take_indices

_OP_TYPES = {name: f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}


@RULES.register_variants(
    {f"reduce_{name}": op_type for name, op_type in _OP_TYPES.items()}
)
def _convert_reduction(
    op_type: str, graph: Graph, out: Any, x: Operand, *, axes: Any, **_: Any
) -> Any:
    if not axes:
        return x
    if op_type == "ReduceSum" and out.dtype == np.int32:
        # onnxruntime's sum saturates, where JAX's wraps around.
        total = graph.add_node(op_type, graph.cast(x, np.int64), axes, keepdims=0)
        return graph.cast(total, out.dtype)
    result = graph.add_node(op_type, cast_to_number(graph, x), axes, keepdims=0)
    return restore_boolean(graph, result, out.dtype)


@RULES.register_variants({"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"})
def _convert_logical_reduction(
    op_type: str, graph: Graph, out: Any, x: Operand, **options: Any
) -> Any:
    if out.dtype != bool:
        raise NotImplementedError("on integers")
    return _convert_reduction(op_type, graph, out, x, **options)


@RULES.register_variants({"argmax": "ArgMax", "argmin": "ArgMin"})
def _convert_index_reduction(
    op_type: str, graph: Graph, out: Any, x: Operand, *, axes: Any, **_: Any
) -> Any:
    # onnxruntime 1.19 has no int64 kernel.
    x = graph.cast(x, np.float64) if x.dtype == np.uint32 else cast_to_number(graph, x)
    return graph.cast(graph.add_node(op_type, x, axis=axes[0], keepdims=0), out.dtype)


@RULES.register_variants(
    {f"reduce_window_{name}": _OP_TYPES[name] for name in ("sum", "max", "min")}
)
def _convert_pooling(
    op_type: str,
    graph: Graph,
    out: Any,
    x: Operand,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Any:
    """Reduce one axis at a time. ONNX's pooling operators fix the layout and type."""
    x = cast_to_number(graph, x)
    widths = [(*pair, d - 1) for pair, d in zip(padding, base_dilation, strict=True)]
    x = pad_array(graph, x, _get_identity(op_type, x.dtype), widths)
    for axis, (size, stride, dilation) in enumerate(
        zip(window_dimensions, window_strides, window_dilation, strict=True)
    ):
        if size > 1 or stride > 1:
            starts = np.arange(out.shape[axis]) * stride
            x = _reduce_windows(
                graph, op_type, x, axis, starts, np.arange(size) * dilation
            )
    return restore_boolean(graph, x, out.dtype)


@RULES.register("cumsum")
def _convert_cumulative_sum(
    graph: Graph, out: Any, x: Operand, *, axis: int, reverse: bool
) -> Any:
    return graph.add_node("CumSum", x, np.int64(axis), reverse=int(reverse))


@RULES.register_variants(
    {f"cum{name}": _OP_TYPES[name] for name in ("prod", "max", "min")}
)
def _convert_cumulative_reduction(
    op_type: str, graph: Graph, out: Any, x: Operand, *, axis: int, reverse: bool
) -> Any:
    positions = np.arange(size := x.shape[axis])
    widths: list[Sequence[int]] = [(0, 0, 0)] * out.ndim
    widths[axis] = (0, size - 1, 0) if reverse else (size - 1, 0, 0)
    x = pad_array(graph, x, _get_identity(op_type, x.dtype), widths)
    return _reduce_windows(graph, op_type, x, axis, positions, positions)


def _reduce_windows(
    graph: Graph,
    op_type: str,
    x: Operand,
    axis: int,
    starts: np.ndarray,
    offsets: np.ndarray,
) -> Value:
    """Along `axis`, reduce the elements at `start + offsets` for each start."""
    windows = take_indices(graph, x, np.add.outer(starts, offsets), axis)
    shape = (*x.shape[:axis], len(starts), *x.shape[axis + 1 :])
    return Value(
        graph.add_node(op_type, windows, [axis + 1], keepdims=0), shape, x.dtype
    )


def _get_identity(op_type: str, dtype: Any) -> np.ndarray:
    """Return the element that leaves the reduction's result unchanged."""
    low, high = -np.inf, np.inf
    if not jnp.issubdtype(dtype, jnp.floating):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    identities = {"ReduceSum": 0, "ReduceProd": 1, "ReduceMax": low, "ReduceMin": high}
    return np.array(identities[op_type], dtype)
