"""The six scenarios of MADDPG-M (Kilinc and Montana, 2018), with false landmarks.

An agent's role determines which landmarks are visible to it. It observes false
positions for the others. Roles are constant (fixed), sampled for each episode
(alternating), or the agents' ranks by distance to the origin (dynamic).
"""

import abc
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from halfsight.core.task import make_unmasked_view
from halfsight.core.types import View
from halfsight.tasks.spread.physics import (
    TIME_STEP,
    Points,
    compute_norm,
    count_collisions,
)
from halfsight.tasks.spread.settings import BroadcastSettings, NoisySettings
from halfsight.tasks.spread.task import (
    ObservationNoise,
    Spread,
    SpreadState,
    compute_coverage_distance,
    sample_points,
)

Roles = Int[Array, " agent"]
Obs = Float[Array, "agent feature"]
Messages = Float[Array, "agent message feature"]
_DIRECTIONS = [(0, 1), (-1, 0), (0, -1), (1, 0)]


class NoisySpread(Spread):
    """The base class of the scenarios with false landmarks.

    Args:
        schedule: How roles are assigned: "fixed", "alternating" or "dynamic".
        settings: The task's settings.
    """

    is_semi_implicit = True
    _first_role: int
    """Under the fixed schedule, agent i has role `(i + _first_role) % agents`."""

    def __init__(self, schedule: str, settings: NoisySettings) -> None:
        agents = settings.agents
        self._schedule = schedule
        self._has_gaussian_noise = settings.wrong_landmarks == "gaussian"
        # Only sampled roles need a cue feature. Others follow from index or position.
        cue_size = agents if self.has_assigned_goals else 1
        self._cue_size = cue_size if schedule == "alternating" else 0
        super().__init__(
            settings,
            [(0, 0), *_DIRECTIONS] if settings.discrete else _DIRECTIONS,
            discrete=settings.discrete,
            obs_size=4 * agents + 2 + self._cue_size,
            state_size=6 * agents,
        )

    @abc.abstractmethod
    def _get_visibility(self, roles: Roles) -> Bool[Array, "agent #landmark"]:
        """Return which landmarks each agent observes at their true positions."""

    @abc.abstractmethod
    def _compute_intrinsic_costs(
        self, position: Points, velocity: Points, messages: Messages
    ) -> Float[Array, " agent"]:
        """Return each agent's cost, assuming that `messages` has the true landmarks."""

    def start(self, key: PRNGKeyArray) -> SpreadState:
        agents = self.spec.agents
        state_key, noise_key, role_key = jax.random.split(key, 3)
        env_state = super().start(state_key)
        if self._has_gaussian_noise:
            false_landmarks = env_state.landmarks[None] + jax.random.normal(
                noise_key, (agents, agents, 2)
            )
        else:
            false_landmarks = sample_points(noise_key, agents, agents)
        return env_state._replace(
            noise=ObservationNoise(false_landmarks, self._sample_roles(role_key))
        )

    def observe(self, env_state: SpreadState) -> View:
        noise = cast("ObservationNoise", env_state.noise)
        if self._schedule == "alternating":
            is_visible = self._get_visibility(noise.sampled_roles)
        else:
            is_visible = self._get_visibility(self._infer_roles(env_state.position))
        observed_landmarks = jnp.where(
            is_visible[..., None], env_state.landmarks[None], noise.false_landmarks
        )
        obs = self._encode_obs(
            env_state, observed_landmarks, is_visible[:, : self._cue_size].astype(float)
        )
        state = jnp.stack(
            [env_state.position, env_state.velocity, env_state.landmarks]
        ).ravel()
        return make_unmasked_view(self.spec, obs, state)

    def decode_state(self, view: View) -> tuple[Points, Points, Points]:
        position, velocity, landmarks = view.state.reshape(3, -1, 2)
        return position, velocity, landmarks

    def intrinsic_reward(
        self, view: View, medium: Float[Array, "agent message_feature"]
    ) -> Float[Array, " agent"]:
        messages = medium.reshape(self.spec.agents, -1, self.spec.obs_size)
        return -self._compute_intrinsic_costs(*self._decode_obs(view.obs)[:2], messages)

    def oracle_route(self, obs: Obs) -> Int[Array, "agent *message"]:
        if self._cue_size:
            is_visible = obs[:, -self._cue_size :] > 0.5
        else:
            is_visible = self._get_visibility(
                self._infer_roles(self._decode_obs(obs)[0])
            )
        return jnp.broadcast_to(is_visible.argmax(0), self.spec.agents)

    def _decode_sent_landmarks(
        self, messages: Messages, message_index: int = 0
    ) -> Float[Array, "agent landmark 2"]:
        # Use the sender's position in the message, since it may have moved since then.
        return self._decode_obs(messages[:, message_index])[2]

    def _sample_roles(self, key: PRNGKeyArray) -> Roles:
        return _compute_ranks(jax.random.uniform(key, (self.spec.agents,)))

    def _infer_roles(self, position: Points) -> Roles:
        if self._schedule == "dynamic":
            return _compute_ranks(compute_norm(position))
        return (jnp.arange(self.spec.agents) + self._first_role) % self.spec.agents


class BroadcastSpread(NoisySpread):
    """All landmarks are visible to role 0 only. Any agent may cover any landmark."""

    _first_role = 0

    def __init__(self, schedule: str, settings: BroadcastSettings) -> None:
        super().__init__(schedule, settings)
        self._uses_difference_reward = settings.intrinsic_credit == "own"

    def compute_rewards(self, env_state: SpreadState) -> Float[Array, " agent"]:
        cost = self._compute_team_cost(env_state.position, env_state.landmarks)
        return jnp.full(self.spec.agents, -cost)

    def _get_visibility(self, roles: Roles) -> Bool[Array, "agent #landmark"]:
        return (roles == 0)[:, None]

    def _compute_intrinsic_costs(
        self, position: Points, velocity: Points, messages: Messages
    ) -> Float[Array, " agent"]:
        landmarks = self._decode_sent_landmarks(messages)
        costs = jax.vmap(self._compute_team_cost, in_axes=(None, 0))(
            position, landmarks
        )
        if not self._uses_difference_reward:
            return costs
        displacement = jnp.eye(len(position))[..., None] * (TIME_STEP * velocity)[None]
        return costs - jax.vmap(self._compute_team_cost)(
            position[None] - displacement, landmarks
        )

    def _compute_team_cost(
        self, position: Points, landmarks: Points
    ) -> Float[Array, ""]:
        return (
            compute_coverage_distance(position, landmarks)
            + count_collisions(position).sum() / 2
        )


class UnicastSpread(NoisySpread):
    """Landmark i is visible to role i only, and agent i must cover it."""

    has_assigned_goals = True
    _first_role = 1

    def compute_rewards(self, env_state: SpreadState) -> Float[Array, " agent"]:
        distance = compute_norm(
            env_state.position - self.compute_goals(env_state.landmarks)
        ).sum()
        cost = distance + count_collisions(env_state.position).sum() / 2
        return jnp.full(self.spec.agents, -cost)

    def _get_visibility(self, roles: Roles) -> Bool[Array, "agent #landmark"]:
        return jax.nn.one_hot(roles, self.spec.agents, dtype=bool)

    def _compute_intrinsic_costs(
        self, position: Points, velocity: Points, messages: Messages
    ) -> Float[Array, " agent"]:
        distances = compute_norm(position - self._decode_goals(messages))
        return distances + count_collisions(position)

    def _decode_goals(self, messages: Messages) -> Points:
        return jnp.diagonal(self._decode_sent_landmarks(messages)).T


def _compute_ranks(values: Float[Array, " agent"]) -> Roles:
    """Return each value's rank in ascending order, with ties broken by index."""
    index = jnp.arange(len(values))
    row, column = values[:, None], values[None]
    return ((column < row) | ((column == row) & (index[None] < index[:, None]))).sum(1)
