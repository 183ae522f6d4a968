"""Derives the structure of an environment's observations, for its `Spec`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfsight.core.grids import Grid
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.arrangement import Arrangement, find_grids
from halfsight.tasks.adapters.common.entities import (
    EntitySet,
    make_entity_blocks,
    parse_entities,
)


class ObservationStructure(NamedTuple):
    """The fields, entities and grids in the agents' rows."""

    arrangement: Arrangement
    entity_sets: tuple[EntitySet, ...]
    grids: tuple[Grid, ...]
    warnings: tuple[str, ...]

    def get_spec_fields(self) -> dict[str, Any]:
        """Return the arguments of a `Spec` that describe this structure."""
        return make_entity_blocks(self.entity_sets) | {
            "grids": self.grids,
            "has_aligned_fields": self.arrangement.is_aligned,
        }

    def restrict_uint8(
        self, is_allowed: Callable[[Grid], bool]
    ) -> "ObservationStructure":
        """Return a copy in which only the grids that `is_allowed` can be uint8."""
        grids = (x._replace(is_uint8=x.is_uint8 and is_allowed(x)) for x in self.grids)
        return self._replace(grids=tuple(grids))

    def get_properties(self) -> dict[str, str]:
        """Return the positions of the fields for `check`, if there are several."""
        if len({field.name for field in self.arrangement.distinct_fields}) < 2:
            return {}
        return {"fields": self.arrangement.describe_fields()}


def derive_structure(
    arrangement: Arrangement,
    entity_declaration: Any,
    action_space: JointActionSpace,
    grid_axes: str,
) -> ObservationStructure:
    """Return the structure of `arrangement`. See `parse_entities` and `find_grids`."""
    entity_sets = parse_entities(entity_declaration, arrangement, action_space)
    grids, warnings = find_grids(arrangement, grid_axes, [x.span for x in entity_sets])
    if arrangement.is_aligned:
        warnings.append(
            "The agents' Dict observations differ, so each field has one position in "
            f"every agent's row: {arrangement.describe_fields()}. To concatenate each "
            "agent's own fields instead, set --task.align-fields false."
        )
    return ObservationStructure(arrangement, tuple(entity_sets), grids, tuple(warnings))
