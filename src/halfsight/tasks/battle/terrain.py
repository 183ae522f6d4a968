"""Terrain queries: which points are pathable."""

import functools
import operator
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Bool

from halfsight.tasks.battle.maps import MAP_SIZE, Box, Layout

Coordinates = TypeVar("Coordinates", Array, np.ndarray)


def is_in_boxes(boxes: Sequence[Box], x: Coordinates, y: Coordinates) -> Coordinates:
    """Return whether each point is in any box. Comparisons are faster than a gather."""
    inside = (
        (x >= west) & (x < east) & (y >= south) & (y < north)
        for west, east, south, north in boxes
    )
    return functools.reduce(operator.or_, inside)


def is_pathable(
    layout: Layout,
    x: Coordinates,
    y: Coordinates,
    is_ground: Bool[np.ndarray, "..."] | bool = True,
) -> Coordinates:
    """Return whether each point is pathable. Cliffs block only where `is_ground`."""
    ground = is_in_boxes(layout.ground, x, y)
    return (
        ground & ~(is_in_boxes(layout.cliffs, x, y) & is_ground)
        if layout.cliffs
        else ground
    )


def make_pathing_grid(layout: Layout) -> Bool[np.ndarray, "x y"]:
    """Return whether each cell is pathable for ground units."""
    x, y = np.indices((MAP_SIZE, MAP_SIZE))
    return is_pathable(layout, x, y)


def get_bounding_box(layout: Layout) -> Box:
    """Return the bounding box of `layout.ground`."""
    west, east, south, north = zip(*layout.ground, strict=True)
    return min(west), max(east), min(south), max(north)


def has_obstacles(layout: Layout) -> bool:
    """Return whether the pathable area is anything other than one rectangle."""
    return len(layout.ground) > 1 or bool(layout.cliffs)
