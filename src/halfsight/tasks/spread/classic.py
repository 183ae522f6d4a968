"""Fully observable cooperative navigation, which matches mpe2's simple_spread."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from halfsight.core.task import make_unmasked_view
from halfsight.core.types import View
from halfsight.tasks.spread.physics import Points, count_collisions
from halfsight.tasks.spread.settings import ClassicSettings
from halfsight.tasks.spread.task import Spread, SpreadState, compute_coverage_distance


class ClassicSpread(Spread):
    """`spread/classic`. The global state is the concatenation of all observations."""

    is_semi_implicit = False

    def __init__(self, settings: ClassicSettings) -> None:
        agents = settings.agents
        super().__init__(
            settings,
            [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)],
            discrete=settings.discrete,
            obs_size=6 * agents,
            state_size=6 * agents**2,
        )
        self._local_ratio = settings.local_ratio

    def observe(self, env_state: SpreadState) -> View:
        # mpe2's observation has features for the others' messages, which are always 0.
        zero_messages = jnp.zeros((self.spec.agents, 2 * self.spec.agents - 2))
        obs = self._encode_obs(env_state, env_state.landmarks[None], zero_messages)
        return make_unmasked_view(self.spec, obs, obs.ravel())

    def compute_rewards(self, env_state: SpreadState) -> Float[Array, " agent"]:
        global_cost = (1 - self._local_ratio) * compute_coverage_distance(
            env_state.position, env_state.landmarks
        )
        return -global_cost - self._local_ratio * count_collisions(env_state.position)

    def decode_state(self, view: View) -> tuple[Points, Points, Points]:
        position, velocity, landmarks = self._decode_obs(view.obs)
        return position, velocity, landmarks[0]
