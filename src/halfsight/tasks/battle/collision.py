"""Collision avoidance between units.

For a pair of units, every length along the line between them is scaled by their
distance, which avoids normalising the direction vector.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from halfsight.tasks.battle.battle_state import (
    BattleState,
    Displacement,
    UnitFloats,
    UnitMask,
)
from halfsight.tasks.battle.timing import TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_ops import UnitIndex, fold_units, get_row
from halfsight.tasks.battle.unit_table import UnitTable

STATIONARY_OVERLAP = 0.05
"""The overlap, in cells, above which a stationary unit is pushed aside."""
MAX_OVERLAP = 0.1
"""The overlap, in cells, at which a moving unit is stopped."""
DEFLECTION_DECAY = 0.5
"""The fraction of the last deflection that is added to the next displacement."""
# Fixed-point units per cell. A correction's x and y are summed as the 16-bit halves of
# one int32, because XLA would loop over the pairs once for each of two sums.
_FIXED_POINT_SCALE = 4096


def avoid_collisions(
    units: UnitTable, env_state: BattleState, desired: Displacement
) -> Displacement:
    """Steer each unit around the others.

    The component of a displacement that would enter another unit is redirected
    sideways. A unit keeps turning to the same side, so it follows a line of units to
    its end. Units that meet head-on both turn right.

    Args:
        units: The map's unit table.
        env_state: The state before the movement.
        desired: Each unit's displacement if there were no collisions.

    Returns:
        Each unit's displacement after collision avoidance.
    """
    is_moving = (desired.x != 0) | (desired.y != 0)
    deflection_x, deflection_y = (
        jnp.where(is_moving, component, 0) for component in env_state.deflection
    )
    predicted = Displacement(desired.x + deflection_x, desired.y + deflection_y)
    proposed = Displacement(
        desired.x + DEFLECTION_DECAY * deflection_x,
        desired.y + DEFLECTION_DECAY * deflection_y,
    )
    correction = _sum_corrections(units, env_state, proposed, predicted, is_moving)

    turns_right = correction.x * predicted.y - correction.y * predicted.x >= -1e-4
    turn_sign = jnp.where(is_moving, jnp.where(turns_right, 1.0, -1.0), 0.0)
    x, y = (
        proposed.x + correction.x - turn_sign * correction.y,
        proposed.y + correction.y + turn_sign * correction.x,
    )
    max_length = units.speed * TICKS_PER_SUBSTEP
    scale = jnp.minimum(max_length * jax.lax.rsqrt(x * x + y * y + 1e-12), 1)
    scale = jnp.where(env_state.health > 0, scale, 0)
    steered = Displacement(x * scale, y * scale)

    is_unobstructed = jnp.square(x - desired.x) + jnp.square(y - desired.y) < 1e-6
    fraction = _compute_safe_fraction(units, env_state, steered, is_unobstructed)
    return Displacement(steered.x * fraction, steered.y * fraction)


def _sum_corrections(
    units: UnitTable,
    env_state: BattleState,
    proposed: Displacement,
    predicted: Displacement,
    is_moving: UnitMask,
) -> Displacement:
    """Sum, for each unit, the corrections that keep it out of every other unit."""
    radius = jnp.where(
        is_moving, units.collision_radius, units.collision_radius - STATIONARY_OVERLAP
    )
    obstacle_radius = _get_obstacle_radius(units, env_state)
    # Use the displacements' midpoints, so that a near miss is not a collision.
    x, y = env_state.x + proposed.x / 2, env_state.y + proposed.y / 2
    other_x, other_y = env_state.x + predicted.x / 2, env_state.y + predicted.y / 2

    def add_correction(
        other: UnitIndex, packed_sum: Int[Array, "unit batch"]
    ) -> Int[Array, "unit batch"]:
        dx, dy = x - get_row(other_x, other), y - get_row(other_y, other)
        squared_distance = dx * dx + dy * dy
        approach = -(proposed.x * dx + proposed.y * dy)
        other_approach = (
            get_row(predicted.x, other) * dx + get_row(predicted.y, other) * dy
        )
        gap = squared_distance - jnp.sqrt(squared_distance) * (
            radius + get_row(obstacle_radius, other)
        )
        correction = approach - _compute_free_distance(
            gap + (approach + other_approach) / 2, other_approach
        )
        scale = jnp.where(
            _get_collision_mask(units, other), jnp.float32(_FIXED_POINT_SCALE), 0
        )
        correction = _fast_maximum(correction, 0.0) * (
            scale / (squared_distance + 1e-12)
        )
        return (
            packed_sum
            + (_round_to_int(correction * dx) << 16)
            + _round_to_int(correction * dy)
        )

    packed_sum = fold_units(
        units.all_units, add_correction, jnp.zeros(x.shape, jnp.int32)
    )
    low = packed_sum << 16 >> 16
    high = (packed_sum - low) >> 16
    return Displacement(
        high.astype(jnp.float32) / _FIXED_POINT_SCALE,
        low.astype(jnp.float32) / _FIXED_POINT_SCALE,
    )


def _compute_safe_fraction(
    units: UnitTable,
    env_state: BattleState,
    displacement: Displacement,
    is_unobstructed: UnitMask,
) -> UnitFloats:
    """Return the fraction of each displacement that keeps within `MAX_OVERLAP`.

    Opposing corrections can cancel, which would let a crowd overlap. Only an
    unobstructed unit is assumed to vacate the space that it is leaving.
    """
    inner_radius = _get_obstacle_radius(units, env_state) - MAX_OVERLAP
    vacates = is_unobstructed.astype(jnp.float32)

    def limit_fraction(other: UnitIndex, fraction: UnitFloats) -> UnitFloats:
        dx, dy = (
            env_state.x - get_row(env_state.x, other),
            env_state.y - get_row(env_state.y, other),
        )
        squared_distance = dx * dx + dy * dy
        approach = -(displacement.x * dx + displacement.y * dy)
        other_approach = (
            get_row(displacement.x, other) * dx + get_row(displacement.y, other) * dy
        )
        gap = squared_distance - jnp.sqrt(squared_distance) * (
            units.collision_radius + get_row(inner_radius, other)
        )
        gap = _fast_maximum(gap, 0.0)
        free_distance = _compute_free_distance(
            gap,
            _fast_maximum(other_approach, other_approach * get_row(vacates, other)),
        )
        blocked = approach * fraction > free_distance + 1e-5
        if not units.is_ground.all():
            blocked &= _get_collision_mask(units, other)
        # XLA vectorises a division in only one branch of `where` poorly.
        return jnp.where(blocked, free_distance, fraction) / jnp.where(
            blocked, approach, 1
        )

    return fold_units(units.all_units, limit_fraction, jnp.ones_like(env_state.x))


def _compute_free_distance(gap: UnitFloats, other_approach: UnitFloats) -> UnitFloats:
    """Return the part of `gap` that the other unit leaves free, and at least half."""
    return gap - _fast_minimum(other_approach, gap / 2)


def _round_to_int(values: UnitFloats) -> Int[Array, "unit batch"]:
    """Round to the nearest int32, without the range checks of a cast."""
    shift = np.float32(1.5 * 2**23)
    bits = jax.lax.bitcast_convert_type(values + shift, jnp.int32)
    return bits - shift.view(np.int32)


def _fast_maximum(a: Array, b: Array | float) -> Array:
    # `jnp.maximum` propagates NaN, which takes three instructions instead of one.
    return jnp.where(a > b, a, b)


def _fast_minimum(a: Array, b: Array) -> Array:
    return jnp.where(a < b, a, b)


def _get_obstacle_radius(units: UnitTable, env_state: BattleState) -> UnitFloats:
    """Return each collision radius; for dead units, a large negative value."""
    return jnp.where(env_state.health > 0, units.collision_radius, -1e3)


def _get_collision_mask(units: UnitTable, other: UnitIndex) -> Array:
    return get_row(units.collides, other)[0]
