"""Translates a traced JAX function into an ONNX graph, so a policy is written once.

Whatever does not depend on the inputs is folded into a constant. An operation that
has no translation is an error only if an output depends on it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend.core import Literal

from halfsight.errors import UsageError
from halfsight.exporters.onnx_graph import Graph, Value
from halfsight.exporters.rules import CONTROL_FLOW_RULES, DECOMPOSITIONS, RULES
from halfsight.exporters.source_lines import find_user_line


def trace_graph(
    function: Callable[..., Any],
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
) -> onnx.GraphProto:
    """Translate `function` for inputs of fixed shapes.

    Args:
        function: Takes one array for each input, and returns a pytree of arrays.
        inputs: An example of each input, by name: bool, int32 or float32.
        outputs: A name for each leaf of the result.

    Returns:
        The graph, in opset 18.

    Raises:
        UsageError: If an output depends on an operation that has no translation.
    """
    graph = Graph()
    input_values = [Value(name, x.shape, x.dtype) for name, x in inputs.items()]
    results = Translator(graph).translate_function(function, *input_values)
    if error := _find_error(results):
        raise UsageError(error)
    return graph.build_proto(input_values, dict(zip(outputs, results, strict=True)))


@dataclasses.dataclass(frozen=True)
class Translator:
    """Evaluates jaxprs on `Value`s and constants, and adds their nodes to `graph`."""

    graph: Graph
    call_sites: tuple[Any, ...] = ()
    """The enclosing equations, outermost first, whose inner source lines may be
    missing or, since `jit` caches its jaxprs, those of an earlier call."""

    def translate_function(self, function: Callable[..., Any], *inputs: Any) -> list:
        """Trace and translate `function`. Return the leaves of its result."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        return self.translate_jaxpr(jax.make_jaxpr(function)(*shapes), inputs)

    def translate_jaxpr(self, jaxpr: Any, inputs: Sequence[Any]) -> list:
        """Translate an open or closed jaxpr. Return its outputs."""
        constants = map(_to_constant, getattr(jaxpr, "consts", ()))
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True)
        )

        def read(variable: Any) -> Any:
            if isinstance(variable, Literal):
                return _to_constant(variable.val, variable.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
            return values[variable]

        for equation in jaxpr.eqns:
            try:
                results = self._translate_equation(
                    equation, [*map(read, equation.invars)]
                )
            except NotImplementedError as error:
                results = _make_errors(equation, self._format_error(equation, error))
            values |= zip(equation.outvars, results, strict=True)
        return [read(variable) for variable in jaxpr.outvars]

    def _translate_equation(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, options = equation.primitive.name, equation.params
        outputs = [variable.aval for variable in equation.outvars]
        if not all(isinstance(x, ShapedArray) for x in outputs):
            raise NotImplementedError
        if all(math.prod(x.shape) == 0 for x in outputs):
            return [np.zeros(x.shape, x.dtype) for x in outputs]
        if name in CONTROL_FLOW_RULES:
            translator = self._enter_call(equation) if name == "jit" else self
            return CONTROL_FLOW_RULES[name](translator, outputs, *inputs, **options)
        if error := _find_error(inputs):
            return _make_errors(equation, error)
        if not equation.effects and not any(isinstance(x, Value) for x in inputs):
            results = equation.primitive.bind(*inputs, **options)
            return [_to_constant(x) for x in jax.tree.leaves(results)]
        decompose = DECOMPOSITIONS.get(name)
        # Newer JAX versions wrap composite functions in this, with their expansions.
        if name == "call_hi_primitive":
            decompose = equation.primitive.to_lojax
        if decompose:
            function = functools.partial(decompose, **options)
            return self._enter_call(equation).translate_function(function, *inputs)
        if name not in RULES:
            raise NotImplementedError
        options = jax.tree.map(
            lambda x: int(x) if isinstance(x, np.integer) else x, options
        )
        results = RULES[name](self.graph, outputs[0], *inputs, **options)
        results = results if equation.primitive.multiple_results else [results]
        return [
            self.graph.make_value(result, output.shape, output.dtype)
            for result, output in zip(results, outputs, strict=True)
        ]

    def _enter_call(self, equation: Any) -> "Translator":
        return Translator(self.graph, (*self.call_sites, equation))

    def _format_error(self, equation: Any, error: NotImplementedError) -> str:
        operation = f"`{equation.primitive.name}` {error}".strip()
        lines = filter(None, map(find_user_line, (*self.call_sites, equation)))
        location = f"\nIt is called at {line}" if (line := next(lines, "")) else ""
        return (
            f"The policy cannot be exported: the JAX operation {operation} has no ONNX "
            f"translation.{location}\nRewrite that step with other operations, or run "
            "the policy with `load_policy`."
        )


def _to_constant(value: Any, dtype: Any = None) -> Any:
    """Convert to NumPy, unless `value` is a PRNG key, which NumPy cannot hold."""
    is_key = hasattr(value, "dtype") and jnp.issubdtype(
        value.dtype, jax.dtypes.extended
    )
    return value if is_key else np.asarray(value, dtype)


def _find_error(values: Sequence[Any]) -> str:
    return next((x.error for x in values if isinstance(x, Value) and x.error), "")


def _make_errors(equation: Any, error: str) -> list[Value]:
    outputs = [variable.aval for variable in equation.outvars]
    return [
        Value("", getattr(x, "shape", ()), getattr(x, "dtype", None), error)
        for x in outputs
    ]
