"""Permutation-invariant pooling of the sets that a task declares in `Spec.sets`."""

import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.networks.blocks import split_blocks
from halfsight.networks.layers import Dense


class PoolingSizes(NamedTuple):
    """The sizes of a `SetPooling` layer."""

    obs_count: int
    """The number of concatenated observations at the start of the input."""
    width: int
    """The number of features pooled from each of their sets; 0 disables pooling."""


NO_POOLING = PoolingSizes(0, 0)


class SetPooling(eqx.Module):
    """DeepSets (Zaheer et al., 2017): each set becomes its mean of ReLU(W item + c).

    c is linear in the context, which is every input feature that is in no set. The
    output is the context followed by the pooled features.

    Args:
        spec: The task's sizes, whose `sets` locate the items in an observation.
        input_size: The size of the input.
        sizes: The observation count and the pooled width.
        key: The key for weight initialisation.

    Raises:
        UsageError: If `spec.sets` is empty.
    """

    elementwise_fields: ClassVar[tuple[str, ...]] = ("item_weights",)

    item_weights: tuple[Float[Array, "item_size obs width"], ...]
    context_layer: Dense
    # `Spec` equality ignores `sets`, so a static spec would not key the jit cache.
    set_layouts: tuple[tuple[int, int, int], ...] = eqx.field(static=True)
    obs_size: int = eqx.field(static=True)

    def __init__(
        self, spec: Spec, input_size: int, sizes: PoolingSizes, *, key: PRNGKeyArray
    ) -> None:
        if not spec.sets:
            raise UsageError(
                f"method.set_width is {sizes.width}, but this task's Spec.sets is "
                "empty. Use --method.set-width 0."
            )
        context_key, *keys = jax.random.split(key, 1 + len(spec.sets))
        self.item_weights = tuple(
            jax.random.normal(key, (item_size, *sizes))
            for key, (_, _, item_size) in zip(keys, spec.sets, strict=True)
        )
        set_features = sum(count * item_size for _, count, item_size in spec.sets)
        context_size = input_size - sizes.obs_count * set_features
        pooled_size = len(spec.sets) * sizes.obs_count * sizes.width
        self.context_layer = Dense(
            context_size, pooled_size, key=context_key, random_bias=True
        )
        self.set_layouts, self.obs_size = spec.sets, spec.obs_size

    @property
    def sizes(self) -> PoolingSizes:
        return PoolingSizes(*self.item_weights[0].shape[-2:])

    @property
    def output_size(self) -> int:
        return sum(self.context_layer.weight.shape[-2:])

    def __call__(
        self, x: Float[Array, "*batch input"]
    ) -> Float[Array, "*batch output"]:
        row_count, obs_count = math.prod(x.shape[:-1]), self.sizes.obs_count
        rows = x.reshape(row_count, -1)
        obs, other_inputs = jnp.split(rows, [obs_count * self.obs_size], -1)
        obs = obs.reshape(row_count, obs_count, -1)
        context_segments, sets = split_blocks(obs, self.set_layouts)
        obs_context = jnp.concatenate(context_segments, -1).reshape(row_count, -1)
        context = jnp.concatenate([obs_context, other_inputs], -1)
        biases = jnp.split(jax.vmap(self.context_layer)(context), len(sets), -1)
        pooled = map(_pool_set, sets, self.item_weights, biases)
        return jnp.concatenate([context, *pooled], -1).reshape(*x.shape[:-1], -1)


def _pool_set(
    features: Float[Array, "row obs joined"],
    weight: Float[Array, "item_size obs width"],
    bias: Float[Array, "row pooled"],
) -> Float[Array, "row pooled"]:
    """The mean is linear given the ReLU masks, so its gradient needs no item loop."""
    row_count, obs_count, _ = features.shape
    features = jax.lax.stop_gradient(features)
    items = features.reshape(row_count, obs_count, -1, len(weight), 1)
    items = items.transpose(2, 3, 0, 1, 4)
    coefficients = [bias.reshape(row_count, obs_count, -1), *weight[:, None]]

    def sum_products(coefficients: list[Array], terms: list) -> Array:
        return sum(map(jnp.multiply, coefficients, terms), jnp.zeros(()))

    # XLA does not vectorise a sum over any axis but the last.
    def add_item(sums: list[Array], item: Array) -> tuple[list[Array], None]:
        terms = [1.0, *item]
        is_active = sum_products(jax.lax.stop_gradient(coefficients), terms) > 0
        pairs = zip(sums, terms, strict=True)
        return [total + jnp.where(is_active, term, 0.0) for total, term in pairs], None

    zeros = [jnp.zeros_like(coefficients[0])] * len(coefficients)
    sums, _ = jax.lax.scan(add_item, zeros, items)
    return sum_products(coefficients, sums).reshape(row_count, -1) / len(items)
