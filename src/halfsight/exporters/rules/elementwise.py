"""Arithmetic, comparisons, logic, selection and type conversion."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from halfsight.exporters.onnx_graph import Graph, Operand, Value
from halfsight.exporters.rules.registry import RULES

_SAME_NAME_PRIMITIVES = (
    *("abs", "add", "ceil", "erf", "exp", "floor", "log", "max", "min", "mul", "neg"),
    *("pow", "sign", "sqrt", "sub", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


def cast_to_number(graph: Graph, x: Operand) -> Operand:
    """Convert booleans, which most ONNX operators reject, to int32."""
    return graph.cast(x, np.int32) if x.dtype == bool else x


def get_number_dtype(dtype: Any) -> np.dtype:
    """Return int32 for bool, and otherwise `dtype`."""
    return np.dtype(np.int32 if dtype == np.bool_ else dtype)


def restore_boolean(graph: Graph, result: Any, dtype: Any) -> Any:
    """Undo `cast_to_number`, for a result whose type should be `dtype`."""
    return graph.cast(result, dtype) if dtype == np.bool_ else result


@RULES.register_variants(
    {name: name.capitalize() for name in _SAME_NAME_PRIMITIVES}
    | {"add_any": "Add", "logistic": "Sigmoid"}
)
def _convert_arithmetic(
    op_type: str, graph: Graph, out: Any, *inputs: Operand, **_: Any
) -> Any:
    operands = [graph.cast(x, get_number_dtype(out.dtype)) for x in inputs]
    return restore_boolean(graph, graph.add_node(op_type, *operands), out.dtype)


@RULES.register_variants(
    dict.fromkeys(("eq", "eq_to"), "Equal")
    | dict.fromkeys(("lt", "lt_to"), "Less")
    | dict.fromkeys(("le", "le_to"), "LessOrEqual")
    | {"gt": "Greater", "ge": "GreaterOrEqual"}
)
def _convert_comparison(op_type: str, graph: Graph, out: Any, *inputs: Operand) -> Any:
    return graph.add_node(op_type, *(cast_to_number(graph, x) for x in inputs))


@RULES.register_variants({"and": "And", "or": "Or", "xor": "Xor", "not": "Not"})
def _convert_logic(op_type: str, graph: Graph, out: Any, *inputs: Operand) -> Any:
    return graph.add_node(
        op_type if out.dtype == bool else f"Bitwise{op_type}", *inputs
    )


@RULES.register_variants({"div": False, "rem": True})
def _convert_division(
    is_remainder: bool, graph: Graph, out: Any, a: Operand, b: Operand
) -> Any:
    def divide(divisor: Any) -> str:
        if is_remainder:
            return graph.add_node("Mod", a, divisor, fmod=1)
        return graph.add_node("Div", a, divisor)

    if jnp.issubdtype(out.dtype, jnp.floating) or (
        not isinstance(b, Value) and b.all()
    ):
        return divide(b)
    # Integer division by 0 stops onnxruntime, even if the result is masked later.
    # In XLA, the quotient has every bit set, and the remainder is the dividend.
    zero: Any = np.zeros((), out.dtype)
    is_zero = graph.add_node("Equal", b, zero)
    result = divide(graph.add_node("Where", is_zero, np.ones_like(zero), b))
    return graph.add_node("Where", is_zero, a if is_remainder else ~zero, result)


@RULES.register_variants(
    {f"shift_{kind}": kind for kind in ("left", "right_arithmetic", "right_logical")}
)
def _convert_shift(
    kind: str, graph: Graph, out: Any, x: Operand, count: Operand
) -> Any:
    """Multiply or divide in int64, because ONNX shifts only unsigned integers."""
    width = 8 * out.dtype.itemsize
    is_signed = jnp.issubdtype(out.dtype, jnp.signedinteger)
    if width > 32 or (kind == "right_arithmetic" and not is_signed):
        raise NotImplementedError(f"with the type {out.dtype}")

    def read_unsigned(operand: Operand) -> str:
        return graph.add_node("Mod", graph.cast(operand, np.int64), np.int64(2**width))

    unsigned_count, limit = read_unsigned(count), np.int64(width)
    is_small = graph.add_node("Less", unsigned_count, limit)
    exponent = graph.add_node("Where", is_small, unsigned_count, limit)
    factor = graph.add_node(
        "Gather", 2 ** np.arange(width + 1, dtype=np.int64), exponent
    )
    wide = read_unsigned(x) if kind == "right_logical" else graph.cast(x, np.int64)
    if kind == "left":
        return graph.cast(graph.add_node("Mul", wide, factor), out.dtype)
    multiple = graph.add_node("Sub", wide, graph.add_node("Mod", wide, factor))
    return graph.cast(graph.add_node("Div", multiple, factor), out.dtype)


@RULES.register("round")
def _convert_round(graph: Graph, out: Any, x: Operand, *, rounding_method: Any) -> Any:
    nearest_even = graph.add_node("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    half = np.array(0.5, out.dtype)
    distance = graph.add_node("Abs", graph.add_node("Sub", x, nearest_even))
    away = graph.add_node(
        "Add", x, graph.add_node("Mul", graph.add_node("Sign", x), half)
    )
    is_tie = graph.add_node("Equal", distance, half)
    return graph.add_node("Where", is_tie, away, nearest_even)


@RULES.register("convert_element_type")
def _convert_type(graph: Graph, out: Any, x: Operand, **_: Any) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.floating) or out.dtype.kind not in "iu":
        return graph.cast(x, out.dtype)
    # XLA saturates and converts NaN to 0, where ONNX leaves the result undefined.
    limits, wide = np.iinfo(out.dtype), graph.cast(x, np.float64)
    number = graph.add_node("Where", graph.add_node("IsNaN", x), np.float64(0), wide)
    clipped = graph.add_node(
        "Clip", number, np.float64(limits.min), np.float64(limits.max)
    )
    return graph.cast(clipped, out.dtype)


@RULES.register("select_n")
def _convert_select(graph: Graph, out: Any, index: Operand, *cases: Operand) -> Any:
    result, *others = (cast_to_number(graph, case) for case in cases)
    for number, case in enumerate(others, start=1):
        is_selected = index
        if index.dtype != bool:
            is_selected = graph.add_node("Equal", index, np.array(number, index.dtype))
        result = graph.add_node("Where", is_selected, case, result)
    return restore_boolean(graph, result, out.dtype)
