"""Regeneration of health, shields and energy, and Medivac healing."""

import jax.numpy as jnp

from halfsight.tasks.battle.battle_state import BattleState
from halfsight.tasks.battle.targeting import TargetInfo
from halfsight.tasks.battle.timing import TICKS_PER_SECOND, TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_ops import gather_units
from halfsight.tasks.battle.unit_table import UnitTable

SHIELD_REGEN_DELAY = 10 * TICKS_PER_SECOND
"""Ticks without damage before a shield starts to regenerate."""
SHIELD_REGEN_PER_TICK = 2 / TICKS_PER_SECOND
_SECONDS_PER_SUBSTEP = TICKS_PER_SUBSTEP / TICKS_PER_SECOND


def regenerate(units: UnitTable, env_state: BattleState) -> BattleState:
    """Regenerate health and shields for one substep."""
    if units.health_regen.any():
        regenerated = env_state.health + units.health_regen * TICKS_PER_SUBSTEP
        health = jnp.where(
            env_state.health > 0, jnp.minimum(regenerated, units.max_health), 0
        )
        env_state = env_state._replace(health=health)
    if env_state.shield is not None and env_state.ticks_since_damage is not None:
        regenerated = env_state.shield + SHIELD_REGEN_PER_TICK * TICKS_PER_SUBSTEP
        regenerates = (env_state.health > 0) & (
            env_state.ticks_since_damage >= SHIELD_REGEN_DELAY
        )
        env_state = env_state._replace(
            shield=jnp.where(
                regenerates,
                jnp.minimum(regenerated, units.max_shield),
                env_state.shield,
            ),
            ticks_since_damage=env_state.ticks_since_damage + TICKS_PER_SUBSTEP,
        )
    return env_state


def apply_healing(
    units: UnitTable, env_state: BattleState, target_info: TargetInfo
) -> BattleState:
    """Apply each healer's heal and energy regeneration for one substep.

    A unit is healed by at most one healer at a time.
    """
    if env_state.energy is None:
        return env_state
    health, energy = env_state.health, env_state.energy
    for unit_index, healing in units.healers:
        healer = slice(unit_index, unit_index + 1)
        heal_target = env_state.target[healer]
        old_health, max_health = (
            gather_units(env_state.health, heal_target),
            gather_units(units.max_health, heal_target),
        )
        active = (
            target_info.has_target[healer]
            & (target_info.ticks_to_range[healer] == 0)
            & (old_health > 0)
        )
        active &= gather_units(health, heal_target) == old_health

        healer_energy = energy[healer] + healing.energy_regen * _SECONDS_PER_SUBSTEP
        max_heal = jnp.minimum(
            healing.rate * _SECONDS_PER_SUBSTEP, healer_energy / healing.energy_cost
        )
        new_health = jnp.where(
            active, jnp.minimum(old_health + max_heal, max_health), old_health
        )
        healer_energy = jnp.clip(
            healer_energy - (new_health - old_health) * healing.energy_cost,
            0,
            healing.max_energy,
        )
        health = jnp.where(active & (units.indices == heal_target), new_health, health)
        energy = jnp.where(units.indices == unit_index, healer_energy, energy)
    return env_state._replace(health=health, energy=energy)
