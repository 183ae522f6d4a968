"""The simulator's state. The batch is the last axis of every array."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from halfsight.core.actions import NO_ACTION
from halfsight.tasks.battle.data_files import Number
from halfsight.tasks.battle.unit_table import UnitTable

UnitFloats = Float[Array, "unit batch"]
UnitIndices = Int[Array, "unit batch"]
UnitMask = Bool[Array, "unit batch"]

NO_TARGET = -1
"""The target index of a unit without a target."""
IDLE_COOLDOWN = -1.0
"""The cooldown of a weapon that was ready and did not fire."""
HEALTH_EPSILON = 1e-3
"""Health differences below this are treated as rounding error."""
MAX_AGE_TICKS = 1e4
"""The age, in ticks, of an event that has not occurred."""


class Displacement(NamedTuple):
    """Each unit's movement in one substep, in map cells."""

    x: Float[Array, "unit *batch"]
    y: Float[Array, "unit *batch"]


class Attacks(NamedTuple):
    """Each unit's latest attack, whose hits may still be pending."""

    target: Int[Array, "unit *batch"]
    age: Float[Array, "unit *batch"]
    """Ticks since the attack started."""
    flight_ticks: Float[Array, "unit *batch"]
    """The missile's travel time; 0 for a weapon without a missile."""


class BattleState(NamedTuple):
    """The state of one battle, or of a batch of battles.

    Times are in ticks. An optional field is None if no unit on the map uses it.
    """

    x: Float[Array, "unit *batch"]
    y: Float[Array, "unit *batch"]
    health: Float[Array, "unit *batch"]
    cooldown: Float[Array, "unit *batch"]
    target: Int[Array, "unit *batch"]
    """The index of the unit being attacked or healed, or `NO_TARGET`."""
    deflection: Displacement
    """The correction that collision avoidance made to the last displacement."""
    action: Int[Array, "ally *batch"]
    """Each ally's last action."""
    goal_x: Float[Array, "enemy *batch"]
    goal_y: Float[Array, "enemy *batch"]
    ticks_to_scan: Int[Array, "enemy *batch"]
    """Ticks until each enemy's next target scan."""
    step_count: Int[Array, "*batch"]
    shield: Float[Array, "unit *batch"] | None
    ticks_since_damage: Float[Array, "unit *batch"] | None
    energy: Float[Array, "unit *batch"] | None
    speed: Float[Array, "unit *batch"] | None
    """The current speed, on maps where a unit has finite acceleration."""
    attacks: Attacks | None
    can_explode: Bool[Array, "unit *batch"] | None
    """Whether the unit is a Baneling that has not exploded yet."""


def make_initial_state(
    units: UnitTable,
    x: UnitFloats,
    y: UnitFloats,
    health: UnitFloats,
    goal: Sequence[Number | Array],
    ticks_to_scan: Int[Array, "enemy batch"],
) -> BattleState:
    """Return a batch of states in which all units are idle.

    Args:
        units: The map's unit table.
        x: Each unit's x coordinate.
        y: Each unit's y coordinate.
        health: Each unit's health; 0 for a dead unit.
        goal: The (x, y) point to which the enemy team attack-moves.
        ticks_to_scan: Ticks until each enemy's first target scan.
    """

    def broadcast(value: float | np.ndarray) -> UnitFloats:
        return jnp.broadcast_to(jnp.asarray(value, jnp.float32), x.shape)

    no_target = jnp.full(x.shape, NO_TARGET, jnp.int32)
    no_attacks = Attacks(no_target, broadcast(MAX_AGE_TICKS), broadcast(0.0))
    is_explosive = units.explosion_radius > 0
    has_shields = units.max_shield.any()
    energy = units.make_column(
        lambda unit: unit.healing.start_energy if unit.healing else 0
    )
    enemy_alive = health[units.enemies] > 0
    return BattleState(
        x=x,
        y=y,
        health=health,
        cooldown=broadcast(IDLE_COOLDOWN),
        target=no_target,
        deflection=Displacement(broadcast(0.0), broadcast(0.0)),
        action=jnp.full(x[units.allies].shape, NO_ACTION, jnp.int32),
        # Each enemy's goal is offset, so that the team keeps its formation.
        goal_x=goal[0] + _subtract_centroid(x[units.enemies], enemy_alive),
        goal_y=goal[1] + _subtract_centroid(y[units.enemies], enemy_alive),
        ticks_to_scan=ticks_to_scan,
        step_count=jnp.zeros(x.shape[1], jnp.int32),
        shield=broadcast(units.max_shield) if has_shields else None,
        ticks_since_damage=broadcast(MAX_AGE_TICKS) if has_shields else None,
        energy=broadcast(energy) if units.healers else None,
        speed=broadcast(0.0) if np.isfinite(units.acceleration).any() else None,
        attacks=None if units.all_instant else no_attacks,
        can_explode=(health > 0) & is_explosive if is_explosive.any() else None,
    )


def _subtract_centroid(positions: UnitFloats, mask: UnitMask) -> UnitFloats:
    unit_count = mask.astype(positions.dtype).sum(0, keepdims=True)
    position_sum = jnp.where(mask, positions, 0).sum(0, keepdims=True)
    return positions - position_sum / jnp.maximum(unit_count, 1)


def get_total_health(env_state: BattleState) -> UnitFloats:
    """Return each unit's health plus shield."""
    if env_state.shield is None:
        return env_state.health
    return env_state.health + env_state.shield
