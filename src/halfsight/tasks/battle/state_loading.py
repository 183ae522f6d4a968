"""Reconstructs a `BattleState` from SMAC's global state, which omits some of it."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from halfsight.tasks.battle import enemy_ai, global_state, rng
from halfsight.tasks.battle.battle_state import (
    HEALTH_EPSILON,
    IDLE_COOLDOWN,
    BattleState,
    UnitFloats,
    get_total_health,
    make_initial_state,
)
from halfsight.tasks.battle.simulator import Simulator
from halfsight.tasks.battle.snapshot import Field
from halfsight.tasks.battle.unit_table import UnitTable


def load_battle_state(
    simulator: Simulator, states: global_state.GlobalStates, keys: Key[Array, " batch"]
) -> BattleState:
    """Decode global states, and estimate the fields that they omit.

    The enemies keep their current formation, and the step count starts at 0.

    Args:
        simulator: The map's simulator.
        states: Global states, of shape [batch, state].
        keys: One PRNG key per state, for the enemies' scan timers and cooldowns.
    """
    units, layout = simulator.units, simulator.layout
    decode = functools.partial(global_state.decode_field, units, states)
    scan_samples, cooldown_samples = jnp.split(
        rng.sample_uniform(keys, 2 * units.n_enemies), 2
    )
    x, y, health = decode(Field.X), decode(Field.Y), decode(Field.HEALTH)
    env_state = make_initial_state(
        units,
        x,
        y,
        health,
        layout.goal,
        enemy_ai.compute_initial_scan_delay(scan_samples),
    )
    env_state = env_state._replace(
        action=global_state.decode_last_actions(units, states)
    )
    if env_state.shield is not None:
        env_state = env_state._replace(shield=decode(Field.SHIELD))

    scanning = jnp.ones(scan_samples.shape, bool)
    enemy_targets = enemy_ai.select_attack_targets(
        units, env_state, scanning, layout.unlimited_scan_range
    )
    target = jnp.concatenate([env_state.target[units.allies], enemy_targets])
    return _set_timers(
        units,
        env_state._replace(target=target),
        decode(Field.COOLDOWN),
        cooldown_samples,
    )


def _set_timers(
    units: UnitTable,
    env_state: BattleState,
    cooldown_or_energy: UnitFloats,
    cooldown_samples: Float[Array, "enemy batch"],
) -> BattleState:
    """Set the cooldowns, the shield regeneration timers and the allies' energy.

    If any unit is damaged, the enemies get random cooldowns. A damaged unit is assumed
    to have been hit in the last tick.
    """
    is_damaged = (
        get_total_health(env_state)
        < units.max_health + units.max_shield - HEALTH_EPSILON
    )
    cooldown_fraction = jnp.where(is_damaged.any(0, keepdims=True), cooldown_samples, 0)
    ally_cooldown = jnp.where(
        ~units.is_healer & (cooldown_or_energy > 0), cooldown_or_energy, IDLE_COOLDOWN
    )[units.allies]
    enemy_cooldown = IDLE_COOLDOWN + cooldown_fraction * units.period[units.enemies]
    env_state = env_state._replace(
        cooldown=jnp.concatenate([ally_cooldown, enemy_cooldown])
    )
    if env_state.ticks_since_damage is not None:
        env_state = env_state._replace(
            ticks_since_damage=jnp.where(is_damaged, 0, env_state.ticks_since_damage)
        )
    if env_state.energy is not None:
        is_ally_healer = units.is_healer & (units.indices < units.n_allies)
        env_state = env_state._replace(
            energy=jnp.where(is_ally_healer, cooldown_or_energy, env_state.energy)
        )
    return env_state
