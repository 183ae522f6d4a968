"""Images and grids within a flat observation. It loads without JAX."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Num

from halfsight.errors import UsageError


class Grid(NamedTuple):
    """An image or a grid that an observation holds, flattened in row-major order."""

    start: int
    """The index of its first feature."""
    height: int
    width: int
    channels: int = 1
    channels_first: bool = False
    """Whether its axes are [channel, height, width], not [height, width, channel]."""
    is_uint8: bool = False
    """Whether every value is an integer from 0 to 255, which replay stores as uint8."""

    @property
    def stop(self) -> int:
        """The index after its last feature."""
        return self.start + self.height * self.width * self.channels

    def __str__(self) -> str:
        axis_order = "first" if self.channels_first else "last"
        return (
            f"{self.height} x {self.width} cells of {self.channels} "
            + ("channel" if self.channels == 1 else f"channels ({axis_order} axis)")
            + f" at features {self.start}:{self.stop}"
            + (", stored as uint8" if self.is_uint8 else "")
        )


def parse_grids(rows: Any, obs_size: int) -> tuple[Grid, ...]:
    """Return `rows`, each a `Grid` or a sequence of its fields, as grids.

    Raises:
        UsageError: Unless they follow one another within `obs_size` features.
    """
    error = UsageError(
        "grids must be Grid(start, height, width, channels) entries that follow one "
        f"another within {obs_size} features, not {rows}."
    )
    try:
        grids = [Grid(*row) for row in rows or ()]
    except TypeError:
        raise error from None
    end = 0
    for grid in grids:
        is_integer = all(isinstance(value, Integral) for value in grid)
        if not is_integer or min(grid[1:4]) < 1 or grid.start < end:
            raise error
        end = grid.stop
    if end > obs_size:
        raise error
    return tuple(Grid._make([*map(int, x[:4]), *map(bool, x[4:])]) for x in grids)


def list_edges(grids: Sequence[Grid]) -> list[int]:
    """Return the indices that split an observation into other features and `grids`.

    The segments alternate, and the first and the last hold other features.
    """
    return [edge for grid in grids for edge in (grid.start, grid.stop)]


def fits_uint8(grid: Grid, obs: Num[np.ndarray, "*batch feature"]) -> bool:
    """Return whether uint8 represents every value of `grid` in `obs` exactly."""
    values = obs[..., grid.start : grid.stop]
    with np.errstate(invalid="ignore"):
        return bool((values.astype(np.uint8) == values).all())


def check_uint8_grids(
    grids: Sequence[Grid], obs: Num[np.ndarray, "*batch feature"]
) -> None:
    """Raise `UsageError` if storing the uint8 `grids` of `obs` would change a value."""
    for grid in grids:
        if grid.is_uint8 and not fits_uint8(grid, obs):
            raise UsageError(
                f"The grid at features {grid.start}:{grid.stop} is declared as uint8, "
                "but holds a value that is not an integer from 0 to 255."
            )
