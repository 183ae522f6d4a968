"""Reads and writes at computed indices.

Each becomes an access to the flattened operand. ONNX rejects indices that are out of
bounds, so they are clamped, and then filled or dropped if JAX's mode says so.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from halfsight.exporters.onnx_graph import Graph, Operand
from halfsight.exporters.rules.elementwise import cast_to_number, restore_boolean
from halfsight.exporters.rules.registry import RULES
from halfsight.exporters.rules.shapes import reshape_array, take_indices


class _Access(NamedTuple):
    """For each element that is read or written, where it is in the operand."""

    flat_indices: Any
    is_in_bounds: Any


def _compute_access(
    graph: Graph,
    operand_shape: Sequence[int],
    shape: Sequence[int],
    starts: Mapping[int, Operand],
    window_axes: Mapping[int, int],
    batch_axes: Mapping[int, int],
) -> _Access:
    """Locate the elements of windows that have computed starts.

    Args:
        graph: Receives the nodes.
        operand_shape: The shape of the array that is indexed.
        shape: The shape of the result of a read, or of the updates of a write.
        starts: By operand axis, the window's start. Each broadcasts to `shape`.
        window_axes: By operand axis, the axis of `shape` that runs along the window.
        batch_axes: By operand axis, the axis of `shape` that is mapped with it.
    """
    strides = [
        math.prod(operand_shape[axis + 1 :]) for axis in range(len(operand_shape))
    ]
    positions = np.indices(shape, np.int64, sparse=True)
    flat_indices: Any = np.zeros((), np.int64)
    for axis, position_axis in {**window_axes, **batch_axes}.items():
        flat_indices = flat_indices + positions[position_axis] * strides[axis]
    is_in_bounds: Any = np.True_
    for axis, start in starts.items():
        window_size = shape[window_axes[axis]] if axis in window_axes else 1
        start = graph.cast(start, np.int64)
        limit = np.int64(operand_shape[axis] - window_size)
        clamped = graph.add_node("Clip", start, np.int64(0), limit)
        is_unchanged = graph.add_node("Equal", clamped, start)
        is_in_bounds = graph.add_node("And", is_in_bounds, is_unchanged)
        offset = graph.add_node("Mul", clamped, np.int64(strides[axis]))
        flat_indices = graph.add_node("Add", flat_indices, offset)
    return _Access(graph.add_node("Expand", flat_indices, list(shape)), is_in_bounds)


def _compute_indexed_access(
    graph: Graph, x: Operand, indices: Operand, shape: Sequence[int], numbers: Any
) -> _Access:
    """Apply gather's or scatter's dimension numbers, whose fields correspond."""
    window, collapsed, index_map, operand_batch, indices_batch = numbers
    index_axes = [axis for axis in range(len(shape)) if axis not in window]
    start_shape = [1 if axis in window else size for axis, size in enumerate(shape)]
    starts = {}
    for component, axis in enumerate(index_map):
        start = take_indices(graph, indices, np.array(component), len(index_axes))
        starts[axis] = reshape_array(graph, start, start_shape)
    sliced = [i for i in range(len(x.shape)) if i not in (*collapsed, *operand_batch)]
    batch = [index_axes[axis] for axis in indices_batch]
    window_axes = dict(zip(sliced, window, strict=True))
    batch_axes = dict(zip(operand_batch, batch, strict=True))
    return _compute_access(graph, x.shape, shape, starts, window_axes, batch_axes)


def _compute_slice_access(
    graph: Graph, x: Operand, starts: Sequence[Operand], shape: Sequence[int]
) -> _Access:
    axes = {axis: axis for axis in range(len(shape))}
    return _compute_access(graph, x.shape, shape, dict(enumerate(starts)), axes, {})


def _flatten_array(graph: Graph, x: Operand) -> Operand:
    return reshape_array(graph, x, [math.prod(x.shape)])


def _write_elements(
    graph: Graph, x: Operand, flat_indices: Any, updates: Operand, reduction: str
) -> Any:
    """Update `x`. The index `x.size` refers to an extra element, which is discarded."""
    flat = _flatten_array(graph, cast_to_number(graph, x))
    extended = graph.add_node("Concat", flat, np.zeros(1, flat.dtype), axis=0)
    written = graph.add_node(
        "ScatterElements",
        extended,
        graph.add_node("Reshape", flat_indices, [-1]),
        _flatten_array(graph, cast_to_number(graph, updates)),
        reduction=reduction,
    )
    result = graph.add_node(
        "Reshape", graph.add_node("Slice", written, [0], [-1]), x.shape
    )
    return restore_boolean(graph, result, x.dtype)


@RULES.register("gather")
def _convert_gather(
    graph: Graph,
    out: Any,
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Any:
    if mode.name not in ("CLIP", "PROMISE_IN_BOUNDS", "FILL_OR_DROP"):
        raise NotImplementedError(f"in the mode {mode.name}")
    access = _compute_indexed_access(graph, x, indices, out.shape, dimension_numbers)
    flat = _flatten_array(graph, cast_to_number(graph, x))
    result = graph.add_node("Gather", flat, access.flat_indices)
    if mode == GatherScatterMode.FILL_OR_DROP:
        fill = np.array(fill_value, flat.dtype)
        result = graph.add_node("Where", access.is_in_bounds, result, fill)
    return restore_boolean(graph, result, out.dtype)


@RULES.register_variants(
    {"scatter": "none"}
    | {
        f"scatter{separator}{reduction}": reduction
        for reduction in ("add", "sub", "mul", "min", "max")
        for separator in "-_"
    }
)
def _convert_scatter(
    reduction: str,
    graph: Graph,
    out: Any,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    update_jaxpr: Any = None,
    **_: Any,
) -> Any:
    if reduction == "none" and update_jaxpr is not None:
        raise NotImplementedError("with a function, as in `x.at[i].apply(f)`,")
    if math.prod(updates.shape) == 0:
        return x
    if reduction == "sub":
        negated = graph.add_node("Neg", updates)
        reduction, updates = "add", graph.make_value(negated, updates.shape, out.dtype)
    flat_indices, is_in_bounds = _compute_indexed_access(
        graph, x, indices, updates.shape, dimension_numbers
    )
    if mode != GatherScatterMode.CLIP:
        flat_indices = graph.add_node(
            "Where", is_in_bounds, flat_indices, np.int64(out.size)
        )
    return _write_elements(graph, x, flat_indices, updates, reduction)


@RULES.register("dynamic_slice")
def _convert_dynamic_slice(
    graph: Graph, out: Any, x: Operand, *starts: Operand, **_: Any
) -> Any:
    access = _compute_slice_access(graph, x, starts, out.shape)
    return graph.add_node("Gather", _flatten_array(graph, x), access.flat_indices)


@RULES.register("dynamic_update_slice")
def _convert_dynamic_update(
    graph: Graph, out: Any, x: Operand, updates: Operand, *starts: Operand
) -> Any:
    if math.prod(updates.shape) == 0:
        return x
    access = _compute_slice_access(graph, x, starts, updates.shape)
    return _write_elements(graph, x, access.flat_indices, updates, "none")
