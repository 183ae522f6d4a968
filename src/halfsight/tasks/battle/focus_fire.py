"""The focus-fire heuristic of SMAC (Samvelyan et al., 2019), as a controller."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from halfsight.core.types import View
from halfsight.tasks.battle import global_state
from halfsight.tasks.battle.actions import FIRST_TARGET_ACTION, NO_OP, STOP
from halfsight.tasks.battle.battle_state import HEALTH_EPSILON, NO_TARGET
from halfsight.tasks.battle.snapshot import Field
from halfsight.tasks.battle.unit_table import UnitTable


class FocusFire(eqx.Module):
    """Each agent attacks its nearest enemy, at any distance, until that enemy dies.

    A healer heals the nearest damaged ally until that ally is at full health or dead.
    The script reads the global state and ignores the action mask, so it is a baseline
    and not a decentralised policy.
    """

    units: UnitTable = eqx.field(static=True)

    def reset(self) -> Int[Array, " agent"]:
        """Return the initial carry: each agent's target index, all `NO_TARGET`."""
        return jnp.full(self.units.n_allies, NO_TARGET, jnp.int32)

    def select_actions(
        self, view: View, carry: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " agent"], Int[Array, " agent"]]:
        """Return each agent's action, and its target index as the next carry."""
        units, allies = self.units, self.units.allies
        x, y, health = (
            global_state.decode_field(units, view.state[None], field)
            for field in (Field.X, Field.Y, Field.HEALTH)
        )
        is_damaged = health < units.max_health - HEALTH_EPSILON
        is_candidate = (units.damage[allies] > 0) | (
            units.can_heal[allies] & is_damaged[None]
        )
        is_candidate = (is_candidate & (health[None] > 0))[..., 0]

        dx, dy = x.T - x[allies], y.T - y[allies]
        score = jnp.where(carry[:, None] == units.indices.T, -1, dx * dx + dy * dy)
        nearest = jnp.where(is_candidate, score, jnp.inf).argmin(1).astype(jnp.int32)
        target = jnp.where(is_candidate.any(1), nearest, NO_TARGET)

        action_offset = jnp.where(
            target < units.n_allies, target, target - units.n_allies
        )
        actions = jnp.where(
            target == NO_TARGET, STOP, FIRST_TARGET_ACTION + action_offset
        )
        return jnp.where(view.alive, actions, NO_OP), target
