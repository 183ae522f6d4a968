"""The transitions of MADDPG-M's communication policies: one for each hold.

A hold is a communication interval: the `hold` steps for which the medium is frozen.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.core.types import View
from halfsight.utils.trees import tree_index


class HoldTransition(NamedTuple):
    """A batch of holds, each as one transition."""

    view: View
    reward_sum: Float[Array, " batch"]
    """The undiscounted sum of the task's rewards over the hold."""
    reward_change: Float[Array, " batch"]
    """The hold's last reward minus its first."""
    next_view: View
    terminated: Bool[Array, " batch"]


def find_complete_holds(
    transitions: Transitions, is_refresh: Bool[Array, "time batch"], hold: int
) -> Bool[Array, "time batch"]:
    """Return a mask of the steps that start a hold which ends in the same sequence.

    Args:
        transitions: The stored sequences.
        is_refresh: The steps at which the medium was refreshed.
        hold: The length of a hold, unless its episode ends sooner.
    """
    time = jnp.arange(len(is_refresh))[:, None]
    done = transitions.terminated | transitions.truncated
    has_later_done = time <= jnp.where(done, time, -1).max(0, keepdims=True)
    is_complete = (time + hold <= len(is_refresh)) | has_later_done
    return transitions.valid & is_refresh & is_complete


def aggregate_holds(windows: SequenceBatch) -> HoldTransition:
    """Reduce each window, which starts a hold, to a transition.

    The end of an episode truncates the hold.
    """
    view, transitions, _ = windows
    done = (transitions.terminated | transitions.truncated).astype(jnp.int32)
    in_hold = transitions.valid & (jnp.cumsum(done, 0) == done)
    length, batch_index = in_hold.sum(0), jnp.arange(in_hold.shape[1])
    return HoldTransition(
        tree_index(view, 0),
        jnp.where(in_hold, transitions.reward, 0.0).sum(0),
        transitions.reward[length - 1, batch_index] - transitions.reward[0],
        jax.tree.map(lambda x: x[length, batch_index], view),
        (in_hold & transitions.terminated).any(0),
    )
