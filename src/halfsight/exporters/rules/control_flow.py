"""Calls are inlined, loops are unrolled, and conditionals compute every branch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfsight.exporters.onnx_graph import Value
from halfsight.exporters.rules.registry import CONTROL_FLOW_RULES
from halfsight.exporters.source_lines import is_called_by_equinox


@CONTROL_FLOW_RULES.register_variants(
    dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr")
    | dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
    | {"custom_vmap_call": "call"}
)
def _inline_call(
    key: str, translator: Any, outputs: Any, /, *inputs: Any, **options: Any
) -> list:
    return translator.translate_jaxpr(options[key], inputs)


@CONTROL_FLOW_RULES.register(
    *("stop_gradient", "copy", "name", "optimization_barrier", "device_put"),
    *("sharding_constraint", "nonbatchable", "nondifferentiable_backward"),
)
def _forward_inputs(translator: Any, outputs: Any, /, *inputs: Any, **_: Any) -> list:
    return list(inputs)


@CONTROL_FLOW_RULES.register("cond")
def _select_branch(
    translator: Any, outputs: Any, index: Any, *inputs: Any, branches: Any, **_: Any
) -> list:
    if len(branches) == 2 and _is_error_handler(branches[1]):
        return translator.translate_jaxpr(branches[0], inputs)
    if not isinstance(index, Value):
        return translator.translate_jaxpr(branches[int(index)], inputs)
    results = [translator.translate_jaxpr(branch, inputs) for branch in branches]
    return [
        translator.translate_function(jax.lax.select_n, index, *cases)[0]
        for cases in zip(*results, strict=True)
    ]


def _is_error_handler(branch: Any) -> bool:
    """Return whether `branch` raises for `eqx.error_if`. ONNX has no assertions."""
    return any(
        equation.primitive.name == "pure_callback" and is_called_by_equinox(equation)
        for equation in branch.eqns
    )


@CONTROL_FLOW_RULES.register("scan")
def _unroll_scan(
    translator: Any,
    outputs: Any,
    *inputs: Any,
    jaxpr: Any,
    length: int,
    reverse: bool,
    **_: Any,
) -> list:
    # The parameters that count the operands differ between JAX versions. Ranks do not.
    carry_count = _count_equal_ranks(outputs, jaxpr.out_avals)
    carry_end = _count_equal_ranks(inputs, jaxpr.in_avals)
    constants = inputs[: carry_end - carry_count]
    carry = inputs[len(constants) : carry_end]
    sequences = [
        translator.translate_function(jnp.unstack, x) for x in inputs[carry_end:]
    ]
    step_outputs = [[]] * length
    for step in range(length)[:: -1 if reverse else 1]:
        elements = [sequence[step] for sequence in sequences]
        results = translator.translate_jaxpr(jaxpr, [*constants, *carry, *elements])
        carry, step_outputs[step] = results[:carry_count], results[carry_count:]
    if length == 0:
        return [*carry, *(np.zeros(x.shape, x.dtype) for x in outputs[carry_count:])]
    stacked_outputs = [
        translator.translate_function(lambda *rows: jnp.stack(rows), *rows)[0]
        for rows in zip(*step_outputs, strict=True)
    ]
    return [*carry, *stacked_outputs]


def _count_equal_ranks(outer: Any, inner: Any) -> int:
    return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))


@CONTROL_FLOW_RULES.register("while")
def _unroll_while(
    translator: Any,
    outputs: Any,
    *inputs: Any,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    **_: Any,
) -> list:
    body_constants = inputs[cond_nconsts : -len(outputs)]
    carry = list(inputs[-len(outputs) :])
    while True:
        (condition,) = translator.translate_jaxpr(
            cond_jaxpr, [*inputs[:cond_nconsts], *carry]
        )
        if isinstance(condition, Value) or condition.any() != condition.all():
            raise NotImplementedError("with a variable number of iterations")
        if not condition.any():
            return carry
        carry = translator.translate_jaxpr(body_jaxpr, [*body_constants, *carry])
