"""Running statistics that standardise inputs to zero mean and unit variance."""

import dataclasses
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from halfsight.core.learner import AllReduce
from halfsight.core.types import Blocks, Spec, View
from halfsight.utils.summation import add_compensated

# In standard deviations. It bounds a feature whose variance so far is near 0.
MAX_Z_SCORE = 5.0
# A standard deviation below this fraction of the mean is float32 rounding error.
RELATIVE_STD_FLOOR = 1e-6


class Moments(NamedTuple):
    """The mean and variance of `row_count` feature vectors."""

    mean: Float[Array, " feature"]
    variance: Float[Array, " feature"]
    row_count: Scalar


class Normaliser(eqx.Module):
    """The running mean and variance of each feature, initially 0 and 1."""

    mean: Float[Array, " feature"]
    variance: Float[Array, " feature"]
    count: Scalar
    residuals: Moments
    """The rounding errors of `mean`, `variance` and `count`, for compensated summation:
    late updates are smaller than their float32 spacing."""
    gain: float = eqx.field(static=True, default=1.0)
    """The multiplier of the standardised inputs."""
    shared_blocks: Blocks = eqx.field(static=True, default=())
    """The features that are not centred, and share one scale among a block's items."""

    @classmethod
    def initial_state(
        cls, size: int, gain: float = 1.0, shared_blocks: Blocks = ()
    ) -> "Normaliser":
        """Return a normaliser of `size` features that has no statistics yet."""
        zeros = Moments(jnp.zeros(size), jnp.zeros(size), jnp.zeros(()))
        return cls(
            jnp.zeros(size), jnp.ones(size), jnp.zeros(()), zeros, gain, shared_blocks
        )

    @property
    def std(self) -> Float[Array, " feature"]:
        """The standard deviation, with a positive lower bound."""
        floor = RELATIVE_STD_FLOOR * jnp.abs(self.mean)
        return jnp.maximum(jnp.sqrt(self.variance), floor) + 1e-12

    def __call__(
        self, x: Float[Array, "*batch feature"]
    ) -> Float[Array, "*batch feature"]:
        """Standardise `x`, clip it unless `count` is 0, and multiply it by `gain`."""
        bound = jnp.where(self.count > 0, self._make_bound(x.shape), jnp.inf)
        pooled = self.pool_blocks(self.shared_blocks) if self.shared_blocks else self
        centred = x - jnp.broadcast_to(pooled.mean, x.shape)
        scaled = centred * jnp.broadcast_to(1 / pooled.std, x.shape)
        return self.gain * jnp.clip(scaled, -bound, bound)

    def _make_bound(self, shape: tuple[int, ...]) -> Float[Array, "..."] | float:
        """A feature that one item in n has is scaled to √n, which is not an outlier."""
        bounds = np.full(shape[-1], MAX_Z_SCORE, np.float32)
        for start, count, size in self.shared_blocks:
            bounds[start : start + count * size] = max(MAX_Z_SCORE, count**0.5)
        is_uniform = (bounds == MAX_Z_SCORE).all()
        return MAX_Z_SCORE if is_uniform else jnp.broadcast_to(bounds, shape)

    def pool_blocks(self, blocks: Blocks) -> "Normaliser":
        """Return an equivalent normaliser for `blocks`, whose item counts may differ.

        Within them, the mean is 0 and the variance is the mean square over all items.
        """
        means, variances, end = [], [], 0
        for (start, count, size), (_, new_count, _) in zip(
            self.shared_blocks, blocks, strict=True
        ):
            stop = start + count * size
            squares = self.variance[start:stop] + self.mean[start:stop] ** 2
            pooled = jnp.tile(squares.reshape(count, size).mean(0), new_count)
            means += [self.mean[end:start], jnp.zeros_like(pooled)]
            variances += [self.variance[end:start], pooled]
            end = stop
        mean = jnp.concatenate([*means, self.mean[end:]])
        variance = jnp.concatenate([*variances, self.variance[end:]])
        initial = Normaliser.initial_state(len(mean), self.gain, blocks)
        return dataclasses.replace(
            initial, mean=mean, variance=variance, count=self.count
        )

    def update_normaliser(
        self,
        x: Float[Array, "*batch feature"],
        mask: Bool[Array, "*batch"],
        all_reduce_sum: AllReduce,
    ) -> "Normaliser":
        """Add the rows of `x` where `mask` is true, from all devices."""
        batch = _compute_moments(
            x.reshape(-1, x.shape[-1]), mask.ravel(), all_reduce_sum
        )
        residuals = self.residuals
        count, count_residual = add_compensated(
            self.count, residuals.row_count, batch.row_count
        )
        fraction = batch.row_count / jnp.maximum(count, 1)
        shift = batch.mean - self.mean - residuals.mean
        mean, mean_residual = add_compensated(
            self.mean, residuals.mean, fraction * shift
        )
        # Subtracting the initial variance of 1 would round a small one away.
        previous = jnp.where(fraction < 1, self.variance, 0.0)
        change = fraction * (batch.variance - previous + (1 - fraction) * shift**2)
        variance, variance_residual = add_compensated(
            previous, residuals.variance, change
        )
        residuals = Moments(mean_residual, variance_residual, count_residual)
        return dataclasses.replace(
            self, mean=mean, variance=variance, count=count, residuals=residuals
        )


def _compute_moments(
    rows: Float[Array, "row feature"],
    mask: Bool[Array, " row"],
    all_reduce_sum: AllReduce,
) -> Moments:
    """Return the moments of the `rows` where `mask` is true, over all devices."""
    weights = mask.astype(float)
    # An accelerator's default precision keeps only 10 bits of each factor.
    sum_rows = partial(jnp.matmul, weights, precision="highest")
    # Summing differences from one row keeps a large offset out of the partial sums.
    pivot, shard_count = rows[mask.argmax()], weights.sum()
    shard_sum = shard_count * pivot + sum_rows(rows - pivot[None])
    count, sums = all_reduce_sum((shard_count, shard_sum))
    mean = sums / jnp.maximum(count, 1)
    squares = all_reduce_sum(sum_rows((rows - mean[None]) ** 2))
    return Moments(mean, squares / jnp.maximum(count, 1), count)


class InputNormalisers(NamedTuple):
    """The normalisers of a task's observations and of its state."""

    obs: Normaliser
    state: Normaliser

    @classmethod
    def initial_state(
        cls, spec: Spec, state_scale: float = 1.0, shared_blocks: Blocks = ()
    ) -> "InputNormalisers":
        """Return normalisers with no statistics. The state's gain is `state_scale`."""
        state = Normaliser.initial_state(spec.state_size, state_scale)
        return cls(Normaliser.initial_state(spec.obs_size, 1.0, shared_blocks), state)

    def __call__(self, view: View) -> View:
        """Return `view` with its observations and state normalised."""
        return view._replace(obs=self.obs(view.obs), state=self.state(view.state))

    def update_normaliser(
        self, view: View, all_reduce_sum: AllReduce
    ) -> "InputNormalisers":
        """Add every state in `view`, and the observations of living agents."""
        state_mask = jnp.ones(view.state.shape[:-1], bool)
        return InputNormalisers(
            self.obs.update_normaliser(view.obs, view.alive, all_reduce_sum),
            self.state.update_normaliser(view.state, state_mask, all_reduce_sum),
        )
