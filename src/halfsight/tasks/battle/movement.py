"""Unit movement: towards a target, the enemy's goal, or in a move direction."""

import jax
import jax.numpy as jnp
import numpy as np

from halfsight.tasks.battle import terrain
from halfsight.tasks.battle.actions import get_move_direction
from halfsight.tasks.battle.battle_state import (
    BattleState,
    Displacement,
    UnitFloats,
    UnitMask,
)
from halfsight.tasks.battle.collision import avoid_collisions
from halfsight.tasks.battle.maps import MAP_BORDER, MAP_SIZE, Layout
from halfsight.tasks.battle.pathfinding import PathTable
from halfsight.tasks.battle.targeting import TargetInfo
from halfsight.tasks.battle.timing import TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_table import UnitTable


def move_units(
    units: UnitTable,
    layout: Layout,
    path_table: PathTable | None,
    env_state: BattleState,
    target_info: TargetInfo,
) -> BattleState:
    """Move every unit by one substep.

    Args:
        units: The map's unit table.
        layout: The map's terrain.
        path_table: The shortest paths, or None if the map has no obstacles.
        env_state: The state before the movement.
        target_info: Each unit's relation to its target.
    """
    dx, dy, length = _compute_desired_movement(units, env_state, target_info)
    if env_state.speed is not None:
        speed = env_state.speed + units.acceleration * TICKS_PER_SUBSTEP
        speed = jnp.where(length > 0, jnp.minimum(speed, units.speed), 0)
        length = jnp.minimum(length, speed * TICKS_PER_SUBSTEP)
        env_state = env_state._replace(speed=speed)
    if path_table is not None:
        waypoint_dx, waypoint_dy = path_table.get_next_waypoint(
            env_state.x, env_state.y, env_state.x + dx, env_state.y + dy
        )
        # A move action is too short to need pathfinding.
        uses_pathfinding = target_info.has_target | (units.indices >= units.n_allies)
        follows_path = (
            units.is_ground
            & uses_pathfinding
            & ((waypoint_dx != 0) | (waypoint_dy != 0))
        )
        dx, dy = (
            jnp.where(follows_path, waypoint_dx, dx),
            jnp.where(follows_path, waypoint_dy, dy),
        )

    scale = length * jax.lax.rsqrt(dx * dx + dy * dy + 1e-12)
    desired = Displacement(dx * scale, dy * scale)
    steered = avoid_collisions(units, env_state, desired)
    x, y = _apply_terrain(units, layout, env_state, *steered)
    deflection = Displacement(
        _compute_deflection(desired.x, steered.x, x - env_state.x),
        _compute_deflection(desired.y, steered.y, y - env_state.y),
    )
    return env_state._replace(x=x, y=y, deflection=deflection)


def _compute_deflection(
    desired: UnitFloats, steered: UnitFloats, actual: UnitFloats
) -> UnitFloats:
    """Return the collision deflection, reversed if terrain blocked it."""
    deflection = steered - desired
    return jnp.where((steered - actual) * deflection > 1e-4, -deflection, deflection)


def _compute_desired_movement(
    units: UnitTable, env_state: BattleState, target_info: TargetInfo
) -> tuple[UnitFloats, UnitFloats, UnitFloats]:
    """Return each unit's offset to its destination, and its distance this substep."""
    east, north = get_move_direction(env_state.action)
    dx = jnp.concatenate([east, env_state.goal_x - env_state.x[units.enemies]])
    dy = jnp.concatenate([north, env_state.goal_y - env_state.y[units.enemies]])
    movable_ticks = jnp.full(dx.shape, TICKS_PER_SUBSTEP, jnp.float32)
    if env_state.attacks is not None:
        movable_ticks -= jnp.clip(
            units.damage_point - env_state.attacks.age, 0, TICKS_PER_SUBSTEP
        )

    pursuit_length = (
        jnp.minimum(target_info.ticks_to_range, movable_ticks) * units.speed
    )
    move_length = jnp.minimum(jnp.sqrt(dx * dx + dy * dy), movable_ticks * units.speed)
    length = jnp.where(
        target_info.has_target,
        pursuit_length,
        jnp.where(env_state.health > 0, move_length, 0),
    )
    return (
        jnp.where(target_info.has_target, target_info.dx, dx),
        jnp.where(target_info.has_target, target_info.dy, dy),
        length,
    )


def _apply_terrain(
    units: UnitTable,
    layout: Layout,
    env_state: BattleState,
    dx: UnitFloats,
    dy: UnitFloats,
) -> tuple[UnitFloats, UnitFloats]:
    """Return the next positions. Axes are blocked separately, so units slide."""
    air_bounds = (MAP_BORDER, MAP_SIZE - MAP_BORDER) * 2
    west, east, south, north = (
        np.where(units.is_air, air, ground).astype(np.float32)
        for air, ground in zip(
            air_bounds, terrain.get_bounding_box(layout), strict=True
        )
    )
    # A large unit must get close enough to an edge for its move action to be masked.
    clearance = np.minimum(units.collision_radius, np.float32(0.5))
    x = jnp.clip(env_state.x + dx, west + clearance, east - clearance)
    y = jnp.clip(env_state.y + dy, south + clearance, north - clearance)
    if not terrain.has_obstacles(layout):
        return x, y

    def can_enter(x: UnitFloats, y: UnitFloats) -> UnitMask:
        return terrain.is_pathable(layout, x, y, units.is_ground) | units.is_air

    x = jnp.where(can_enter(x + jnp.sign(dx) * clearance, env_state.y), x, env_state.x)
    y = jnp.where(can_enter(x, y + jnp.sign(dy) * clearance), y, env_state.y)
    return x, y
