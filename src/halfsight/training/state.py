"""The training state, and the detection of NaNs and infinities that it records."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from halfsight.core.learner import LearnerState, Transitions
from halfsight.core.types import View
from halfsight.errors import DIVERGENCE_PREFIX, TrainingError
from halfsight.training.devices import DEVICE_AXIS
from halfsight.training.rollout import CollectorState, Rollout

ALL_FINITE = -1
"""The quantity index in `first_non_finite` while every value has been finite."""
# Quantity indices count these first, and then the learner's losses.
_ROLLOUT_QUANTITIES = ("observation", "state", "reward")


class TrainingProgress(NamedTuple):
    """The counters of a run, summed over devices."""

    steps: Int[Array, ""]
    rollouts: Int[Array, ""]
    updates: Int[Array, ""]
    first_non_finite: Int[Array, " 2"]
    """The index of the first quantity that was NaN or infinite, and its step."""

    def should_continue(self, target_step: Int[Array, ""]) -> Bool[Array, ""]:
        """Return whether `steps < target_step` and every value has been finite."""
        return (self.steps < target_step) & (self.first_non_finite[0] == ALL_FINITE)


class TrainingState(NamedTuple):
    """Everything that determines the rest of a run. A checkpoint stores this pytree."""

    learner_state: LearnerState
    collector_state: CollectorState
    replay: Rollout
    progress: TrainingProgress
    loss_sums: Float[Array, " loss"]
    """Each loss, summed over the updates since `reset_loss_sums`."""
    key_data: UInt32[Array, " 2"]


def reset_loss_sums(state: TrainingState) -> TrainingState:
    """Return `state` with zero `loss_sums`, on the same devices."""
    zeros = np.zeros(state.loss_sums.shape, state.loss_sums.dtype)
    return state._replace(loss_sums=jax.device_put(zeros, state.loss_sums.sharding))


def inspect_rollout(
    views: View, transitions: Transitions, start_step: Int[Array, ""]
) -> tuple[Int[Array, ""], Int[Array, " 2"]]:
    """Count a rollout's steps and find its first non-finite value, in one all-reduce.

    Args:
        views: This device's views, with leading axes [time, env].
        transitions: This device's transitions, with leading axes [time, env].
        start_step: The run's step count before the rollout.

    Returns:
        The step count after the rollout, and the value of `first_non_finite`.
    """
    length = len(transitions.valid)
    masks = [~jnp.isfinite(x) for x in (views.obs, views.state, transitions.reward)]
    flags = [mask.reshape(length, -1).any(1).astype(jnp.int32) for mask in masks]
    counts = jax.lax.psum(
        jnp.stack([*flags, transitions.valid.sum(1)], axis=1), DEVICE_AXIS
    )
    is_non_finite, steps = counts[:, :-1] > 0, start_step + jnp.cumsum(counts[:, -1])
    time_index, quantity = jnp.divmod(is_non_finite.argmax(), len(_ROLLOUT_QUANTITIES))
    quantity = jnp.where(is_non_finite.any(), quantity, ALL_FINITE)
    first_non_finite = jnp.stack([quantity, steps[time_index]])
    return steps[-1], first_non_finite


def record_non_finite_loss(
    first_non_finite: Int[Array, " 2"],
    losses: Float[Array, " loss"],
    step: Int[Array, ""],
) -> Int[Array, " 2"]:
    """Return `first_non_finite`, updated if it is unset and a loss is not finite."""
    is_non_finite = ~jnp.isfinite(losses)
    record = jnp.stack([len(_ROLLOUT_QUANTITIES) + is_non_finite.argmax(), step])
    is_first = is_non_finite.any() & (first_non_finite[0] == ALL_FINITE)
    return jnp.where(is_first, record, first_non_finite)


def check_finite(progress: TrainingProgress, loss_names: Sequence[str]) -> None:
    """Raise `TrainingError` if `progress` records a NaN or an infinity."""
    quantity, step = np.asarray(progress.first_non_finite)
    if quantity == ALL_FINITE:
        return
    name = (*_ROLLOUT_QUANTITIES, *loss_names)[quantity]
    remedy = (
        "The task must return finite values."
        if name in _ROLLOUT_QUANTITIES
        else "Try a lower method.learning_rate, or smaller rewards."
    )
    raise TrainingError(
        f"{DIVERGENCE_PREFIX}{step}: the {name} is NaN or infinite. {remedy}"
    )
