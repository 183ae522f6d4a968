"""The units' spawn positions."""

import collections
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from halfsight.errors import UsageError
from halfsight.tasks.battle import terrain
from halfsight.tasks.battle.maps import MAP_SIZE, Layout, Map, Point, Spawn
from halfsight.tasks.battle.unit_table import RADIUS_MARGIN, UnitTable
from halfsight.tasks.battle.unit_types import UnitType, load_unit_type

SPAWN_VARIANT_COUNT = 256
"""The number of precomputed permutations of the enemies' spawn positions."""

Placements = list[tuple[UnitType, Point]]


def compute_spawn_positions(
    battle_map: Map, units: UnitTable
) -> Float[np.ndarray, "2 unit variant"]:
    """Precompute the spawn positions of every variant.

    Variants differ only in which enemy index has which position.

    Returns:
        The x and y coordinates, of shape [2, unit, `SPAWN_VARIANT_COUNT`].

    Raises:
        UsageError: If the terrain has no space for all the units.
    """
    layout = battle_map.layout
    placements: Placements = []
    allies = _place_army(battle_map.allies, layout.ally_spawn, layout, placements)
    enemies = _place_army(battle_map.enemies, layout.enemy_spawn, layout, placements)
    type_order = battle_map.ally_types or battle_map.allies
    ally_positions = [
        position
        for name in type_order
        for position in sorted(allies.get(name, []), key=tuple)
    ]
    permutations = [
        ally_positions
        + [
            position
            for positions in enemies.values()
            for position in _permute_positions(positions, variant)
        ]
        for variant in range(SPAWN_VARIANT_COUNT)
    ]
    coordinates = np.array(permutations).T

    # The enemies have moved for one tick before the first observation.
    direction = np.subtract(layout.goal, coordinates[:, units.enemies, 0].mean(1))
    direction /= max(np.linalg.norm(direction), 1e-9)
    coordinates[:, units.enemies] += (
        direction[:, None, None] * units.speed[units.enemies]
    )
    return coordinates.astype(np.float32)


def _permute_positions(positions: list[Point], variant: int) -> list[Point]:
    """Permute by prepending or appending each position, outermost first.

    Each choice is one bit of `variant`. For three units, this gives the four
    permutations recorded in StarCraft II, with equal frequency.
    """
    permutation = collections.deque()
    for index, position in enumerate(reversed(positions)):
        bit = variant >> index % (SPAWN_VARIANT_COUNT.bit_length() - 1) & 1
        (permutation.append if bit else permutation.appendleft)(position)
    return list(permutation)


def _place_army(
    army: Mapping[str, int], spawn: Spawn, layout: Layout, placements: Placements
) -> dict[str, list[Point]]:
    """Place each unit at the free position nearest its centre; extend `placements`."""
    first_index = len(placements)
    for name, count in army.items():
        unit = load_unit_type(name)
        centres = spawn[name] if isinstance(spawn, Mapping) else [spawn]
        for centre_index, centre in enumerate(centres):
            positions = _make_lattice(unit, centre, layout)
            for other, position in placements:
                positions = _remove_overlapping(positions, unit, other, position)
            group_size = len(range(centre_index, count, len(centres)))
            if len(positions) < group_size:
                raise UsageError(
                    f"The map has no space to spawn {count} units of type {name!r}."
                )
            placements += [(unit, (x, y)) for x, y in positions[:group_size].tolist()]
    army_placements = placements[first_index:]
    return {
        name: [position for unit, position in army_placements if unit.name == name]
        for name in army
    }


def _make_lattice(
    unit: UnitType, centre: Point, layout: Layout
) -> Float[np.ndarray, "position 2"]:
    """Return pathable lattice points, by distance, then anticlockwise from south."""
    east, north = np.indices((2 * MAP_SIZE + 1,) * 2).reshape(2, -1) - MAP_SIZE
    angle = np.arctan2(east, -north) % (2 * np.pi)
    order = np.lexsort((angle, east**2 + north**2))
    offsets = np.stack([east, north], 1)[order]
    positions = np.asarray(centre) + 2 * (unit.radius - RADIUS_MARGIN) * offsets
    corners = (unit.radius - RADIUS_MARGIN) * np.array(
        [(-1, -1), (-1, 1), (1, -1), (1, 1)]
    )
    x, y = (positions[:, None] + corners[None]).T
    return positions[terrain.is_pathable(layout, x, y).all(0)]


def _remove_overlapping(
    positions: Float[np.ndarray, "position 2"],
    unit: UnitType,
    other: UnitType,
    other_position: Point,
) -> Float[np.ndarray, "free 2"]:
    if unit.mover != other.mover:
        return positions
    min_distance = unit.radius + other.radius - 2 * RADIUS_MARGIN
    distance = np.linalg.norm(positions - np.asarray(other_position), axis=1)
    return positions[distance >= min_distance - 1e-6]
