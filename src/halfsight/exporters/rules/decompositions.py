"""Primitives that ONNX lacks, written in terms of those that it has."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from halfsight.exporters.rules.registry import DECOMPOSITIONS

DECOMPOSITIONS.update(
    cbrt=lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    clamp=lambda low, x, high: lax.min(lax.max(x, low), high),
    erfc=lambda x, **_: 1 - lax.erf(x),
    exp2=lambda x, **_: 2.0**x,
    is_finite=lambda x: jnp.abs(x) < np.inf,
    ne=lambda a, b: ~lax.eq(a, b),
    rsqrt=lambda x, **_: 1 / lax.sqrt(x),
    square=lambda x: x * x,
    # `eqx.error_if` reduces its predicate with these.
    unvmap_all=lambda x: jnp.all(x),
    unvmap_any=lambda x: jnp.any(x),
    unvmap_max=lambda x: jnp.max(x),
)


@DECOMPOSITIONS.register("integer_pow")
def _compute_integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _compute_integer_power(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    even_power = _compute_integer_power(x * x, y=y // 2)
    return even_power * x if y % 2 else even_power


@DECOMPOSITIONS.register("log1p")
def _compute_log1p(x: Array, **_: Any) -> Array:
    # 1 + x rounds a small x away. The identity in atanh does not.
    return jnp.where(jnp.abs(x) < 0.5, 2 * lax.atanh(x / (2 + x)), lax.log(1 + x))


@DECOMPOSITIONS.register("expm1")
def _compute_expm1(x: Array, **_: Any) -> Array:
    exponential = lax.exp(x)
    small_result = lax.tanh(x / 2) * (exponential + 1)
    return jnp.where(jnp.abs(x) < 0.5, small_result, exponential - 1)


@DECOMPOSITIONS.register("atan2")
def _compute_atan2(y: Array, x: Array) -> Array:
    y, x = jnp.broadcast_arrays(y, x)
    angle = jnp.where(y == 0, 0, lax.atan(jnp.abs(y / x)))
    angle = jnp.where(_has_sign_bit(x), np.pi - angle, angle)
    return jnp.where(_has_sign_bit(y), -angle, angle)


def _has_sign_bit(x: Array) -> Array:
    """Return where `x` is negative or -0."""
    return (x < 0) | (1 / x < 0)
