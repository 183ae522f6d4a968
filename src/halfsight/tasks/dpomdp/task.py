"""A finite-horizon tabular Dec-POMDP as a task."""

from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.task import CompactVectorEnv, Task
from halfsight.core.types import Carry, Outcome, Spec, View
from halfsight.tasks.dpomdp.exact_return import (
    compute_policy_return,
    compute_random_return,
)
from halfsight.tasks.dpomdp.model import DecPomdpModel
from halfsight.tasks.dpomdp.parser import read_model
from halfsight.tasks.dpomdp.settings import HorizonSettings


@runtime_checkable
class _DeterministicPolicy(Protocol):
    def reset(self) -> Carry: ...

    def act(self, obs: Array, legal: Array, carry: Carry, /) -> tuple[Array, Carry]: ...


class DecPomdpState(NamedTuple):
    """The environment state of a `DecPomdp`."""

    state: Int[Array, "*batch"]
    observation: Int[Array, "*batch"]
    """The joint observation's index. It is unused at time 0."""
    time: Int[Array, "*batch"]


class DecPomdp(Task):
    """A tabular Dec-POMDP that terminates after a fixed number of steps.

    Each observation, and the global state, is a one-hot vector followed by the fraction
    of the episode that remains.

    Args:
        model: The transition, observation and reward tables.
        horizon: The number of steps in an episode.
    """

    def __init__(self, model: DecPomdpModel, horizon: int) -> None:
        self.model = model
        self.spec = Spec(
            agents=len(model.action_counts),
            obs_size=max(model.observation_counts) + 1,
            state_size=len(model.start) + 1,
            actions=max(model.action_counts),
            limit=horizon,
        )

    def batched(self, size: int) -> CompactVectorEnv:
        return CompactVectorEnv(self, size)

    def start(self, key: PRNGKeyArray) -> DecPomdpState:
        state = _sample_index(jnp.asarray(self.model.start), key)
        return DecPomdpState(state, jnp.int32(0), jnp.int32(0))

    def advance(
        self, env_state: DecPomdpState, actions: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[DecPomdpState, Outcome]:
        model, (state_key, observation_key) = self.model, jax.random.split(key)
        joint_action = jnp.ravel_multi_index(
            tuple(actions), model.action_counts, mode="clip"
        )
        state = _sample_index(
            jnp.asarray(model.transitions)[joint_action, env_state.state], state_key
        )
        observation = _sample_index(
            jnp.asarray(model.observations)[joint_action, state], observation_key
        )
        reward = jnp.asarray(model.rewards)[joint_action, env_state.state]
        terminated = env_state.time + 1 >= self.spec.limit
        outcome = Outcome(reward, terminated, jnp.array(False))
        return DecPomdpState(state, observation, env_state.time + 1), outcome

    def observe(self, env_state: DecPomdpState) -> View:
        spec, model = self.spec, self.model
        time_remaining = 1 - env_state.time.astype(float) / spec.limit
        observations = jnp.stack(
            jnp.unravel_index(env_state.observation, model.observation_counts)
        )
        one_hot = jax.nn.one_hot(
            jnp.where(env_state.time > 0, observations, -1), spec.obs_size
        )
        state = jax.nn.one_hot(env_state.state, spec.state_size)
        legal = np.arange(spec.actions) < np.array(model.action_counts)[:, None]
        return View(
            one_hot.at[:, -1].set(time_remaining),
            state.at[-1].set(time_remaining),
            jnp.asarray(legal),
            jnp.ones(spec.agents, bool),
        )

    def exact_return(self, controller: _DeterministicPolicy | None) -> float | None:
        """Return the expected return of `controller`, or of random actions for None.

        The result is None if there are too many histories to enumerate.
        """
        if controller is None:
            return compute_random_return(self.model, self.spec.limit)

        def select_actions(
            carry: Carry, observation: Array, time: Array
        ) -> tuple[Array, Carry]:
            view = self.observe(DecPomdpState(jnp.int32(0), observation, time))
            return controller.act(view.obs, view.legal, carry)

        return compute_policy_return(
            self.model, self.spec.limit, controller.reset(), select_actions
        )


def _sample_index(
    probabilities: Float[Array, " outcome"], key: PRNGKeyArray
) -> Int[Array, ""]:
    return jax.random.choice(key, len(probabilities), p=probabilities)


def make(file: str, settings: HorizonSettings) -> DecPomdp:
    """Return the task `dpomdp/FILE`, or raise `UsageError` if `file` is invalid."""
    return DecPomdp(read_model(Path(file)), settings.horizon)
