"""The battle simulator's reset and step functions, for a batch of environments."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key

from halfsight.core.types import Outcome
from halfsight.tasks.battle import (
    damage,
    enemy_ai,
    movement,
    regeneration,
    reward,
    rng,
    spawning,
    terrain,
    weapons,
)
from halfsight.tasks.battle.actions import apply_actions
from halfsight.tasks.battle.battle_state import (
    BattleState,
    UnitFloats,
    make_initial_state,
)
from halfsight.tasks.battle.maps import Map
from halfsight.tasks.battle.pathfinding import PathTable
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.battle.targeting import compute_target_info
from halfsight.tasks.battle.timing import TICKS_PER_STEP, TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_table import UnitTable


class Simulator:
    """The dynamics of one map. The batch is the last axis of every array.

    Args:
        battle_map: The armies and the terrain.
        settings: The task's settings.
    """

    def __init__(self, battle_map: Map, settings: BattleSettings) -> None:
        self.settings = settings
        self.limit = settings.step_limit or battle_map.limit
        self.layout = battle_map.layout
        self.units = UnitTable(battle_map)
        self.spawn_positions = spawning.compute_spawn_positions(battle_map, self.units)

    @functools.cached_property
    def path_table(self) -> PathTable | None:
        """The shortest paths, or None if the map has no obstacles."""
        return PathTable(self.layout) if terrain.has_obstacles(self.layout) else None

    def start(self, keys: Key[Array, " batch"]) -> BattleState:
        """Return an initial state for each key."""
        samples = rng.sample_uniform(keys, self.units.n_enemies + 2)
        variant = (samples[0] * spawning.SPAWN_VARIANT_COUNT).astype(jnp.int32)
        x, y = (
            jnp.take(coordinates, variant, 1, mode="clip")
            for coordinates in self.spawn_positions
        )
        health = jnp.broadcast_to(self.units.max_health, x.shape)
        ticks_to_scan = enemy_ai.compute_initial_scan_delay(samples[1:-1])
        goal_x, goal_y = self.layout.goal
        goal = goal_x + self.layout.goal_width * (samples[-1:] - 0.5), goal_y
        return make_initial_state(self.units, x, y, health, goal, ticks_to_scan)

    def advance(
        self,
        before: BattleState,
        actions: Int[Array, "ally batch"],
        keys: Key[Array, " batch"],
    ) -> tuple[BattleState, Outcome]:
        """Apply `actions`, and simulate `TICKS_PER_STEP` ticks.

        Returns:
            The next state, and the step's reward and termination flags.
        """
        units = self.units
        # No weapon fires twice in a step, so one sample per unit is enough.
        periods = weapons.compute_periods(
            units, rng.sample_uniform(keys, units.n_units, before.step_count)
        )
        env_state = jax.lax.fori_loop(
            0,
            TICKS_PER_STEP // TICKS_PER_SUBSTEP,
            lambda _, env_state: self._run_substep(env_state, periods),
            apply_actions(units, before, actions),
        )
        env_state = env_state._replace(step_count=env_state.step_count + 1)
        return env_state, reward.compute_outcome(
            units, self.settings, self.limit, before, env_state
        )

    def _run_substep(self, env_state: BattleState, periods: UnitFloats) -> BattleState:
        units = self.units
        env_state = enemy_ai.update_targets(
            units, env_state, self.layout.unlimited_scan_range
        )
        target_info = compute_target_info(units, env_state)
        env_state = movement.move_units(
            units, self.layout, self.path_table, env_state, target_info
        )
        env_state, hits = weapons.fire_weapons(units, env_state, target_info, periods)
        env_state, attackers = damage.apply_hits(units, env_state, hits)
        env_state = enemy_ai.retaliate(units, env_state, attackers)
        env_state = regeneration.apply_healing(units, env_state, target_info)
        return regeneration.regenerate(units, env_state)
