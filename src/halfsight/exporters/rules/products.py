"""Tensor contractions and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from halfsight.exporters.onnx_graph import Graph, Operand, Value, get_storage_dtype
from halfsight.exporters.rules.elementwise import get_number_dtype, restore_boolean
from halfsight.exporters.rules.registry import RULES
from halfsight.exporters.rules.shapes import pad_array, reshape_array, transpose_array


@RULES.register("dot_general")
def _convert_contraction(
    graph: Graph, out: Any, a: Operand, b: Operand, *, dimension_numbers: Any, **_: Any
) -> Any:
    """Multiply [batch, row, summed] by [batch, summed, column]."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    dtype = get_number_dtype(out.dtype)

    def merge_axes(x: Operand, batch: Any, *matrix_groups: Sequence[int]) -> Operand:
        groups = [batch, *matrix_groups] if batch else matrix_groups
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = transpose_array(graph, x, [axis for group in groups for axis in group])
        return reshape_array(graph, graph.cast(x, dtype), shape)

    a_free = [i for i in range(len(a.shape)) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(len(b.shape)) if i not in (*b_summed, *b_batch)]
    left = merge_axes(a, a_batch, a_free, a_summed)
    right = merge_axes(b, b_batch, b_summed, b_free)
    shape = (*left.shape[:-1], right.shape[-1])
    product = Value(graph.add_node("MatMul", left, right), shape, dtype)
    return restore_boolean(graph, reshape_array(graph, product, out.shape), out.dtype)


@RULES.register("conv_general_dilated")
def _convert_convolution(
    graph: Graph,
    out: Any,
    x: Operand,
    kernel: Operand,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Any:
    if get_storage_dtype(out.dtype) != np.float32:
        raise NotImplementedError(f"with the type {out.dtype}")
    if batch_group_count != 1 or not window_strides:
        raise NotImplementedError("with batch groups, or without spatial axes")
    input_axes, kernel_axes, output_axes = dimension_numbers
    x = transpose_array(graph, graph.cast(x, out.dtype), input_axes)
    # Conv can neither crop its input nor dilate it, as a transposed convolution does.
    widths = [
        (min(low, 0), min(high, 0), dilation - 1)
        for (low, high), dilation in zip(padding, lhs_dilation, strict=True)
    ]
    x = pad_array(graph, x, np.zeros((), out.dtype), [(0, 0, 0), (0, 0, 0), *widths])
    name = graph.add_node(
        "Conv",
        x,
        transpose_array(graph, graph.cast(kernel, out.dtype), kernel_axes),
        strides=list(window_strides),
        pads=np.maximum(padding, 0).T.ravel().tolist(),
        dilations=list(rhs_dilation),
        group=feature_group_count,
    )
    result = Value(name, tuple(out.shape[axis] for axis in output_axes), out.dtype)
    return transpose_array(graph, result, np.argsort(output_axes).tolist())
