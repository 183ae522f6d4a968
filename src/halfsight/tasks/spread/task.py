"""The base class of the spread tasks: state, dynamics and observation layout."""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Num, PRNGKeyArray

from halfsight.core.task import Task
from halfsight.core.types import Controller, Outcome, Spec, View
from halfsight.tasks.spread import physics
from halfsight.tasks.spread.oracle import OracleController
from halfsight.tasks.spread.physics import Points
from halfsight.tasks.spread.settings import SpreadSettings

EPISODE_LIMIT = 25


class ObservationNoise(NamedTuple):
    """The observation noise of a noisy scenario. It is fixed for an episode."""

    false_landmarks: Float[Array, "*batch agent landmark 2"]
    """The position that an agent observes for a landmark that is not visible to it."""
    sampled_roles: Int[Array, "*batch agent"]
    """The agents' roles under the alternating schedule."""


class SpreadState(NamedTuple):
    """The environment state of a spread task."""

    position: Float[Array, "*batch agent 2"]
    velocity: Float[Array, "*batch agent 2"]
    landmarks: Float[Array, "*batch landmark 2"]
    time: Int[Array, "*batch"]
    noise: ObservationNoise | None = None
    """None in the classic scenario."""


def sample_points(key: PRNGKeyArray, *shape: int) -> Float[Array, "... 2"]:
    """Sample `[*shape, 2]` points uniformly from the square [-1, 1] x [-1, 1]."""
    return jax.random.uniform(key, (*shape, 2), minval=-1.0, maxval=1.0)


class Spread(Task):
    """Cooperative navigation, with as many landmarks as agents (Lowe et al., 2017).

    An observation starts with the agent's velocity and position, and the relative
    positions of the landmarks and of the other agents.

    Args:
        settings: The task's settings.
        directions: The control vector of each discrete action, or of each component
            of a continuous action.
        discrete: Whether the actions are discrete.
        obs_size: The size of one agent's observation.
        state_size: The size of the global state.
    """

    is_semi_implicit: bool
    """Whether the integrator is semi-implicit rather than explicit Euler."""
    has_assigned_goals: bool = False
    """Whether agent i must cover goal i, rather than any agent any landmark."""

    def __init__(
        self,
        settings: SpreadSettings,
        directions: list[tuple[int, int]],
        *,
        discrete: bool,
        obs_size: int,
        state_size: int,
    ) -> None:
        self.directions = np.array(directions, np.float32)
        self._sum_rewards = settings.team_reward == "sum"
        agents = settings.agents
        sets = ((4, agents, 2), (4 + 2 * agents, agents - 1, 2))[:agents]
        self.spec = Spec(
            agents=agents,
            obs_size=obs_size,
            state_size=state_size,
            actions=len(directions),
            limit=EPISODE_LIMIT,
            sets=() if self.has_assigned_goals else sets,
            bounds=None if discrete else ((0.0, 1.0),) * len(directions),
        )

    @abc.abstractmethod
    def compute_rewards(self, env_state: SpreadState) -> Float[Array, " agent"]:
        """Return each agent's reward for reaching `env_state`."""

    @abc.abstractmethod
    def decode_state(self, view: View) -> tuple[Points, Points, Points]:
        """Return the positions, velocities and true landmarks in the global state."""

    def compute_goals(self, landmarks: Points) -> Points:
        """Return the goal positions, which by default are the landmarks."""
        return landmarks

    def start(self, key: PRNGKeyArray) -> SpreadState:
        position, landmarks = sample_points(key, 2, self.spec.agents)
        return SpreadState(position, jnp.zeros_like(position), landmarks, jnp.int32(0))

    def advance(
        self,
        env_state: SpreadState,
        actions: Num[Array, " agent ..."],
        key: PRNGKeyArray,
    ) -> tuple[SpreadState, Outcome]:
        if self.spec.bounds is None:
            control = jnp.asarray(self.directions)[actions]
        else:
            magnitudes = jnp.clip(actions, 0, 1)
            control = (magnitudes[..., None] * self.directions[None]).sum(1)
        position, velocity = physics.integrate_step(
            env_state.position,
            env_state.velocity,
            control,
            is_semi_implicit=self.is_semi_implicit,
        )
        env_state = env_state._replace(
            position=position, velocity=velocity, time=env_state.time + 1
        )
        rewards = self.compute_rewards(env_state)
        reward = rewards.sum() if self._sum_rewards else rewards.mean()
        truncated = env_state.time >= EPISODE_LIMIT
        return env_state, Outcome(reward, jnp.array(False), truncated)

    def get_scripts(self) -> Mapping[str, Controller]:
        return {"oracle": OracleController(self)}

    def draw(
        self, before: SpreadState, env_state: SpreadState, links: np.ndarray
    ) -> object:
        from halfsight.tasks.spread.rendering import render_frame

        env_state = jax.device_put(env_state)
        observed_landmarks = np.asarray(
            self._decode_obs(self.observe(env_state).obs)[2]
        )
        goals = (
            np.asarray(self.compute_goals(env_state.landmarks))
            if self.has_assigned_goals
            else None
        )
        position, landmarks = map(np.asarray, (env_state.position, env_state.landmarks))
        return render_frame(position, landmarks, observed_landmarks, links, goals)

    def _encode_obs(
        self,
        env_state: SpreadState,
        landmarks: Float[Array, "#agent landmark 2"],
        extra_features: Float[Array, "agent extra_feature"],
    ) -> Float[Array, "agent feature"]:
        """Build the observations, given the `landmarks` that each agent observes."""
        agents, position = self.spec.agents, env_state.position
        other_indices = np.nonzero(~np.eye(agents, dtype=bool))[1].reshape(agents, -1)
        offsets = [
            points - position[:, None]
            for points in (landmarks, position[other_indices])
        ]
        flat_offsets = [offset.reshape(agents, -1) for offset in offsets]
        return jnp.concatenate(
            [env_state.velocity, position, *flat_offsets, extra_features], -1
        )

    def _decode_obs(
        self, obs: Float[Array, "agent feature"]
    ) -> tuple[Points, Points, Float[Array, "agent landmark 2"]]:
        """Return the position, velocity and absolute landmarks in each observation."""
        agents, position = self.spec.agents, obs[:, 2:4]
        offsets = obs[:, 4 : 4 + 2 * agents].reshape(agents, agents, 2)
        return position, obs[:, :2], position[:, None] + offsets


def compute_coverage_distance(
    position: Points, landmarks: Float[Array, "landmark 2"]
) -> Float[Array, ""]:
    """Return the sum over landmarks of the distance to the nearest agent."""
    return physics.compute_distances(position, landmarks).min(0).sum()
