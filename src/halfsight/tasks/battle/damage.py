"""Damage resolution: shields, armour, Colossus beams and Baneling explosions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from halfsight.tasks.battle.battle_state import (
    HEALTH_EPSILON,
    NO_TARGET,
    BattleState,
    UnitFloats,
    UnitMask,
)
from halfsight.tasks.battle.unit_ops import UnitIndex, fold_units, gather_units, get_row
from halfsight.tasks.battle.unit_table import UnitTable
from halfsight.tasks.battle.weapons import Hits

MIN_DAMAGE = 0.5
"""The minimum damage of a hit after armour."""
# The hits on a unit are packed into one float: damage + _HIT_COUNT_SCALE * hit_count.
_HIT_COUNT_SCALE = 8192


def apply_hits(
    units: UnitTable, env_state: BattleState, hits: Hits
) -> tuple[BattleState, Int[Array, "enemy batch"]]:
    """Apply one substep's hits, then any explosions.

    Returns:
        The next state, and for each enemy the index of an ally that hit it, or
        `NO_TARGET`.
    """
    packed_hits = jnp.concatenate(
        [_sum_hits(units, env_state, hits, team) for team in units.teams]
    )
    env_state = _apply_damage(units, env_state, packed_hits)
    if env_state.can_explode is not None:
        env_state = _apply_explosions(units, env_state, env_state.can_explode, hits)
    return env_state, _find_attackers(units, hits)


def _apply_explosions(
    units: UnitTable, env_state: BattleState, can_explode: UnitMask, hits: Hits
) -> BattleState:
    """Explode Banelings that attacked or died. A chain reaction takes one substep."""
    explodes = can_explode & ((hits.target != NO_TARGET) | (env_state.health == 0))
    health = jnp.where(explodes, 0, env_state.health)

    def sum_splash_hits(team: slice) -> Float[Array, "team batch"]:
        attackers = units.get_opponents(team)
        packed_hit = _pack_hits(units, team)

        def add_hits(attacker: UnitIndex, packed_sum: Array) -> Array:
            dx, dy = (
                env_state.x[team] - get_row(env_state.x, attacker),
                env_state.y[team] - get_row(env_state.y, attacker),
            )
            splash_distance = units.radius[team] + get_row(
                units.explosion_radius, attacker
            )
            is_hit = get_row(explodes, attacker) & (
                dx * dx + dy * dy <= splash_distance * splash_distance
            )
            return packed_sum + jnp.where(
                is_hit, get_row(packed_hit, attacker - attackers.start)[0], 0
            )

        zeros = jnp.zeros_like(health[team])
        return (
            fold_units(attackers, add_hits, zeros)
            if units.explosion_radius[attackers].any()
            else zeros
        )

    packed_hits = jnp.concatenate([sum_splash_hits(team) for team in units.teams])
    return _apply_damage(
        units,
        env_state._replace(health=health, can_explode=can_explode & ~explodes),
        packed_hits,
    )


def _pack_hits(units: UnitTable, team: slice) -> Float[np.ndarray, "attacker team 1"]:
    """Return the packed value of one hit, for each attacker and each unit of `team`."""
    packed_hit = np.where(units.damage > 0, units.damage + _HIT_COUNT_SCALE, 0)
    return packed_hit[units.get_opponents(team), team]


def _apply_damage(
    units: UnitTable, env_state: BattleState, packed_hits: UnitFloats
) -> BattleState:
    hit_count = jnp.floor(packed_hits / _HIT_COUNT_SCALE)
    damage = packed_hits - hit_count * _HIT_COUNT_SCALE

    absorbed = 0 if env_state.shield is None else jnp.minimum(env_state.shield, damage)
    health_damage = damage - absorbed
    if units.armour.any():
        health_damage = _subtract_armour(
            units, health_damage, damage / jnp.maximum(hit_count, 1)
        )
    health = env_state.health - health_damage
    env_state = env_state._replace(health=jnp.where(health > HEALTH_EPSILON, health, 0))
    if env_state.shield is not None and env_state.ticks_since_damage is not None:
        env_state = env_state._replace(
            shield=jnp.where(env_state.health > 0, env_state.shield - absorbed, 0),
            ticks_since_damage=jnp.where(
                hit_count > 0, 0, env_state.ticks_since_damage
            ),
        )
    return env_state


def _subtract_armour(
    units: UnitTable, health_damage: UnitFloats, hit_damage: UnitFloats
) -> UnitFloats:
    """Subtract armour from the part of each hit that the shield did not absorb.

    Hits of different sizes in one substep are approximated by their mean.
    """
    whole_hits = jnp.floor(health_damage / jnp.maximum(hit_damage, MIN_DAMAGE) + 1e-4)
    partial_hit = jnp.maximum(health_damage - whole_hits * hit_damage - units.armour, 0)
    return whole_hits * jnp.maximum(hit_damage - units.armour, MIN_DAMAGE) + partial_hit


def _sum_hits(
    units: UnitTable, env_state: BattleState, hits: Hits, team: slice
) -> Float[Array, "team batch"]:
    """Return the packed sum of the hits on each unit of `team`."""
    attackers = units.get_opponents(team)
    packed_hit = _pack_hits(units, team) * (
        units.explosion_radius[attackers, None] == 0
    )
    has_beams = units.beam_length[attackers].any()

    def add_hits(attacker: UnitIndex, packed_sum: Array) -> Array:
        is_hit = get_row(hits.target, attacker) == units.indices[team]
        if has_beams:
            is_hit |= _is_in_beam(units, env_state, hits, attacker, team)
        one_hit = get_row(packed_hit, attacker - attackers.start)[0]
        return packed_sum + jnp.where(
            is_hit, one_hit * get_row(hits.hit_count, attacker), 0
        )

    return fold_units(attackers, add_hits, jnp.zeros_like(env_state.health[team]))


def _is_in_beam(
    units: UnitTable,
    env_state: BattleState,
    hits: Hits,
    attacker: UnitIndex,
    team: slice,
) -> Bool[Array, "team batch"]:
    """Return whether each unit of `team` touches the line of `attacker`'s beams."""
    target = get_row(hits.target, attacker)
    centre_x, centre_y = (
        gather_units(env_state.x, target),
        gather_units(env_state.y, target),
    )
    fire_x, fire_y = (
        centre_x - get_row(env_state.x, attacker),
        centre_y - get_row(env_state.y, attacker),
    )
    inverse_distance = jax.lax.rsqrt(fire_x * fire_x + fire_y * fire_y + 1e-12)
    dx, dy = env_state.x[team] - centre_x, env_state.y[team] - centre_y
    across = (dx * fire_x + dy * fire_y) * inverse_distance
    along = jnp.abs(dx * fire_y - dy * fire_x) * inverse_distance
    length = get_row(units.beam_length, attacker)
    past_end = jnp.maximum(along - length / 2, 0)
    hit_distance = units.radius[team] + get_row(units.beam_radius, attacker)
    is_hit = across * across + past_end * past_end <= hit_distance * hit_distance
    return is_hit & (target != NO_TARGET) & (length > 0)


def _find_attackers(units: UnitTable, hits: Hits) -> Int[Array, "enemy batch"]:
    def record_attacker(ally: UnitIndex, attacker: Array) -> Array:
        is_hit = get_row(hits.target, ally) == units.indices[units.enemies]
        return jnp.where(is_hit, ally, attacker)

    return fold_units(
        units.allies,
        record_attacker,
        jnp.full_like(hits.target[units.enemies], NO_TARGET),
    )
