"""Array operations and control flow, written for one agent."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn


def apply_activations(x, _):
    functions = (
        *(nn.relu, nn.relu6, nn.silu, nn.elu, nn.selu, nn.celu, nn.softplus, nn.mish),
        *(nn.leaky_relu, nn.sigmoid, nn.log_sigmoid, nn.hard_tanh, nn.soft_sign),
        *(nn.gelu, nn.glu, nn.softmax, nn.log_softmax, nn.logsumexp, nn.standardize),
    )
    return [f(3 * x) for f in functions], nn.gelu(3 * x, approximate=False)


def mask_with_infinity(x, _):
    # Some rows are masked entirely.
    mask = x > 1
    logits = jnp.where(mask, x, -jnp.inf)
    return (
        *(nn.softmax(x, where=mask), nn.logsumexp(logits, 1), logits.max(1)),
        *(logits.max(0), (-logits).min(1), logits.argmax(1), jnp.isfinite(logits)),
        jnp.nan_to_num(logits - logits),
    )


def apply_maths(x, _):
    functions = (
        *(jnp.sin, jnp.cos, jnp.tan, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh),
        *(jnp.sign, jnp.floor, jnp.ceil, jnp.trunc, jnp.exp2, jnp.expm1, jnp.cbrt),
    )
    unit, halves = jnp.tanh(x / 2), jnp.round(4 * x) / 2
    return (
        [f(x) for f in functions],
        [f(unit) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log1p)],
        *(jnp.arctan2(halves, halves[0]), jnp.round(halves), lax.round(halves)),
        *(x**3, x**-2, jnp.abs(x) ** 0.3, x % 0.7, jnp.hypot(x, x[0])),
        *(jnp.clip(x, -0.5, 1), lax.clamp(-0.5, x, 1.0), jnp.linalg.norm(x, axis=1)),
    )


def apply_integer_arithmetic(x, index):
    a = (x * 1e4).astype(int)
    # One divisor is 0.
    return (
        *(a // index, a % index, lax.div(a, index), lax.rem(a, index), a // 3, a**2),
        *(a & index, a | index, a ^ index, ~a, a << index, a >> index, a @ a.T),
        *(
            lax.shift_right_logical(a, index),
            (x * 1e10).astype(int),
            (a * 100_000).sum(1),
            jnp.sign(a),
        ),
    )


def apply_narrow_types(x, _):
    a = (x * 1e4).astype(int)
    unsigned = a.astype(jnp.uint32) * 1664525
    results = (
        *(
            a.astype(jnp.int8) * 3,
            a.astype(jnp.uint8) - 200,
            (x * 200).astype(jnp.uint8),
        ),
        *(
            unsigned >> 3,
            unsigned > np.uint32(2**31),
            unsigned.argmax(),
            unsigned.max(),
        ),
        *(jnp.maximum(unsigned, unsigned[0]), jnp.sign(unsigned), jnp.sort(unsigned)),
    )
    return [y.astype(int) for y in results], x.astype(jnp.float16).astype(float)


def apply_boolean_logic(x, index):
    a, b = x > 0, x[::-1] > 0.5
    return (
        *(a ^ b, a != b, a > b, jnp.maximum(a, b), jnp.where(x > 1, a, b), a @ b.T),
        *(a.any(0), a.all(1), a.argmax(1), a[index], a.at[index].set(True)),
        *(jnp.pad(a, 1), jnp.sort(a), jnp.tile(a, 2)),
    )


def contract_tensors(x, _):
    cube = x.reshape(2, 3, 4)
    return (
        *(x @ x[0], x.T @ x[:, 0], x[0] @ x[1], jnp.outer(x[0], x[1]), jnp.trace(x)),
        *(
            jnp.einsum("abc,adc->dab", cube, cube),
            jnp.einsum("abc,ab->c", cube, cube[..., 0]),
        ),
    )


def sort_with_ties(x, _):
    rounded = jnp.floor(x)
    return (
        *(lax.top_k(rounded, 3), lax.top_k(x * (x > 1), 4), lax.top_k(x, 2, axis=0)),
        *(lax.top_k(rounded.astype(int), 2), jnp.sort(x, axis=0), jnp.argsort(rounded)),
        *(
            jnp.argsort(rounded, descending=True),
            jnp.lexsort(rounded[:2]),
            jnp.median(x),
        ),
    )


def accumulate(x, _):
    functions = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
    return (
        [(f(x, 0), f(x, 1, reverse=True)) for f in functions],
        *(jnp.cumsum(x > 0), x.prod(1), x.var(0)),
        lax.reduce_window(
            x, np.inf, lax.min, (2, 2), (1, 2), [(1, 0), (0, 1)], (2, 1), (1, 2)
        ),
    )


def rearrange(x, index):
    return (
        *(jnp.roll(x, 2, 1), jnp.roll(x, index, 0), x[::-1, 1::2], jnp.tile(x, (2, 1))),
        [
            jnp.pad(x, ((1, 2), (0, 1)), mode)
            for mode in ("constant", "edge", "reflect")
        ],
        lax.pad(x, x[0, 0], [(-1, 2, 1), (2, -3, 0)]),
        *(jnp.repeat(x, 2, 0), lax.reshape(x, (24,), (1, 0)), jnp.unstack(x, axis=1)),
        *(jnp.split(x, [0, 2]), jnp.tril(x), jnp.diag(x), nn.one_hot(index, 4)),
    )


def read_at_indices(x, index):
    pair = jnp.stack([index, 1 - index])
    return (
        *(x[index], x[:, index], x[pair, pair], x[:, pair], x[np.array([2, 0])]),
        *(jnp.take(x, pair, 0), x.at[pair].get(mode="fill", fill_value=7)),
        jnp.take_along_axis(x, jnp.argsort(x)[:, :2] + index, 1),
        *(
            lax.dynamic_slice(x, (index, 1), (2, 3)),
            jnp.searchsorted(jnp.sort(x[0]), x[1]),
        ),
    )


def write_at_indices(x, index):
    repeated = x.at[jnp.stack([index, 1, 1])]
    return (
        *(
            x.at[index].set(0),
            x.at[1:3, index].set(x[0, :2]),
            x.at[0, ::2].set(x[1, :3]),
        ),
        *(repeated.add(x[:3]), repeated.subtract(x[:3]), repeated.multiply(x[:3])),
        *(repeated.min(x[:3]), repeated.max(x[:3]), x.at[index].set(1, mode="clip")),
        lax.dynamic_update_slice(x, -x[:2, :3], (index, 2)),
        jax.ops.segment_sum(x, x.argmax(1), 3),
    )


def run_loops(x, index):
    def step(carry, row):
        total, count = carry
        return (jnp.tanh(total + row * x[0]), count + 1), (total.sum(), count)

    return (
        *(
            lax.scan(step, (x[1], index), x, reverse=reverse)
            for reverse in (False, True)
        ),
        lax.scan(step, (x[1], index), x[:0])[0],
        lax.fori_loop(0, 3, lambda i, total: total * 0.5 + x[i], x[3]),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, x)),
    )


def select_branches(x, index):
    return (
        lax.cond(x[0, 0] > 0, lambda: (x + 1, index), lambda: (x * 2, -index)),
        lax.cond(jnp.array(True), jnp.sin, jnp.cos, x),
        lax.switch(index, [jnp.sin, jnp.cos, jnp.abs], x),
    )


def call_wrappers(x, index):
    double = jax.custom_vjp(lambda y: 2 * y)
    double.defvjp(lambda y: (2 * y, None), lambda _, gradient: (gradient,))
    return (
        *(jax.checkpoint(jnp.sin)(x), eqx.filter_checkpoint(jnp.cos)(x), double(x)),
        *(eqx.filter_jit(jnp.tanh)(x), lax.stop_gradient(x), jax.device_put(x)),
        eqx.error_if(x, index > 100, "index is too large"),
        eqx.error_if(x, index > 2, "index is too large", on_error="nan"),
        x + jax.random.normal(jax.random.key(0)),
    )


FUNCTIONS = [
    *(apply_activations, mask_with_infinity, apply_maths, apply_integer_arithmetic),
    *(apply_narrow_types, apply_boolean_logic, contract_tensors, sort_with_ties),
    *(accumulate, rearrange, read_at_indices, write_at_indices, run_loops),
    *(select_branches, call_wrappers),
]
# Both ends are out of bounds for every axis.
INDICES = np.int32([-9, -1, 0, 1, 3, 8])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_operations_match_jax_under_vmap(function, assert_matches_jax, sample_normal):
    assert_matches_jax(jax.vmap(function), sample_normal(len(INDICES), 4, 6), INDICES)


@pytest.mark.parametrize("index", [-9, 1, 8])
def test_unbatched_slices_and_branches_match_jax(
    index, assert_matches_jax, sample_normal
):
    # Under vmap these become gather, scatter and select_n, which have other rules.
    def function(x, index):
        window = lax.dynamic_slice(x, (index, 1), (2, 3))
        updated = lax.dynamic_update_slice(x, window, (1, index))
        return window, updated, select_branches(x, index)

    assert_matches_jax(function, sample_normal(4, 6), np.array(index, np.int32))


def test_log1p_and_expm1_keep_relative_precision_near_zero(assert_matches_jax):
    x = np.float32([1e-20, -1e-9, 1e-5, -0.01, 0.49, 0.51, 80, np.inf])
    assert_matches_jax(lambda x: (jnp.log1p(x), jnp.expm1(x)), x, rtol=1e-6, atol=0)
