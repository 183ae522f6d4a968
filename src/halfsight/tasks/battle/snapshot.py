"""Snapshots: the observable part of a `BattleState`, as one row per environment.

The replay buffer stores snapshots, and rebuilds observations from them.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from halfsight.tasks.battle.battle_state import BattleState
from halfsight.tasks.battle.unit_table import UnitTable

Snapshot = Float[Array, "batch snapshot"]


class Field(enum.IntEnum):
    """The consecutive segments of a snapshot. Each has one value per unit."""

    X = 0
    Y = 1
    HEALTH = 2
    COOLDOWN = 3
    """Allies only: the weapon cooldown or, as in SMAC, a healer's energy."""
    ACTION = 4
    """Allies only: the last action."""
    SHIELD = 5
    """Omitted if no unit has a shield."""


class Feature(NamedTuple):
    """One unit's scalar feature: (field - origin) * scale + constant."""

    unit_index: int
    field: Field = Field.HEALTH
    scale: float = 0.0
    origin: float = 0.0
    constant: float = 0.0


def make_snapshot(units: UnitTable, env_state: BattleState) -> Snapshot:
    """Return the snapshot of each state, with the batch as the first axis."""
    cooldown_or_energy = jnp.maximum(env_state.cooldown, 0)
    if env_state.energy is not None:
        cooldown_or_energy = jnp.where(
            units.is_healer, env_state.energy, cooldown_or_energy
        )
    action = env_state.action.astype(jnp.float32)
    fields = (
        env_state.x,
        env_state.y,
        env_state.health,
        cooldown_or_energy[units.allies],
        action,
        env_state.shield,
    )
    snapshot = jnp.concatenate([values for values in fields if values is not None]).T
    # Without the barrier, XLA fuses the transpose into the matrix product of
    # `select_columns`, which is then much slower.
    return jax.lax.optimization_barrier(snapshot)


def get_field_slice(units: UnitTable, field: Field) -> slice:
    """Return the columns of `field` in a snapshot."""
    sizes = [units.n_units] * 3 + [units.n_allies] * 2 + [units.n_units]
    return slice(sum(sizes[:field]), sum(sizes[: field + 1]))


def list_status_features(units: UnitTable, unit_index: int) -> list[Feature]:
    """List a unit's SMAC features: health, shield if its team has any, type bits."""
    unit = units.types[unit_index]
    features = [Feature(unit_index, Field.HEALTH, 1 / unit.health)]
    if units.max_shield[units.get_team(unit_index)].any():
        features.append(Feature(unit_index, Field.SHIELD, 1 / max(unit.shield, 1)))
    return features + [
        Feature(unit_index, constant=bit)
        for bit in units.type_bits[unit_index].tolist()
    ]


def read_features(
    units: UnitTable, snapshot: Snapshot, features: Sequence[Feature]
) -> Float[Array, "batch feature"]:
    """Evaluate `features` on each snapshot, without masking dead units."""
    starts = [get_field_slice(units, field).start for field in Field]
    columns = np.array(
        [starts[feature.field] + feature.unit_index for feature in features], np.int32
    )
    scale, origin, constant = np.array(features, np.float32).T[2:, None]
    return (select_columns(snapshot, columns) - origin) * scale + constant


def select_columns(
    values: Float[Array, "batch column"], columns: Int[np.ndarray, " feature"]
) -> Float[Array, "batch feature"]:
    """Return `values[:, columns]`, by a matrix product: exact, and faster on CPU."""
    column_range = np.arange(columns.min(), columns.max() + 1)
    selection_matrix = (column_range[:, None] == columns).astype(np.float32)
    return jnp.dot(
        values[:, column_range[0] : column_range[-1] + 1],
        selection_matrix,
        precision="highest",
    )
