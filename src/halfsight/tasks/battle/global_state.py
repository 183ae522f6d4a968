"""SMAC's global state: ally features, enemy features, then the last actions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from halfsight.core.actions import NO_ACTION
from halfsight.errors import UsageError
from halfsight.tasks.battle.actions import count_actions
from halfsight.tasks.battle.battle_state import UnitFloats
from halfsight.tasks.battle.maps import MAP_BORDER, MAP_SIZE
from halfsight.tasks.battle.snapshot import (
    Feature,
    Field,
    Snapshot,
    get_field_slice,
    list_status_features,
    read_features,
    select_columns,
)
from halfsight.tasks.battle.unit_table import UnitTable

GlobalStates = Float[Array, "batch state"]


def list_unit_features(units: UnitTable) -> list[Feature]:
    """List the features of the global state that precede the last actions."""
    features = []
    for unit_index, unit in enumerate(units.types):
        health, *other_features = list_status_features(units, unit_index)
        features.append(health)
        if unit_index < units.n_allies:
            features.append(Feature(unit_index, Field.COOLDOWN, 1 / unit.max_cooldown))
        for axis in (Field.X, Field.Y):
            features.append(
                Feature(unit_index, axis, 1 / (MAP_SIZE - 2 * MAP_BORDER), MAP_SIZE / 2)
            )
        features += other_features
    return features


def get_state_size(units: UnitTable) -> int:
    """Return the length of the global state vector."""
    return len(list_unit_features(units)) + units.n_allies * count_actions(units)


def encode_state(units: UnitTable, snapshot: Snapshot) -> GlobalStates:
    """Return the global state of each snapshot. Dead units' features are 0."""
    features = list_unit_features(units)
    unit_indices = np.array([feature.unit_index for feature in features], np.int32)
    health = snapshot[:, get_field_slice(units, Field.HEALTH)]
    alive = select_columns(health, unit_indices) > 0
    unit_values = jnp.where(alive, read_features(units, snapshot, features), 0)
    actions = np.arange(count_actions(units), dtype=np.float32)[None, None]
    one_hot = snapshot[:, get_field_slice(units, Field.ACTION), None] == actions
    one_hot = one_hot.astype(jnp.float32).reshape(len(snapshot), -1)
    return jnp.concatenate([unit_values, one_hot], 1)


def decode_field(units: UnitTable, states: GlobalStates, field: Field) -> UnitFloats:
    """Return `field` for each unit, or 0 where the global state omits it.

    Dead units decode to the centre of the map.
    """
    columns = np.zeros(units.n_units, np.int32)
    divisor, origin = np.zeros((2, units.n_units, 1), np.float32)
    for column, feature in enumerate(list_unit_features(units)):
        if feature.field == field and feature.scale:
            columns[feature.unit_index] = column
            divisor[feature.unit_index] = 1 / feature.scale
            origin[feature.unit_index] = feature.origin
    return states.T[columns] * divisor + origin


def decode_last_actions(
    units: UnitTable, states: GlobalStates
) -> Int[Array, "ally batch"]:
    """Return each ally's last action, or `NO_ACTION` if its one-hot is all zero."""
    one_hot = states[:, len(list_unit_features(units)) :]
    one_hot = one_hot.reshape(len(states), units.n_allies, count_actions(units))
    return jnp.where(
        one_hot.max(2) > 0, one_hot.argmax(2).astype(jnp.int32), NO_ACTION
    ).T


def validate_state(units: UnitTable, state: Float[np.ndarray, " state"]) -> None:
    """Check that a global state can be loaded on this map.

    Raises:
        UsageError: If `state` is not finite, or the type bits of a living unit differ
            from the map's unit order.
    """
    if not np.isfinite(state).all():
        raise UsageError("The state vector must be finite, got NaN or infinity.")
    features = list_unit_features(units)
    health = decode_field(units, jnp.asarray(state)[None], Field.HEALTH)
    alive = np.asarray(health)[:, 0] > 0
    for (unit_index, _, scale, _, type_bit), value in zip(
        features, state, strict=False
    ):
        if not scale and alive[unit_index] and value != type_bit:
            type_order = ", ".join(unit.name for unit in units.types)
            raise UsageError(
                f"Invalid type bits for unit {unit_index} of the state vector: "
                f"expected {units.types[unit_index].name}. "
                f"Order the allies and then the enemies as: {type_order}."
            )
