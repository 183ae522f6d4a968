"""Exact policy evaluation, by enumerating every reachable joint history."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from halfsight.core.types import Carry
from halfsight.tasks.dpomdp.model import DecPomdpModel
from halfsight.utils.trees import tree_repeat

MAX_HISTORIES = 2_000_000
MAX_PROBABILITIES = 100_000_000
"""The limit on the number of histories times the number of states."""
_BATCH_SIZE = 1024


def compute_policy_return(
    model: DecPomdpModel,
    horizon: int,
    initial_carry: Carry,
    select_actions: Callable[[Carry, Array, Array], tuple[Array, Carry]],
) -> float | None:
    """Compute the expected undiscounted return of a deterministic joint policy.

    Args:
        model: The Dec-POMDP.
        horizon: The number of steps in an episode.
        initial_carry: The policy's recurrent state at the start of an episode.
        select_actions: Maps `(carry, joint observation index, time)` to the actions
            `[agent]` and the next carry.

    Returns:
        The return, or None if it would exceed `MAX_HISTORIES` or `MAX_PROBABILITIES`.
    """
    select_batch_actions = jax.jit(jax.vmap(select_actions, in_axes=(0, 0, None)))
    # A history is P(state, history) for each state, its last observation and its carry.
    root = (model.start[None], np.zeros(1, np.int32), tree_repeat(initial_carry, 1))
    stack, expected_return = [(0, root)], 0.0
    history_budget = min(MAX_HISTORIES, MAX_PROBABILITIES // len(model.start))
    while stack:
        time, histories = stack.pop()
        count = len(histories[0])
        if count > _BATCH_SIZE:
            stack.append((time, _take_rows(histories, slice(_BATCH_SIZE, None))))
            count = _BATCH_SIZE
        # Pad a short batch with repeated rows, to avoid recompilation.
        padded_rows = np.arange(_BATCH_SIZE) % count
        probabilities, observations, carries = _take_rows(histories, padded_rows)
        outputs = select_batch_actions(carries, observations, jnp.int32(time))
        probabilities = probabilities[:count]
        actions, carries = _take_rows(outputs, slice(count))
        joint_actions = np.ravel_multi_index(tuple(actions.T), model.action_counts)
        expected_return += float((probabilities * model.rewards[joint_actions]).sum())
        if time + 1 < horizon:
            for action in np.unique(joint_actions):
                rows = np.flatnonzero(joint_actions == action)
                predicted = probabilities[rows] @ model.transitions[action]
                emissions = model.observations[action]
                parents, observations = np.nonzero(predicted @ emissions)
                history_budget -= max(len(parents), _BATCH_SIZE)
                if history_budget < 0:
                    return None
                children = (
                    predicted[parents] * emissions.T[observations],
                    observations.astype(np.int32),
                    _take_rows(carries, rows[parents]),
                )
                stack.append((time + 1, children))
    return expected_return


def compute_random_return(model: DecPomdpModel, horizon: int) -> float:
    """Compute the expected undiscounted return of `horizon` uniformly random steps."""
    rewards, transitions = model.rewards.mean(0), model.transitions.mean(0)
    probabilities, expected_return = model.start, 0.0
    for _ in range(horizon):
        expected_return += float(probabilities @ rewards)
        probabilities = probabilities @ transitions
    return expected_return


def _take_rows(tree: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree)
