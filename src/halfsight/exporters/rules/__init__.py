"""Translation rules from JAX primitives to ONNX operators, one module for each kind."""

from halfsight.exporters.rules import (  # noqa: F401 (each registers its rules)
    control_flow,
    decompositions,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
    sorting,
)
from halfsight.exporters.rules.registry import CONTROL_FLOW_RULES, DECOMPOSITIONS, RULES

__all__ = ["CONTROL_FLOW_RULES", "DECOMPOSITIONS", "RULES"]
