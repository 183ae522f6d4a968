"""The offset of each unit's target, and the time until it is in range."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from halfsight.tasks.battle.battle_state import (
    NO_TARGET,
    BattleState,
    UnitFloats,
    UnitMask,
    get_total_health,
)
from halfsight.tasks.battle.unit_ops import gather_units
from halfsight.tasks.battle.unit_table import UnitTable


class TargetInfo(NamedTuple):
    """Each unit's relation to its target at the start of a substep."""

    has_target: UnitMask
    """Whether the unit and its target are alive. If not, the rest is undefined."""
    dx: UnitFloats
    dy: UnitFloats
    distance: UnitFloats
    ticks_to_range: UnitFloats
    """Whole ticks of movement until the target is in range."""
    target_total_health: UnitFloats


def compute_target_info(units: UnitTable, env_state: BattleState) -> TargetInfo:
    """Return the `TargetInfo` of every unit for `env_state.target`."""
    target = env_state.target
    target_total_health = gather_units(get_total_health(env_state), target)
    has_target = (
        (env_state.health > 0) & (target != NO_TARGET) & (target_total_health > 0)
    )
    dx, dy = (
        gather_units(env_state.x, target) - env_state.x,
        gather_units(env_state.y, target) - env_state.y,
    )
    distance = jnp.sqrt(dx * dx + dy * dy)
    distance_to_range = (
        distance - (units.range + units.radius) - gather_units(units.radius, target)
    )
    # Clamp the speed, so that an immobile unit does not divide by zero.
    speed = np.maximum(units.speed, np.float32(1e-9))
    ticks_to_range = jnp.maximum(jnp.ceil((distance_to_range - 1e-5) / speed), 0)
    return TargetInfo(has_target, dx, dy, distance, ticks_to_range, target_total_health)
