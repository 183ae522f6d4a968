"""Sorting and top-k. ONNX's TopK, like JAX, breaks ties by the lower index."""

from typing import Any

import numpy as np

from halfsight.exporters.onnx_graph import Graph, Operand
from halfsight.exporters.rules.elementwise import cast_to_number
from halfsight.exporters.rules.registry import RULES


@RULES.register("top_k")
def _convert_top_k(
    graph: Graph, out: Any, x: Operand, *, k: int, axis: int, **_: Any
) -> Any:
    key = cast_to_number(graph, x)
    indices = graph.add_node("TopK", key, [k], axis=axis, output_count=2)
    values = graph.add_node("GatherElements", x, indices, axis=axis)
    return [values, graph.cast(indices, np.int32)]


@RULES.register("sort")
def _convert_sort(
    graph: Graph, out: Any, *operands: Operand, dimension: int, num_keys: int, **_: Any
) -> Any:
    """Sort stably by each key, from the least significant to the most."""
    results: list[Any] = list(operands)
    for index in reversed(range(num_keys)):
        key = results[index]
        if operands[index].dtype == bool:
            key = graph.cast(key, np.int32)
        order = graph.add_node(
            "TopK",
            key,
            [out.shape[dimension]],
            axis=dimension,
            largest=0,
            output_count=2,
        )
        results = [
            graph.add_node("GatherElements", x, order, axis=dimension) for x in results
        ]
    return results
