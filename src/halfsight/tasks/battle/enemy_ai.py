"""The built-in enemy AI: target acquisition, retaliation and Medivac autocast."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from halfsight.tasks.battle.battle_state import NO_TARGET, BattleState
from halfsight.tasks.battle.maps import MAP_SIZE
from halfsight.tasks.battle.timing import TICKS_PER_SUBSTEP
from halfsight.tasks.battle.unit_ops import (
    INELIGIBLE_RANK,
    UnitIndex,
    fold_units,
    gather_units,
    get_row,
    pack_rank,
    unpack_unit_index,
)
from halfsight.tasks.battle.unit_table import UnitTable
from halfsight.tasks.battle.unit_types import Healing

EnemyTargets = Int[Array, "enemy batch"]

SCAN_PERIOD = 8
"""Ticks between target scans, for an enemy without a target."""
RETARGET_PERIOD = 12
"""Ticks between target scans, for an enemy with a target."""
MIN_SCAN_RANGE = 5.0
"""The minimum scan range, edge to edge. It applies to melee units."""
SCAN_RANGE_BONUS = 0.5
"""The distance by which the scan range exceeds the weapon range."""
ACQUISITION_DELAY = 2.0
"""Ticks from acquiring a first target to the first possible attack."""
CALL_FOR_HELP_RANGE = 4.0
"""An enemy that is hit alerts its teammates within this distance."""


def compute_initial_scan_delay(
    samples: Float[Array, "enemy batch"],
) -> Int[Array, "enemy batch"]:
    """Map uniform samples in [0, 1) to the ticks until each enemy's first scan."""
    return (samples * SCAN_PERIOD).astype(jnp.int32)


def update_targets(
    units: UnitTable, env_state: BattleState, unlimited_scan_range: bool
) -> BattleState:
    """Advance the enemies' scan timers and targets by one substep."""
    scanning = env_state.ticks_to_scan < TICKS_PER_SUBSTEP
    target = select_attack_targets(units, env_state, scanning, unlimited_scan_range)
    period = jnp.where(target == NO_TARGET, SCAN_PERIOD, RETARGET_PERIOD)
    ticks_to_scan = (
        env_state.ticks_to_scan - TICKS_PER_SUBSTEP + jnp.where(scanning, period, 0)
    )
    for unit_index, healing in units.healers:
        if unit_index >= units.n_allies:
            heal_target = _select_heal_target(units, env_state, unit_index, healing)
            target = jnp.where(
                units.indices[units.enemies] == unit_index, heal_target, target
            )
    target = jnp.concatenate([env_state.target[units.allies], target])
    acquired = (env_state.target == NO_TARGET) & (target != NO_TARGET)
    cooldown = jnp.where(
        acquired, jnp.maximum(env_state.cooldown, ACQUISITION_DELAY), env_state.cooldown
    )
    return env_state._replace(
        target=target, cooldown=cooldown, ticks_to_scan=ticks_to_scan
    )


def select_attack_targets(
    units: UnitTable,
    env_state: BattleState,
    scanning: Bool[Array, "enemy batch"],
    unlimited_scan_range: bool,
) -> EnemyTargets:
    """Select each enemy's attack target.

    An enemy searches at each scan, and immediately if its target dies. It prefers
    allies in weapon range that are attacking it, then any ally in scan range. Within
    either group it keeps its current target if that is in weapon range, and otherwise
    selects the nearest. It stops a pursuit only for another target.

    Args:
        units: The map's unit table.
        env_state: The current state.
        scanning: Whether each enemy's scan timer has expired.
        unlimited_scan_range: Whether a scan covers the whole map.

    Returns:
        An ally's index, or `NO_TARGET`, for each enemy.
    """
    enemies = units.enemies
    x, y, current_target = (
        env_state.x[enemies],
        env_state.y[enemies],
        env_state.target[enemies],
    )
    searching = scanning | (
        (current_target != NO_TARGET)
        & (gather_units(env_state.health, current_target) == 0)
    )
    weapon_range = units.range[enemies]
    scan_range = np.maximum(
        weapon_range + SCAN_RANGE_BONUS,
        2 * MAP_SIZE if unlimited_scan_range else MIN_SCAN_RANGE,
    )
    can_hit = units.damage[enemies, units.allies].swapaxes(0, 1) > 0

    def update_best_rank(ally: UnitIndex, best_rank: EnemyTargets) -> EnemyTargets:
        squared_distance = jnp.square(x - get_row(env_state.x, ally)) + jnp.square(
            y - get_row(env_state.y, ally)
        )
        radius_sum = units.radius[enemies] + get_row(units.radius, ally)
        in_range = squared_distance <= jnp.square(radius_sum + weapon_range)
        detected = searching & (squared_distance <= jnp.square(radius_sum + scan_range))
        is_current = current_target == ally
        eligible = (detected & get_row(can_hit, ally)[0]) | is_current
        eligible &= get_row(env_state.health, ally) > 0

        is_attacker = in_range & (
            get_row(env_state.target, ally) == units.indices[enemies]
        )
        score = jnp.where(is_current & in_range, 0, squared_distance)
        # Attackers score below 1 and the rest from 1 up, each ordered by distance.
        score = jnp.where(is_attacker, score * 1e-6, score + 1)
        return jnp.minimum(
            best_rank, jnp.where(eligible, pack_rank(score, ally), INELIGIBLE_RANK)
        )

    return unpack_unit_index(
        fold_units(units.allies, update_best_rank, jnp.full(x.shape, INELIGIBLE_RANK))
    )


def retaliate(
    units: UnitTable, env_state: BattleState, attacker: EnemyTargets
) -> BattleState:
    """Make enemies without a target attack an ally that hit them.

    An enemy also responds to a hit on a teammate within `CALL_FOR_HELP_RANGE`.

    Args:
        units: The map's unit table.
        env_state: The current state.
        attacker: For each enemy, the index of an ally that hit it, or `NO_TARGET`.
    """
    enemies = units.enemies
    x, y = env_state.x[enemies], env_state.y[enemies]

    def receive_alert(teammate: UnitIndex, target: EnemyTargets) -> EnemyTargets:
        teammate -= units.n_allies
        squared_distance = jnp.square(x - get_row(x, teammate)) + jnp.square(
            y - get_row(y, teammate)
        )
        alert_target = jnp.where(
            squared_distance <= CALL_FOR_HELP_RANGE**2,
            get_row(attacker, teammate),
            NO_TARGET,
        )
        return jnp.where(target == NO_TARGET, alert_target, target)

    current_target = env_state.target[enemies]
    target = fold_units(
        enemies,
        receive_alert,
        jnp.where(current_target == NO_TARGET, attacker, current_target),
    )
    target = jnp.where(units.is_healer[enemies], current_target, target)
    return env_state._replace(
        target=jnp.concatenate([env_state.target[units.allies], target])
    )


def _select_heal_target(
    units: UnitTable, env_state: BattleState, unit_index: int, healing: Healing
) -> Int[Array, "1 batch"]:
    """Select the current target, else the lowest health fraction, then the nearest."""
    assert env_state.energy is not None
    enemies, healer = units.enemies, slice(unit_index, unit_index + 1)
    dx, dy = (
        env_state.x[enemies] - env_state.x[healer],
        env_state.y[enemies] - env_state.y[healer],
    )
    distance = jnp.sqrt(dx * dx + dy * dy)
    edge_distance = distance - units.radius[enemies] - units.radius[healer]
    health_fraction = env_state.health[enemies] / units.max_health[enemies]
    is_healable = units.can_heal[unit_index, enemies] & (health_fraction > 0)
    is_healable &= env_state.health[enemies] < units.max_health[enemies]

    energy = env_state.energy[healer]
    is_current = env_state.target[healer] == units.indices[enemies]
    is_current &= energy > healing.energy_cost
    can_autocast = (edge_distance <= healing.autocast_range) & (
        energy >= healing.autocast_min_energy
    )
    # The distance term is small enough that it only breaks ties.
    score = jnp.where(is_current, 0, health_fraction + distance * 5e-4)
    ranks = pack_rank(score, units.indices[enemies])
    ranks = jnp.where(is_healable & (is_current | can_autocast), ranks, INELIGIBLE_RANK)
    return unpack_unit_index(ranks.min(0, keepdims=True))
