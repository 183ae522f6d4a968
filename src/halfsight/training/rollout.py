"""The collector: runs the behaviour policy for rollouts of a fixed length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key

from halfsight.core.learner import Learner, LearnerState, Transitions
from halfsight.core.task import VectorEnv
from halfsight.core.types import Carry, EnvState, Snapshot, View
from halfsight.utils.trees import tree_repeat, tree_where


class CollectorState(NamedTuple):
    """The episodes in progress, which continue from one rollout to the next."""

    env_states: EnvState
    carry: Carry
    awaiting_final_obs: Bool[Array, " env"]
    """Whether the episode has ended and its final observation is yet to be stored."""


class Rollout(NamedTuple):
    """One sequence per environment, in the compact form that replay stores."""

    snapshots: Snapshot
    """Leading axes [time + 1, env]."""
    transitions: Transitions
    """Leading axes [time, env]."""
    carry: Carry
    """The recurrent state before the first step, with leading axis [env]."""


def init_collector(
    env: VectorEnv, learner: Learner, keys: Key[Array, " env"]
) -> CollectorState:
    """Start an episode in each environment of `env`, from one of `keys` each."""
    carry = tree_repeat(learner.reset(), env.size)
    return CollectorState(env.start(keys), carry, jnp.zeros(env.size, bool))


def collect_rollout(
    env: VectorEnv,
    learner: Learner,
    learner_state: LearnerState,
    collector_state: CollectorState,
    steps: Int[Array, " time"],
    keys: Key[Array, " env"],
) -> tuple[CollectorState, Rollout, View]:
    """Collect one rollout. Episodes are reset automatically and packed end to end.

    Args:
        env: The environments.
        learner: Selects the actions, with exploration.
        learner_state: The learner's parameters.
        collector_state: The episodes in progress.
        steps: The run's step count at each time index, for exploration schedules.
        keys: A random key for each environment.

    Returns:
        The next collector state, the rollout, and the views from which actions were
        selected, with leading axes [time, env].
    """
    select_actions = jax.vmap(learner.select_actions, in_axes=(None, 0, 0, None, 0))
    initial_carry = tree_repeat(learner.reset(), env.size)

    def collect_step(
        state: CollectorState, inputs: tuple[Array, Array]
    ) -> tuple[CollectorState, tuple]:
        step, (action_keys, env_keys, reset_keys) = inputs
        view = env.observe(state.env_states)
        actions, carry, extras = select_actions(
            learner_state, view, state.carry, step, action_keys
        )
        env_states, outcome = env.advance(state.env_states, actions, env_keys)
        valid = ~state.awaiting_final_obs
        terminated, truncated = valid & outcome.terminated, valid & outcome.truncated
        awaiting_final_obs = jnp.where(terminated, learner.needs_final_obs, truncated)
        restarts = ~valid | (terminated & ~awaiting_final_obs)
        reward = jnp.where(valid, outcome.reward, 0.0)
        transitions = Transitions(
            actions, reward, terminated, truncated, valid, restarts, extras
        )
        next_state = CollectorState(
            env.restart(env_states, restarts, reset_keys),
            tree_where(restarts, initial_carry, carry),
            awaiting_final_obs,
        )
        return next_state, (env.snapshot(state.env_states), transitions, view)

    split_keys = jax.vmap(lambda k: jax.random.split(k, (len(steps), 3)), out_axes=2)
    final_state, (snapshots, transitions, views) = jax.lax.scan(
        collect_step, collector_state, (steps, split_keys(keys))
    )
    snapshots = jax.tree.map(
        lambda sequence, final: jnp.concatenate([sequence, final[None]]),
        snapshots,
        env.snapshot(final_state.env_states),
    )
    return final_state, Rollout(snapshots, transitions, collector_state.carry), views
