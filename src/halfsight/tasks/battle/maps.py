"""Map definitions: armies, terrain and spawn points. It loads without JAX."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from halfsight.errors import UsageError, find_close_match, make_unknown_name_error
from halfsight.tasks.battle.data_files import Number, load_table

MAP_SIZE = 32
"""The width and height of every map, in cells."""
MAP_BORDER = 2
"""The width, in cells, of the unplayable border along each edge."""
MAX_ARMY_SIZE = 100
_CUSTOM_MAP_PATTERN = re.compile(
    r"((?:[0-9]{1,9}[a-z]+)+)(?:_vs_((?:[0-9]{1,9}[a-z]+)+))?"
)

Point = Sequence[Number]
Box = Sequence[int]
"""An axis-aligned rectangle: (west, east, south, north)."""
Spawn = Point | Mapping[str, Sequence[Point]]
"""An army's spawn: one point, or a list of points for each unit type."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A map's terrain and spawn points."""

    ally_spawn: Spawn
    enemy_spawn: Spawn
    goal: Point
    """The point to which the enemies attack-move while they have no target."""
    goal_width: Number = 0
    """Each episode's goal x is uniform on an interval of this width around `goal`."""
    ground: Sequence[Box]
    cliffs: Sequence[Box] = ()
    """Parts of `ground` that block ground units, but not Colossi or air units."""
    unlimited_scan_range: bool = False
    """Whether the enemies acquire targets at any distance."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Map:
    """A SMAC scenario. `allies` and `enemies` map unit type names to counts."""

    description: str
    layout: Layout
    limit: int
    """The episode limit, in steps."""
    allies: Mapping[str, int]
    enemies: Mapping[str, int]
    ally_types: Sequence[str] = ()
    """The order of the allies' one-hot unit type bits; empty if there are none."""
    enemy_types: Sequence[str] = ()


def get_descriptions() -> dict[str, str]:
    """Return the one-line description of each built-in map, by name."""
    return {name: fields["description"] for name, fields in load_table("maps").items()}


def load_layout(name: str) -> Layout:
    """Load the layout `name` from `layouts.toml`, resolving its `extends` key."""
    fields = dict(load_table("layouts")[name])
    return Layout(**load_table("layouts").get(fields.pop("extends", ""), {}) | fields)


def is_custom_map_name(name: str) -> bool:
    """Return whether `name` specifies armies by unit codes, as `2s3z_vs_8m` does.

    Raises:
        UsageError: If `name` has that form but an army is invalid.
    """
    return bool(_CUSTOM_MAP_PATTERN.fullmatch(name) and load_map(name))


def load_map(name: str) -> Map:
    """Load a built-in map, or build a custom one from a name such as `2s3z_vs_8m`.

    Raises:
        UsageError: If `name` is unknown, or specifies an invalid army.
    """
    maps = load_table("maps")
    if name not in maps:
        return _make_custom_map(name)
    fields = dict(maps[name])
    return Map(layout=load_layout(fields.pop("layout")), **fields)


def _make_custom_map(name: str) -> Map:
    """Build a map on the `lane` layout. A name without `_vs_` is a mirror match."""
    if not (match := _CUSTOM_MAP_PATTERN.fullmatch(name)):
        raise make_unknown_name_error("map", name, load_table("maps"))
    allies, enemies = (
        _parse_army(army_spec or match[1], name) for army_spec in match.groups()
    )
    unit_types = load_table("units")
    total_health = sum(
        count
        * (unit_types[type_name]["health"] + unit_types[type_name].get("shield", 0))
        for type_name, count in (*allies.items(), *enemies.items())
    )
    # As in SMAC, there are type bits only if a team has several unit types.
    is_heterogeneous = len(allies) > 1 or len(enemies) > 1
    types = sorted(allies.keys() | enemies.keys()) if is_heterogeneous else []
    return Map(
        description=name,
        layout=load_layout("lane"),
        limit=min(60 + total_health // 15, 400),
        allies=allies,
        enemies=enemies,
        ally_types=types,
        enemy_types=types,
    )


def _parse_army(army_spec: str, map_name: str) -> dict[str, int]:
    unit_types = load_table("units")
    type_names = {fields["code"]: type_name for type_name, fields in unit_types.items()}
    army: dict[str, int] = {}
    for count, code in re.findall(r"([0-9]+)([a-z]+)", army_spec):
        if code not in type_names:
            codes = ", ".join(
                f"{known_code} {type_name}"
                for known_code, type_name in type_names.items()
            )
            close_match = find_close_match(map_name, load_table("maps"))
            hint = f" Did you mean {close_match!r}?" if close_match else ""
            raise UsageError(f"Unknown unit code {code!r}.{hint}\nCodes: {codes}.")
        if int(count):
            army[type_names[code]] = army.get(type_names[code], 0) + int(count)
    if not any("weapon" in unit_types[type_name] for type_name in army):
        raise UsageError(
            f"Army {army_spec!r} must have at least one unit with a weapon."
        )
    if (unit_count := sum(army.values())) > MAX_ARMY_SIZE:
        raise UsageError(
            f"Army {army_spec!r} must have at most {MAX_ARMY_SIZE} units, "
            f"got {unit_count}."
        )
    return army
