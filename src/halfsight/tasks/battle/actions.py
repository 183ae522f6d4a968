"""SMAC's discrete actions, and their translation into unit targets."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from halfsight.core.actions import NO_ACTION
from halfsight.tasks.battle.battle_state import NO_TARGET, BattleState, Displacement
from halfsight.tasks.battle.unit_ops import gather_units
from halfsight.tasks.battle.unit_table import UnitTable

NO_OP, STOP, MOVE_NORTH, MOVE_SOUTH, MOVE_EAST, MOVE_WEST = range(6)
FIRST_TARGET_ACTION = 6
"""Action 6 + j attacks enemy j or, for a healer, heals ally j."""
MOVE_DIRECTIONS = ((0, 1), (0, -1), (1, 0), (-1, 0))
"""The (x, y) unit vector of each move action, from `MOVE_NORTH` to `MOVE_WEST`."""


def count_actions(units: UnitTable) -> int:
    """Return the size of the action space: no-op, stop, 4 moves and the targets."""
    return FIRST_TARGET_ACTION + units.n_enemies


def apply_actions(
    units: UnitTable, env_state: BattleState, actions: Int[Array, "ally batch"]
) -> BattleState:
    """Store the allies' actions and update their targets.

    The action mask is not enforced: a unit approaches a distant target and then attacks
    it. After an invalid action, the unit keeps its previous target.
    """
    allies = units.allies
    in_action_space = (actions >= 0) & (actions < count_actions(units))
    actions = jnp.where(in_action_space, actions, NO_ACTION)
    actions = jnp.where(env_state.health[allies] > 0, actions, NO_OP)

    first_target_index = (~units.is_healer[allies] * units.n_allies).astype("int32")
    requested_target = actions - FIRST_TARGET_ACTION + first_target_index
    is_valid = actions >= FIRST_TARGET_ACTION
    is_valid &= gather_units(env_state.health, requested_target) > 0
    can_target = (units.damage > 0) | units.can_heal
    if not can_target[allies, units.enemies].all():
        pair_index = units.indices[allies] * units.n_units + requested_target
        is_valid &= jnp.take(can_target.ravel(), pair_index, mode="clip")

    target = jnp.where(is_valid, requested_target, env_state.target[allies])
    target = jnp.where(
        (actions >= STOP) & (actions < FIRST_TARGET_ACTION), NO_TARGET, target
    )
    target = jnp.concatenate([target, env_state.target[units.enemies]])
    # A change of action resets the unit's collision deflection.
    is_unchanged = (
        jnp.ones(target.shape, bool).at[allies].set(actions == env_state.action)
    )
    deflection = Displacement(
        *(jnp.where(is_unchanged, component, 0) for component in env_state.deflection)
    )
    return env_state._replace(action=actions, target=target, deflection=deflection)


def get_move_direction(
    actions: Int[Array, "ally batch"],
) -> tuple[Float[Array, "ally batch"], Float[Array, "ally batch"]]:
    """Return the (x, y) unit vector of each move action, and zero for other actions."""

    def get_component(positive: int, negative: int) -> Float[Array, "ally batch"]:
        one = jnp.ones(actions.shape, jnp.float32)
        return jnp.where(
            actions == positive, one, jnp.where(actions == negative, -one, 0)
        )

    return get_component(MOVE_EAST, MOVE_WEST), get_component(MOVE_NORTH, MOVE_SOUTH)
