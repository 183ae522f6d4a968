"""SMAC's observations and action masks."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from halfsight.core.types import Spec, View
from halfsight.tasks.battle import global_state, terrain
from halfsight.tasks.battle.actions import MOVE_DIRECTIONS, count_actions
from halfsight.tasks.battle.simulator import Simulator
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

MASK_RANGE = 6
"""SMAC's shoot range: attacks and heals are legal within it, for every unit type."""
FLAG, DISTANCE, DX, DY, STATUS = range(5)
"""Offsets in an observation's block for another unit.

`FLAG` is SMAC's "available to attack" for an enemy, and "visible" for an ally. The
status features start at `STATUS`.
"""
_DEAD_UNIT_SPACING = 1e4

Positions = Float[Array, "batch unit"]
AgentFeatures = Float[Array, "batch ally feature"]


def make_spec(simulator: Simulator) -> Spec:
    """Return the sizes of the map's observations, global state and action space."""
    units = simulator.units
    sets = _list_entity_blocks(units)
    # An agent's own block has 4 move masks in place of FLAG, DISTANCE, DX and DY.
    return Spec(
        agents=units.n_allies,
        obs_size=sum(
            STATUS + len(list_status_features(units, unit_index))
            for unit_index in range(units.n_units)
        ),
        state_size=global_state.get_state_size(units),
        actions=count_actions(units),
        limit=simulator.limit,
        sets=sets,
        targets=_list_target_blocks(units, sets),
    )


def _list_entity_blocks(units: UnitTable) -> list[tuple[int, int, int]]:
    """Return `Spec.sets`: the enemies, and then any other allies."""
    ally_size, enemy_size = (
        STATUS + len(list_status_features(units, unit_index))
        for unit_index in (0, units.n_allies)
    )
    first_ally_feature = len(MOVE_DIRECTIONS) + units.n_enemies * enemy_size
    return [
        (len(MOVE_DIRECTIONS), units.n_enemies, enemy_size),
        (first_ally_feature, units.n_allies - 1, ally_size),
    ][: units.n_allies]


def _list_target_blocks(
    units: UnitTable, sets: list[tuple[int, int, int]]
) -> list[tuple[int, int, int, int]]:
    """Return `Spec.targets`: enemy blocks for attacks, and ally blocks for heals.

    An observation has no ally block for the agent itself, so the second entry is exact
    for a healer that has the last agent index.
    """
    first_action = count_actions(units) - units.n_enemies
    blocks = [(first_action, *sets[0])]
    if units.is_healer[units.allies].any() and len(sets) > 1:
        first_feature, ally_count, size = sets[1]
        blocks.append(
            (first_action, first_feature, min(ally_count, units.n_enemies), size)
        )
    return blocks


def compute_view(simulator: Simulator, snapshot: Snapshot) -> View:
    """Compute the observations, global state and action masks of a batch."""
    units = simulator.units
    x, y, health = (
        snapshot[:, get_field_slice(units, field)]
        for field in (Field.X, Field.Y, Field.HEALTH)
    )
    alive = health[:, units.allies, None] > 0
    # Move dead units far off the map and apart, so that none sees or is seen.
    x = jnp.where(
        health > 0, x, (_DEAD_UNIT_SPACING * (units.indices.T + 1)).astype(np.float32)
    )
    move_mask = _compute_move_mask(simulator, x, y)
    target_mask = _compute_target_mask(simulator, x, y)

    ally_features = [
        feature
        for unit_index in range(units.n_allies)
        for feature in list_status_features(units, unit_index)
    ]
    own_features = read_features(units, snapshot, ally_features)
    own_features = own_features.reshape(len(snapshot), units.n_allies, -1)
    unit_features = _compute_unit_features(simulator, snapshot, x, y, target_mask)
    return View(
        obs=jnp.concatenate(
            [
                move_mask.astype(x.dtype),
                unit_features,
                jnp.where(alive, own_features, 0),
            ],
            2,
        ),
        state=global_state.encode_state(units, snapshot),
        legal=jnp.concatenate([~alive, alive, move_mask, target_mask], 2),
        alive=alive[..., 0],
    )


def _compute_move_mask(
    simulator: Simulator, x: Positions, y: Positions
) -> Bool[Array, "batch ally 4"]:
    """Return whether the point one cell away is pathable, in each move direction.

    SMAC tests only the ground pathing grid, so cliffs are masked for a Colossus too.
    """
    allies = simulator.units.allies
    east, north = np.array(MOVE_DIRECTIONS, np.float32).T[:, None, None]
    x, y = x[:, allies, None] + east, y[:, allies, None] + north
    return terrain.is_pathable(simulator.layout, x, y)


def _compute_target_mask(
    simulator: Simulator, x: Positions, y: Positions
) -> Bool[Array, "batch ally enemy"]:
    """Return the mask of target actions: attacks on enemies, or heals of allies."""
    units = simulator.units

    def is_in_range(unit_indices: slice) -> Bool[Array, "batch ally enemy"]:
        _, _, distance = _compute_offsets(
            units, x, y, x[:, None, unit_indices], y[:, None, unit_indices]
        )
        return (distance <= MASK_RANGE) & (distance < simulator.settings.sight_range)

    is_healer = units.is_healer[None, units.allies]
    if not is_healer.any():
        return is_in_range(units.enemies)
    heal_indices = slice(0, units.n_enemies)
    is_healable = (units.indices < units.n_allies) & ~units.is_healer
    return jnp.where(
        is_healer,
        is_in_range(heal_indices) & is_healable.T[None, :, heal_indices],
        is_in_range(units.enemies),
    )


def _compute_unit_features(
    simulator: Simulator,
    snapshot: Snapshot,
    x: Positions,
    y: Positions,
    target_mask: Bool[Array, "batch ally enemy"],
) -> AgentFeatures:
    """Return each agent's feature blocks for the enemies, then for the other allies.

    The distance is recomputed for every feature. That repeats arithmetic, but gives one
    vectorised pass with no interleaving or transposition afterwards.
    """
    units, sight_range = simulator.units, simulator.settings.sight_range
    unit_order = np.roll(units.indices[:, 0], -units.n_allies).tolist()
    blocks = [
        [Feature(unit_index)] * STATUS + list_status_features(units, unit_index)
        for unit_index in unit_order
    ]
    features = [feature for block in blocks for feature in block]
    unit_indices = np.array([feature.unit_index for feature in features])

    # An agent omits its own block, so later columns are shifted by one block.
    ally_block_size, agent = len(blocks[-1]), units.indices[None, units.allies]
    block_offset = np.concatenate([np.arange(len(block)) for block in blocks[:-1]])
    block_offset = block_offset[None, None]
    unit_index = unit_indices[None, None, :-ally_block_size]
    is_ally = unit_index < units.n_allies

    def drop_own_block(columns: Float[Array, "batch column"]) -> AgentFeatures:
        is_shifted = is_ally & (unit_index >= agent)
        return jnp.where(
            is_shifted,
            columns[:, None, ally_block_size:],
            columns[:, None, :-ally_block_size],
        )

    other_x = drop_own_block(select_columns(x, unit_indices))
    other_y = drop_own_block(select_columns(y, unit_indices))
    dx, dy, distance = _compute_offsets(units, x, y, other_x, other_y)
    flag = (is_ally | (distance <= MASK_RANGE)).astype(x.dtype)
    for healer in np.flatnonzero(units.is_healer[units.allies]):
        # SMAC sets enemy j's flag from the mask of action 6 + j, even for a healer,
        # whose action 6 + j heals ally j.
        enemy_index = np.maximum(unit_index.ravel() - units.n_allies, 0)
        mask = select_columns(target_mask[:, healer].astype(x.dtype), enemy_index)
        flag = jnp.where(~is_ally & (agent == healer), mask[:, None], flag)

    position_feature = (
        jnp.where(
            block_offset == DISTANCE, distance, jnp.where(block_offset == DX, dx, dy)
        )
        / sight_range
    )
    value = jnp.where(
        block_offset >= STATUS,
        drop_own_block(read_features(units, snapshot, features)),
        position_feature,
    )
    return jnp.where(
        distance < sight_range, jnp.where(block_offset == FLAG, flag, value), 0
    )


def _compute_offsets(
    units: UnitTable, x: Positions, y: Positions, other_x: Array, other_y: Array
) -> tuple[AgentFeatures, AgentFeatures, AgentFeatures]:
    """Return dx, dy and the distance from each ally to (`other_x`, `other_y`)."""
    dx, dy = other_x - x[:, units.allies, None], other_y - y[:, units.allies, None]
    return dx, dy, jnp.sqrt(dx * dx + dy * dy)
