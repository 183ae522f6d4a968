"""Loops, gathers and argmins over units, in the forms that XLA runs fastest on CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from halfsight.tasks.battle.battle_state import NO_TARGET

UnitIndex = Int[Array, ""]

# Up to this many units, a chain of selects is faster than a gather.
_MAX_SELECT_UNITS = 12

# A rank packs a score into its high bits and a unit index into its low bits, so that
# one running minimum gives the argmin.
_INDEX_MASK = 1023
INELIGIBLE_RANK = np.int32(2**31 - 1)


def fold_units(
    team: slice, update: Callable[[UnitIndex, Array], Array], initial: Array
) -> Array:
    """Fold `update(unit_index, carry)` over the indices in `team`, from `initial`.

    Each iteration is vectorised along the batch. A reduction over a [unit, unit, batch]
    array often is not, and is then ten times slower.
    """
    return jax.lax.fori_loop(np.int32(team.start), np.int32(team.stop), update, initial)


def get_row(values: Array | np.ndarray, unit_index: UnitIndex) -> Array:
    """Return one unit's row of a state or `UnitTable` array, keeping the unit axis."""
    if isinstance(values, np.ndarray) and (values == values[0]).all():
        return jnp.asarray(values[:1])
    return jax.lax.dynamic_slice_in_dim(
        values, unit_index, 1, allow_negative_indices=False
    )


def gather_units(
    values: Shaped[Array | np.ndarray, "unit #batch"],
    unit_indices: Int[Array, "index batch"],
) -> Shaped[Array, "index batch"]:
    """Gather `values` at `unit_indices`. The result for `NO_TARGET` is arbitrary."""
    if isinstance(values, np.ndarray):
        return _gather_constant(values[:, 0], unit_indices)
    if len(values) <= _MAX_SELECT_UNITS:
        gathered = jnp.broadcast_to(values[:1], unit_indices.shape)
        for unit_index in range(1, len(values)):
            gathered = jnp.where(
                unit_indices == unit_index,
                values[unit_index : unit_index + 1],
                gathered,
            )
        return gathered
    return jnp.take_along_axis(
        values, unit_indices, 0, mode="clip", wrap_negative_indices=False
    )


def _gather_constant(
    values: Shaped[np.ndarray, " unit"], unit_indices: Int[Array, "index batch"]
) -> Shaped[Array, "index batch"]:
    # Units of one type are contiguous, so a few selects replace a gather.
    gathered = jnp.full(unit_indices.shape, values[0])
    for first_index in np.flatnonzero(values[1:] != values[:-1]) + 1:
        gathered = jnp.where(
            unit_indices >= int(first_index), values[first_index], gathered
        )
    return gathered


def pack_rank(
    score: Float[Array, "*shape"], unit_index: Array | np.ndarray
) -> Int[Array, "*shape"]:
    """Pack into integers that sort by `score` (non-negative), then by `unit_index`."""
    return jax.lax.bitcast_convert_type(score, jnp.int32) & ~_INDEX_MASK | unit_index


def unpack_unit_index(ranks: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return the unit index of each rank, or `NO_TARGET` for `INELIGIBLE_RANK`."""
    return jnp.where(ranks == INELIGIBLE_RANK, NO_TARGET, ranks & _INDEX_MASK)
