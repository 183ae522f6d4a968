"""Reward scaling, which bounds the magnitude of the values that networks predict."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from halfsight.core.learner import AllReduce
from halfsight.core.task import MAX_EPISODE_STEPS
from halfsight.core.types import Spec
from halfsight.networks.normalisation import Normaliser

# With values near 100, approximation error exceeds the differences between actions.
_MAX_SCALED_VALUE = 10
# The episode length to assume for a task that has no episode limit.
_DEFAULT_EPISODE_LENGTH = 1000


def estimate_horizon(spec: Spec, discount: float | Scalar) -> Scalar:
    """Return the effective horizon: 1 / (1 - `discount`), at most the episode limit."""
    length = _DEFAULT_EPISODE_LENGTH if spec.limit == MAX_EPISODE_STEPS else spec.limit
    return 1 / jnp.maximum(1 - discount, 1 / length)


def scale_rewards(
    reward: Float[Array, "*step"],
    mask: Bool[Array, "*step"],
    normaliser: Normaliser | None,
    horizon_steps: float | Scalar,
    all_reduce_sum: AllReduce,
) -> tuple[Float[Array, "*step"], Normaliser | None]:
    """Divide `reward` by a scale estimated from earlier batches only.

    The scale is the rewards' root mean square or, if larger, |mean| `horizon_steps` /
    10. Rewards are not centred, because a constant shift can change the optimal policy.

    Args:
        reward: The rewards of a batch.
        mask: Which of them to add to the statistics.
        normaliser: The statistics of earlier rewards. None disables scaling.
        horizon_steps: The effective horizon.
        all_reduce_sum: Sums a pytree over devices.

    Returns:
        The scaled rewards, and `normaliser` updated with this batch.
    """
    if normaliser is None:
        return reward, None
    min_scale = jnp.abs(normaliser.mean) * (horizon_steps / _MAX_SCALED_VALUE)
    root_mean_square = jnp.sqrt(normaliser.mean**2 + normaliser.variance)
    scale = jnp.maximum(root_mean_square, min_scale)[0]
    scaled = reward / jnp.where(scale > 0, scale, 1.0)
    return scaled, normaliser.update_normaliser(reward[..., None], mask, all_reduce_sum)
