"""Unit type definitions. Distances are in map cells, and times in game seconds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from halfsight.tasks.battle.data_files import Number, load_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weapon:
    """A unit type's weapon."""

    damage: Number
    """Damage per hit."""
    period: Number
    """The time between attacks."""
    range: Number
    """Measured from edge to edge."""
    bonus_damage: Mapping[str, Number] = dataclasses.field(default_factory=dict)
    """Extra damage per hit, by attribute of the target."""
    damage_point: Number = 0
    """The delay from the start of an attack to its launch; the unit cannot move."""
    hit_times: Sequence[Number] = (0,)
    """The launch time of each hit of an attack, after the damage point."""
    missile_speed: Number = math.inf
    targets_air: bool = False
    beam_length: Number = 0
    """The length of a line centred on the target, perpendicular to the attack."""
    beam_radius: Number = 0
    """Ground enemies whose edge is within this distance of the line are hit."""
    explosion_radius: Number = 0
    """If positive, the unit explodes on attack or death, hitting ground enemies."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Healing:
    """An ability that heals biological teammates."""

    rate: Number
    """Health restored per second."""
    range: Number
    energy_cost: Number
    """Energy per point of health."""
    start_energy: Number
    max_energy: Number
    energy_regen: Number
    autocast_range: Number
    """The range within which an enemy healer acquires a target."""
    autocast_min_energy: Number
    """The minimum energy at which an enemy healer acquires a target."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnitType:
    """A unit type's statistics, with a weapon or a healing ability."""

    name: str
    code: str
    """Its abbreviation in map names, such as `m` in `3m`."""
    health: Number
    speed: Number
    radius: Number
    attributes: Sequence[str]
    max_cooldown: Number
    """SMAC's `unit_max_cooldown`, which normalises the state's cooldown or energy."""
    shield: Number = 0
    armour: Number = 0
    health_regen: Number = 0
    """Health regenerated per second."""
    acceleration: Number = math.inf
    mover: Literal["ground", "colossus", "air"] = "ground"
    """The collision layer. A Colossus crosses cliffs and ground units."""
    weapon: Weapon | None = None
    healing: Healing | None = None

    def get_damage_to(self, target: "UnitType") -> Number:
        """Return one hit's damage before armour, or 0 if `target` is not attackable."""
        weapon = self.weapon
        if weapon is None or (target.mover == "air" and not weapon.targets_air):
            return 0
        return weapon.damage + sum(
            weapon.bonus_damage.get(attribute, 0) for attribute in target.attributes
        )

    def can_heal(self, target: "UnitType") -> bool:
        """Return whether this unit type can heal `target`."""
        return self.healing is not None and "biological" in target.attributes


def load_unit_type(name: str) -> UnitType:
    """Load the unit type `name` from `units.toml`."""
    fields = dict(load_table("units")[name])
    for key, field_type in (("weapon", Weapon), ("healing", Healing)):
        if key in fields:
            fields[key] = field_type(**fields[key])
    return UnitType(name=name, **fields)
