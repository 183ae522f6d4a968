"""Constants that are subtracted from features which float32 could not resolve."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Num

Offsets: TypeAlias = tuple[tuple[int, int, float], ...]
"""(row, feature, offset) for each feature that has one. A row is an agent."""

# The rounding error that is tolerated, as a fraction of a feature's observed range.
_TOLERANCE = 0.005
# Rows whose values differ by less than this fraction share one offset.
_SHARING_DISTANCE = 1e-3


def find_offsets(
    low: Float[np.ndarray, "row feature"], high: Float[np.ndarray, "row feature"]
) -> Offsets:
    """Return offsets for the features that float32 would round too coarsely.

    `low` and `high` are the observed extremes, or NaN for a row never observed.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        extent = np.where(high > low, high - low, 1.0)
        error = np.maximum(*(abs(x - x.astype(np.float32)) for x in (low, high)))
    offsets = np.zeros_like(low)
    for row, feature in np.argwhere(np.isfinite(error) & (error > _TOLERANCE * extent)):
        value, column = low[row, feature], offsets[:, feature]
        if not column[row]:
            is_far = abs(low[:, feature] - value) > _SHARING_DISTANCE * abs(value)
            # An irrational margin keeps any real value from becoming 0, or absent.
            column[~is_far & (column == 0)] = value - extent[row, feature] / np.e
    return tuple(
        (int(i), int(j), float(offsets[i, j])) for i, j in np.argwhere(offsets)
    )


def densify_offsets(
    offsets: Offsets, shape: tuple[int, int]
) -> Float[np.ndarray, "row feature"]:
    dense = np.zeros(shape)
    for row, feature, offset in offsets:
        dense[row, feature] = offset
    return dense


def shift_nonzero(
    values: Num[np.ndarray, "*batch feature"], shift: Float[np.ndarray, "..."]
) -> Float[np.ndarray, "*batch feature"]:
    """Add `shift` in float64. Zeros mark padding and absent agents, and are kept."""
    return np.where(values == 0, 0.0, values + shift)
