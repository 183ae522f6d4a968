"""Reads the entities that an environment declares in `observation_entities`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.arrangement import (
    Arrangement,
    FlatField,
    has_overlap,
)

ENTITIES_ATTRIBUTE = "observation_entities"
_MIN_VALUES = {"start": 0, "count": 1, "size": 1, "first_action": 0}


class EntitySet(NamedTuple):
    """Consecutive interchangeable entities in an agent's row."""

    start: int
    entity_count: int
    entity_size: int
    first_action: int | None = None
    """The first of the consecutive actions that target them, if any do."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.entity_count * self.entity_size)


def parse_entities(
    declaration: Any, arrangement: Arrangement, action_space: JointActionSpace
) -> list[EntitySet]:
    """Return the sets of `declaration`, ordered by their position in a row.

    Args:
        declaration: The value of `observation_entities`, or None.
        arrangement: The agents' observation fields.
        action_space: The agents' actions.

    Raises:
        UsageError: If `declaration` is malformed, or does not fit the spaces.
    """
    if declaration is None:
        return []
    is_list = isinstance(declaration, list | tuple)
    if not (is_list and all(isinstance(entry, Mapping) for entry in declaration)):
        raise UsageError(
            f"{ENTITIES_ATTRIBUTE} must be a list of dicts, such as "
            f"[{{'field': 'enemies', 'first_action': 4}}], got {declaration!r}."
        )
    entity_sets: list[EntitySet] = []
    for index, entry in enumerate(declaration):
        try:
            entity_set = _parse_entry(entry, arrangement)
            _check_actions(entity_set, action_space)
            _check_disjoint(entity_set, entity_sets)
        except UsageError as error:
            raise UsageError(f"In {ENTITIES_ATTRIBUTE}[{index}]: {error}") from None
        entity_sets.append(entity_set)
    return sorted(entity_sets)


def make_entity_blocks(entity_sets: Sequence[EntitySet]) -> dict[str, Any]:
    """Return the arguments `sets` and `targets` of a `Spec`."""
    targeted = [x for x in entity_sets if x.first_action is not None]
    return {
        "sets": [x[:3] for x in entity_sets],
        "targets": [(x.first_action, *x[:3]) for x in targeted],
    }


def _parse_entry(entry: Mapping[str, Any], arrangement: Arrangement) -> EntitySet:
    for key, value in entry.items():
        if key == "field":
            continue
        if key not in _MIN_VALUES:
            raise make_unknown_name_error("key", str(key), ["field", *_MIN_VALUES])
        if not isinstance(value, Integral) or int(value) < _MIN_VALUES[key]:
            raise UsageError(
                f"{key} must be an integer of at least {_MIN_VALUES[key]}, got "
                f"{value!r}."
            )
    field = _find_field(str(entry.get("field", "")), arrangement)
    values = {"start": 0, **entry}
    if len(field.shape) == 2:
        values = {"count": field.shape[0], "size": field.shape[1]} | values
    if not {"count", "size"} <= values.keys():
        raise UsageError(
            f"count and size are required, as the shape {field.shape} is not "
            "(count, size)."
        )
    start, count, size = (int(values[key]) for key in ("start", "count", "size"))
    if start + count * size > field.size:
        raise UsageError(
            f"{count} entities of {size} features from index {start} exceed the "
            f"{field.size} features of {field.name or 'the observation'}."
        )
    return EntitySet(field.start + start, count, size, values.get("first_action"))


def _find_field(name: str, arrangement: Arrangement) -> FlatField:
    """Return the largest field `name` of any agent. No name selects the whole row."""
    fields = arrangement.distinct_fields
    matches = [field for field in fields if field.name == name]
    if not name and not matches:
        return FlatField("", arrangement.obs_size, (arrangement.obs_size,))
    if not matches:
        if names := [field.name for field in fields if field.name]:
            raise make_unknown_name_error("field", name, dict.fromkeys(names))
        raise UsageError(f"The observation is one array, with no field {name!r}.")
    if len({field.start for field in matches}) > 1:
        raise UsageError(
            f"The field {name!r} must have one position for all agents, but the "
            f"fields are at {arrangement.describe_fields()}."
        )
    return max(matches, key=lambda field: field.size)


def _check_actions(entity_set: EntitySet, action_space: JointActionSpace) -> None:
    if entity_set.first_action is None:
        return
    if not action_space.is_discrete:
        raise UsageError("first_action needs discrete actions.")
    if entity_set.first_action + entity_set.entity_count > action_space.max_size:
        raise UsageError(
            f"{entity_set.entity_count} targets from first_action "
            f"{entity_set.first_action} exceed the {action_space.max_size} actions."
        )


def _check_disjoint(entity_set: EntitySet, earlier_sets: Sequence[EntitySet]) -> None:
    span = entity_set.span
    for index, other in enumerate(earlier_sets):
        if has_overlap(span, other.span):
            raise UsageError(
                f"The features {span.start}:{span.stop} overlap those of entry {index}."
            )
