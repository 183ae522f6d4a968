"""SMAC's shaped reward and termination conditions."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from halfsight.core.types import Outcome
from halfsight.tasks.battle.battle_state import BattleState, get_total_health
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.battle.unit_table import UnitTable

KILL_REWARD, WIN_REWARD = 10, 200
"""SMAC's `reward_death_value` and `reward_win`."""
WIN_RETURN = 20
"""SMAC's `reward_scale_rate`: the return of a win if no enemy regenerates."""


def compute_outcome(
    units: UnitTable,
    settings: BattleSettings,
    limit: int,
    before: BattleState,
    after: BattleState,
) -> Outcome:
    """Compute the reward and the termination flags of a transition.

    reward = (damage to the enemies + 10 kills + 200 won) * 20 / max_reward

    Damage is the net decrease in health and shields. `max_reward` is the numerator's
    sum over a won episode in which no enemy regenerates.

    Args:
        units: The map's unit table.
        settings: Supplies `pay_for_recovery` and `terminal_timeout`.
        limit: The episode limit, in steps.
        before: The state before the step.
        after: The state after the step.
    """
    enemies = units.enemies
    killed = (before.health[enemies] > 0) & (after.health[enemies] == 0)
    damage = (get_total_health(before) - get_total_health(after))[enemies]
    damage_reward = jnp.where(killed, damage + KILL_REWARD, damage).sum(0)
    damage_reward = (
        jnp.abs(damage_reward)
        if settings.pay_for_recovery
        else jnp.maximum(damage_reward, 0)
    )

    allies_alive = _has_armed_unit(units, after, units.allies)
    enemies_alive = _has_armed_unit(units, after, enemies)
    won = allies_alive & ~enemies_alive
    just_won = won & _has_armed_unit(units, before, enemies)
    max_reward = WIN_REWARD + float(
        (KILL_REWARD + units.max_health + units.max_shield)[enemies].sum()
    )
    reward = jnp.where(just_won, damage_reward + WIN_REWARD, damage_reward) * (
        WIN_RETURN / max_reward
    )

    battle_over = ~(allies_alive & enemies_alive)
    truncated = ~battle_over & (after.step_count >= limit)
    terminated = battle_over | truncated if settings.terminal_timeout else battle_over
    return Outcome(reward, terminated, truncated, won)


def _has_armed_unit(
    units: UnitTable, env_state: BattleState, team: slice
) -> Bool[Array, " batch"]:
    """Return whether `team` has a living unit with a weapon. Medivacs do not count."""
    return ((env_state.health[team] > 0) & ~units.is_healer[team]).any(0)
