"""The static unit data of a map, as NumPy arrays that broadcast against the state."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Shaped

from halfsight.tasks.battle.data_files import Number
from halfsight.tasks.battle.maps import Map
from halfsight.tasks.battle.timing import TICKS_PER_SECOND
from halfsight.tasks.battle.unit_types import UnitType, Weapon, load_unit_type

# The collision radius is this much less than the nominal radius: in recordings, Marines
# (radius 0.375) rest 0.6875 apart.
RADIUS_MARGIN = 1 / 32
NO_WEAPON = Weapon(damage=0, period=0, range=0)


class UnitTable:
    """Per-unit constants, by unit index: the allies first, then the enemies.

    Columns have shape [unit, 1], and pairwise matrices [source, target, 1]. Times are
    in ticks, and distances in map cells.

    Args:
        battle_map: The map whose armies are tabulated.
    """

    def __init__(self, battle_map: Map) -> None:
        allies = _list_unit_types(
            battle_map.allies, battle_map.ally_types or list(battle_map.allies)
        )
        enemies = _list_unit_types(battle_map.enemies, list(battle_map.enemies))
        self.types = allies + enemies
        self.n_units = len(self.types)
        self.n_allies, self.n_enemies = len(allies), len(enemies)
        self.all_units = slice(0, self.n_units)
        self.allies = slice(0, self.n_allies)
        self.enemies = slice(self.n_allies, self.n_units)
        self.teams = self.allies, self.enemies
        self.indices = np.arange(self.n_units, dtype=np.int32)[:, None]
        self.type_bits = np.concatenate(
            [
                _encode_types(allies, battle_map.ally_types),
                _encode_types(enemies, battle_map.enemy_types),
            ]
        )
        self._init_unit_columns()
        self._init_weapon_columns()
        self._init_pair_matrices()

    def _init_unit_columns(self) -> None:
        self.max_health = self.make_column(lambda unit: unit.health)
        self.max_shield = self.make_column(lambda unit: unit.shield)
        self.armour = self.make_column(lambda unit: unit.armour)
        self.health_regen = self.make_column(
            lambda unit: unit.health_regen / TICKS_PER_SECOND
        )
        self.radius = self.make_column(lambda unit: unit.radius)
        self.collision_radius = self.make_column(
            lambda unit: unit.radius - RADIUS_MARGIN
        )
        self.speed = self.make_column(lambda unit: unit.speed / TICKS_PER_SECOND)
        self.acceleration = self.make_column(
            lambda unit: unit.acceleration / TICKS_PER_SECOND**2
        )
        self.is_ground = self.make_column(lambda unit: unit.mover == "ground") > 0
        self.is_air = self.make_column(lambda unit: unit.mover == "air") > 0
        self.is_healer = self.make_column(lambda unit: unit.healing is not None) > 0
        self.healers = [
            (unit_index, unit.healing)
            for unit_index, unit in enumerate(self.types)
            if unit.healing
        ]

    def _init_weapon_columns(self) -> None:
        def make_weapon_column(
            get_value: Callable[[Weapon], Number],
        ) -> Float[np.ndarray, "unit 1"]:
            return self.make_column(lambda unit: get_value(unit.weapon or NO_WEAPON))

        self.range = self.make_column(
            lambda unit: (unit.weapon or unit.healing or NO_WEAPON).range
        )
        self.base_damage = make_weapon_column(lambda weapon: weapon.damage)
        self.period = make_weapon_column(
            lambda weapon: weapon.period * TICKS_PER_SECOND
        )
        self.damage_point = make_weapon_column(
            lambda weapon: int(weapon.damage_point * TICKS_PER_SECOND)
        )
        self.missile_ticks_per_cell = make_weapon_column(
            lambda weapon: TICKS_PER_SECOND / weapon.missile_speed
        )
        self.beam_length = make_weapon_column(lambda weapon: weapon.beam_length)
        self.beam_radius = make_weapon_column(lambda weapon: weapon.beam_radius)
        self.explosion_radius = make_weapon_column(
            lambda weapon: weapon.explosion_radius
        )
        # The time of each hit of an attack, padded with infinity.
        hit_times = [(unit.weapon or NO_WEAPON).hit_times for unit in self.types]
        seconds = np.full(
            (max(map(len, hit_times)), self.n_units, 1), np.inf, np.float32
        )
        for unit_index, times in enumerate(hit_times):
            seconds[: len(times), unit_index, 0] = times
        self.hit_ticks = self.damage_point[None] + np.floor(seconds * TICKS_PER_SECOND)
        self.is_instant = (self.hit_ticks[0] == 0) & (self.missile_ticks_per_cell == 0)
        self.all_instant = bool(self.is_instant.all()) and len(seconds) == 1

    def _init_pair_matrices(self) -> None:
        is_ally = self.indices < self.n_allies
        same_team = is_ally[:, None] == is_ally[None]
        self.damage = self.make_matrix(UnitType.get_damage_to) * ~same_team
        self.can_heal = (self.make_matrix(UnitType.can_heal) > 0) & same_team
        self.collides = (
            self.make_matrix(lambda source, target: source.mover == target.mover) > 0
        )
        self.collides &= self.indices[:, None] != self.indices[None]

    def make_column(
        self, get_value: Callable[[UnitType], Number]
    ) -> Float[np.ndarray, "unit 1"]:
        """Return `get_value(unit_type)` for every unit."""
        return np.array([[get_value(unit)] for unit in self.types], np.float32)

    def make_matrix(
        self, get_value: Callable[[UnitType, UnitType], Number]
    ) -> Float[np.ndarray, "unit unit 1"]:
        """Return `get_value(source_type, target_type)` for every pair of units."""
        rows = [
            [[get_value(source, target)] for target in self.types]
            for source in self.types
        ]
        return np.array(rows, np.float32)

    def get_team(self, unit_index: int) -> slice:
        """Return the index range of the team that contains `unit_index`."""
        return self.allies if unit_index < self.n_allies else self.enemies

    def get_opponents(self, team: slice) -> slice:
        """Return the index range of the team that opposes `team`."""
        return self.enemies if team == self.allies else self.allies


def _list_unit_types(
    army: Mapping[str, int], type_order: Sequence[str]
) -> list[UnitType]:
    return [
        unit
        for name in type_order
        for unit in [load_unit_type(name)] * army.get(name, 0)
    ]


def _encode_types(
    unit_types: Sequence[UnitType], type_order: Sequence[str]
) -> Shaped[np.ndarray, "unit bit"]:
    return np.array(
        [[unit.name == name for name in type_order] for unit in unit_types], np.float32
    )
