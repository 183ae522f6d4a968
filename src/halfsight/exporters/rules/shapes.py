"""Operations that move or repeat elements in a fixed pattern."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from halfsight.exporters.onnx_graph import Graph, Operand, Value
from halfsight.exporters.rules.registry import RULES


def reshape_array(graph: Graph, x: Operand, shape: Sequence[int]) -> Operand:
    """Reshape `x`, with a node only if one is needed."""
    if not isinstance(x, Value):
        return x.reshape(shape)
    if x.shape == (shape := tuple(shape)):
        return x
    return Value(graph.add_node("Reshape", x, shape), shape, x.dtype)


def transpose_array(graph: Graph, x: Operand, axes: Sequence[int]) -> Operand:
    """Permute the axes of `x`, with a node only if one is needed."""
    if not isinstance(x, Value):
        return x.transpose(axes)
    if list(axes) == sorted(axes):
        return x
    shape = tuple(x.shape[axis] for axis in axes)
    return Value(graph.add_node("Transpose", x, perm=list(axes)), shape, x.dtype)


def take_indices(graph: Graph, x: Operand, indices: np.ndarray, axis: int) -> Value:
    """Compute `np.take(x, indices, axis)` for constant `indices`."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Value(graph.add_node("Gather", x, indices, axis=axis), shape, x.dtype)


def pad_array(
    graph: Graph, x: Operand, fill: Operand, padding: Sequence[Sequence[int]]
) -> Operand:
    """Compute `lax.pad`, where `padding` has (low, high, interior) for each axis.

    ONNX's Pad has no interior padding, so this appends `fill` once and then gathers.
    """
    for axis, (low, high, interior) in enumerate(padding):
        if not (low or high or interior):
            continue
        size = x.shape[axis]
        positions = np.arange(-low, size + (size - 1) * interior + high)
        indices, remainders = np.divmod(positions, interior + 1)
        is_element = (remainders == 0) & (indices >= 0) & (indices < size)
        border = graph.add_node(
            "Expand", fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        )
        extended = Value(
            graph.add_node("Concat", x, border, axis=axis), x.shape, x.dtype
        )
        x = take_indices(graph, extended, np.where(is_element, indices, size), axis)
    return x


@RULES.register("pad")
def _convert_pad(
    graph: Graph, out: Any, x: Operand, fill: Operand, *, padding_config: Any
) -> Any:
    if math.prod(x.shape) == 0:
        return graph.add_node("Expand", fill, out.shape)
    return pad_array(graph, x, fill, padding_config)


@RULES.register("reshape")
def _convert_reshape(
    graph: Graph, out: Any, x: Operand, *, dimensions: Any, **_: Any
) -> Any:
    return reshape_array(graph, transpose_array(graph, x, dimensions or ()), out.shape)


@RULES.register("squeeze")
def _convert_squeeze(graph: Graph, out: Any, x: Operand, **_: Any) -> Any:
    return reshape_array(graph, x, out.shape)


@RULES.register("broadcast_in_dim")
def _convert_broadcast(
    graph: Graph, out: Any, x: Operand, *, broadcast_dimensions: Any, **_: Any
) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = transpose_array(graph, x, np.argsort(broadcast_dimensions).tolist())
    x = reshape_array(graph, x, [sizes.get(axis, 1) for axis in range(out.ndim)])
    return x if x.shape == out.shape else graph.add_node("Expand", x, out.shape)


@RULES.register("transpose")
def _convert_transpose(graph: Graph, out: Any, x: Operand, *, permutation: Any) -> Any:
    return transpose_array(graph, x, permutation)


@RULES.register("rev")
def _convert_reversal(graph: Graph, out: Any, x: Operand, *, dimensions: Any) -> Any:
    for axis in dimensions:
        x = take_indices(graph, x, np.arange(x.shape[axis])[::-1], axis)
    return x


@RULES.register("tile")
def _convert_tile(graph: Graph, out: Any, x: Operand, *, reps: Any) -> Any:
    return graph.add_node("Tile", x, reps)


@RULES.register("concatenate")
def _convert_concatenate(
    graph: Graph, out: Any, *parts: Operand, dimension: int
) -> Any:
    nonempty_parts = [x for x in parts if math.prod(x.shape)]
    return graph.add_node("Concat", *nonempty_parts, axis=dimension)


@RULES.register("stack")
def _convert_stack(graph: Graph, out: Any, *parts: Operand, axis: int) -> Any:
    rows = [graph.add_node("Unsqueeze", x, [axis]) for x in parts]
    return graph.add_node("Concat", *rows, axis=axis)


@RULES.register("unstack")
def _convert_unstack(graph: Graph, out: Any, x: Operand, *, axis: int) -> Any:
    return [take_indices(graph, x, np.array(i), axis) for i in range(x.shape[axis])]


@RULES.register("slice")
def _convert_slice(
    graph: Graph,
    out: Any,
    x: Operand,
    *,
    start_indices: Any,
    limit_indices: Any,
    strides: Any,
) -> Any:
    if x.shape == out.shape:
        return x
    axes, steps = list(range(out.ndim)), strides or [1] * out.ndim
    return graph.add_node("Slice", x, start_indices, limit_indices, axes, steps)


@RULES.register("split")
def _convert_split(graph: Graph, out: Any, x: Operand, *, sizes: Any, axis: int) -> Any:
    boundaries = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        graph.add_node("Slice", x, [start], [end], [axis]) for start, end in boundaries
    ]
