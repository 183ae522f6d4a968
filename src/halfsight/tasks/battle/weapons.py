"""Weapon cooldowns, attack timing and missile flight."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from halfsight.tasks.battle.battle_state import (
    HEALTH_EPSILON,
    IDLE_COOLDOWN,
    NO_TARGET,
    Attacks,
    BattleState,
    UnitFloats,
    UnitIndices,
    UnitMask,
)
from halfsight.tasks.battle.targeting import TargetInfo
from halfsight.tasks.battle.timing import TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_ops import UnitIndex, fold_units, gather_units, get_row
from halfsight.tasks.battle.unit_table import UnitTable

MIN_JITTER, MAX_JITTER = -1, 2
"""The bounds, in ticks, of the uniform random delay added to each attack's period."""


class Hits(NamedTuple):
    """The hits that each unit's weapon lands in one substep."""

    target: UnitIndices
    hit_count: UnitFloats


def compute_periods(units: UnitTable, samples: UnitFloats) -> UnitFloats:
    """Return each weapon's period with jitter, from uniform `samples` in [0, 1)."""
    jitter = MIN_JITTER + (MAX_JITTER - MIN_JITTER) * samples
    return jitter + units.period


def fire_weapons(
    units: UnitTable,
    env_state: BattleState,
    target_info: TargetInfo,
    period: UnitFloats,
) -> tuple[BattleState, Hits]:
    """Advance every weapon by one substep.

    A cooldown decreases by 1 each tick, and the weapon fires when it is -1 or less. The
    next period is added to that remainder, unless the weapon was idle.

    Args:
        units: The map's unit table.
        env_state: The current state.
        target_info: Each unit's relation to its target.
        period: Each weapon's period in this step, from `compute_periods`.

    Returns:
        The next state, and the hits that land in this substep.
    """
    fire_tick = jnp.maximum(jnp.ceil(env_state.cooldown), target_info.ticks_to_range)
    fires = target_info.has_target & (fire_tick < TICKS_PER_SUBSTEP) & ~units.is_healer
    fires &= ~_is_overkill(units, env_state, target_info, fires, fire_tick)

    on_time = env_state.cooldown - fire_tick > IDLE_COOLDOWN
    next_cooldown = period + jnp.where(on_time, env_state.cooldown, fire_tick + 1)
    cooldown = jnp.where(fires, next_cooldown, env_state.cooldown) - TICKS_PER_SUBSTEP
    env_state = env_state._replace(cooldown=jnp.maximum(cooldown, IDLE_COOLDOWN))
    if env_state.attacks is None:
        return env_state, Hits(
            jnp.where(fires, env_state.target, NO_TARGET), jnp.ones_like(fire_tick)
        )

    attacks = Attacks(
        target=jnp.where(fires, env_state.target, env_state.attacks.target),
        age=jnp.where(fires, -fire_tick, env_state.attacks.age),
        flight_ticks=jnp.where(
            fires,
            target_info.distance * units.missile_ticks_per_cell,
            env_state.attacks.flight_ticks,
        ),
    )
    attacks, hits = _advance_attacks(units, attacks, env_state.health > 0)
    return env_state._replace(attacks=attacks), hits


def _advance_attacks(
    units: UnitTable, attacks: Attacks, alive: UnitMask
) -> tuple[Attacks, Hits]:
    """Age the attacks by a substep. A unit's death cancels all but its missiles."""
    in_flight = (units.missile_ticks_per_cell > 0) & (attacks.age > units.damage_point)
    target = jnp.where(alive | in_flight, attacks.target, NO_TARGET)
    hit_count = jnp.zeros_like(attacks.age)
    for launch_tick in units.hit_ticks:
        ticks_to_impact = launch_tick + attacks.flight_ticks - attacks.age
        hit_count += (
            (ticks_to_impact >= 0) & (ticks_to_impact < TICKS_PER_SUBSTEP)
        ).astype(jnp.float32)
    hits = Hits(jnp.where(hit_count > 0, target, NO_TARGET), hit_count)
    return Attacks(target, attacks.age + TICKS_PER_SUBSTEP, attacks.flight_ticks), hits


def _is_overkill(
    units: UnitTable,
    env_state: BattleState,
    target_info: TargetInfo,
    fires: UnitMask,
    fire_tick: UnitFloats,
) -> UnitMask:
    """Return whether earlier instant attacks in this substep kill each unit's target.

    StarCraft II then withholds the attack, even if the others are on the same tick.
    """
    target = jnp.where(fires & units.is_instant, env_state.target, NO_TARGET)
    fire_order = fire_tick * units.n_units + units.indices.astype("float32")
    damage = units.base_damage - gather_units(units.armour, target)

    def sum_earlier_damage(team: slice) -> Float[Array, "team batch"]:
        def add_damage(teammate: UnitIndex, damage_sum: Array) -> Array:
            same_target = get_row(target, teammate) == target[team]
            is_earlier = same_target & (
                get_row(fire_order, teammate) < fire_order[team]
            )
            return damage_sum + jnp.where(is_earlier, get_row(damage, teammate), 0)

        zeros = jnp.zeros_like(fire_tick[team])
        return (
            fold_units(team, add_damage, zeros)
            if units.is_instant[team].any()
            else zeros
        )

    earlier_damage = jnp.concatenate([sum_earlier_damage(team) for team in units.teams])
    return units.is_instant & (
        earlier_damage >= target_info.target_total_health - HEALTH_EPSILON
    )
