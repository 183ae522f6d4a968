"""SMAX against a scripted enemy, which also reports wins and deaths."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from halfsight.tasks.adapters.jaxmarl.arrays import allow_implicit_promotion
from halfsight.tasks.adapters.jaxmarl.render import render_smax
from halfsight.tasks.adapters.jaxmarl.rules import get_surviving_teams
from halfsight.tasks.adapters.jaxmarl.task import STATE_KEY, JaxMarlState, JaxMarlTask


class SmaxTask(JaxMarlTask):
    """Observations that no wrapper changes are recomputed, and not stored."""

    can_win = True

    @allow_implicit_promotion()
    def draw(
        self, before: JaxMarlState, env_state: JaxMarlState, links: np.ndarray
    ) -> Any:
        battle_state = self._get_base_state(env_state).state
        return render_smax(self._chain.base, battle_state, env_state.time)

    def _find_state_method(self) -> Callable[[Any], Any] | None:
        if STATE_KEY in self._obs_shapes and not self._passthrough.observations:
            return None
        return self._chain.find_state_method("get_world_state")

    def _find_entity_declaration(self) -> Any:
        """A unit list holds the other allies, the enemies, then own features."""
        declaration, base = super()._find_entity_declaration(), self._chain.base
        is_unit_list = base.observation_type == "unit_list"
        if declaration is not None or not (
            self._passthrough.observations and is_unit_list
        ):
            return declaration
        size, ally_count = len(base.unit_features), base.num_allies - 1
        allies = {"count": ally_count, "size": size}
        enemies = {"start": ally_count * size, "count": base.num_enemies, "size": size}
        space = self._action_space
        if space.is_discrete and space.max_size == base.num_ally_actions:
            enemies["first_action"] = base.num_movement_actions
        return [allies, enemies] if ally_count else [enemies]

    def _select_stored_obs(self, obs: Any) -> dict[Any, Array] | None:
        if self._passthrough.observations:
            return None
        return super()._select_stored_obs(obs)

    def _get_obs(self, env_state: JaxMarlState) -> Any:
        if not self._passthrough.observations:
            return super()._get_obs(env_state)
        owner = self._chain.find_owner("get_obs")
        return owner.get_obs(self._chain.get_layer_state(owner, env_state.inner))

    def _get_alive(self, env_state: JaxMarlState) -> Bool[Array, " agent"]:
        base = self._chain.base
        if self._agents != base.agents:
            return env_state.alive
        return self._get_base_state(env_state).state.unit_alive[: base.num_allies]

    def _has_won(self, env_state: JaxMarlState) -> Bool[Array, ""]:
        battle_state = self._get_base_state(env_state).state
        allies, enemies = get_surviving_teams(self._chain.base, battle_state)
        return allies & ~enemies
