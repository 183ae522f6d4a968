"""Positions each agent's observation fields in its row. It loads without JAX."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from halfsight.core.grids import Grid

# A channel axis is at most this long, beside two axes that are at least that long.
_MAX_IMAGE_CHANNELS, _MIN_IMAGE_SIDE = 4, 16


class FlatField(NamedTuple):
    """A field of one agent's observation, as the features that it is flattened to."""

    name: str
    """As in `ObservationField`."""
    size: int
    shape: tuple[int, ...]
    """The shape of the features before they are flattened."""
    is_uint8: bool = False
    start: int = 0
    """Its first feature's index in the agent's row, once `arrange_fields` sets it."""

    @property
    def stop(self) -> int:
        return self.start + self.size


class Arrangement(NamedTuple):
    """The position of every agent's fields."""

    fields: tuple[tuple[FlatField, ...], ...]
    """By agent, in the order of its own flattened observation."""
    is_aligned: bool
    """Whether any field is not where concatenating an agent's own fields puts it."""

    @property
    def obs_size(self) -> int:
        return max((field.stop for field in self._iterate_fields()), default=0)

    @property
    def distinct_fields(self) -> list[FlatField]:
        return sorted(dict.fromkeys(self._iterate_fields()), key=lambda x: x.start)

    def list_indices(self, agent_index: int) -> list[int]:
        """Return the index in its row of each of an agent's flattened features."""
        return [i for x in self.fields[agent_index] for i in range(x.start, x.stop)]

    def describe_fields(self) -> str:
        return ", ".join(f"{x.name} {x.start}:{x.stop}" for x in self.distinct_fields)

    def _iterate_fields(self) -> Iterator[FlatField]:
        return itertools.chain.from_iterable(self.fields)


def arrange_fields(
    agent_fields: Sequence[Sequence[FlatField]], *, align: bool
) -> Arrangement:
    """Return the fields of each agent with their `start`.

    Args:
        agent_fields: By agent, in the order of its own flattened observation.
        align: If true, each name has one position for all agents, in order of first
            appearance. If false, each agent's own fields are concatenated.
    """
    concatenated = tuple(_position_fields(x, x) for x in agent_fields)
    if not align:
        return Arrangement(concatenated, False)
    all_fields = list(itertools.chain.from_iterable(agent_fields))
    aligned = tuple(_position_fields(x, all_fields) for x in agent_fields)
    return Arrangement(aligned, aligned != concatenated)


def _position_fields(
    fields: Sequence[FlatField], all_fields: Sequence[FlatField]
) -> tuple[FlatField, ...]:
    """Return `fields` at their positions in a row with room for `all_fields`."""
    sizes: dict[Hashable, int] = {}
    for field in all_fields:
        key = _get_position_key(field)
        sizes[key] = max(sizes.get(key, 0), field.size)
    edges = itertools.accumulate(sizes.values(), initial=0)
    starts = dict(zip(sizes, edges, strict=False))
    return tuple(x._replace(start=starts[_get_position_key(x)]) for x in fields)


def _get_position_key(field: FlatField) -> Hashable:
    # Zero-padding a flattened array would shift its rows, so only vectors are padded.
    return field.name, field.shape if len(field.shape) > 1 else None


def find_grids(
    arrangement: Arrangement, grid_axes: str, entity_spans: Sequence[range]
) -> tuple[tuple[Grid, ...], list[str]]:
    """Return the fields of rank 2 or 3 as grids, and warnings of any that are not.

    Args:
        arrangement: The agents' fields.
        grid_axes: The axis order of a field of rank 3: "hwc", "chw" or "auto".
        entity_spans: The features of the declared entities, which are in no grid.
    """
    grids, warnings, fields = {}, [], arrangement.distinct_fields
    for field in fields:
        overlapping = [x for x in fields if has_overlap(field, x)]
        if (
            len(field.shape) not in (2, 3)
            or {(x.start, x.shape) for x in overlapping} != {(field.start, field.shape)}
            or any(has_overlap(field, span) for span in entity_spans)
        ):
            continue
        shape, axes = (*field.shape, 1), "hwc"
        if len(field.shape) == 3:
            shape = field.shape
            axes = _infer_axes(*shape) if grid_axes == "auto" else grid_axes
        if axes is None:
            warnings.append(
                f"The channel axis of the observation{field.name and ' field '}"
                f"{field.name} of shape {shape} is ambiguous, so it is not a grid. For "
                "the conv network, set --task.grid-axes to hwc or chw."
            )
            continue
        height, width, channels = (shape[axes.index(axis)] for axis in "hwc")
        is_uint8 = all(x.is_uint8 for x in overlapping)
        grids[field.start] = Grid(
            field.start, height, width, channels, axes == "chw", is_uint8
        )
    return tuple(grids.values()), warnings


def has_overlap(span: FlatField | range, other: FlatField | range) -> bool:
    """Return whether two spans of a row share a feature."""
    return max(span.start, other.start) < min(span.stop, other.stop)


def _infer_axes(first: int, middle: int, last: int) -> str | None:
    """Return "hwc" or "chw" if one order has a square grid or an image, or None."""
    for axes, channels, side in (("hwc", last, first), ("chw", first, last)):
        if channels <= _MAX_IMAGE_CHANNELS and min(side, middle) >= _MIN_IMAGE_SIDE:
            return axes
        if side == middle != channels:
            return axes
    return None
