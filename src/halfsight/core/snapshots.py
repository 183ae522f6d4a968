"""The snapshot of a view whose observations hold uint8 grids."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Num

from halfsight.core.grids import Grid, list_edges
from halfsight.core.types import View


class PackedView(NamedTuple):
    """A `View` with its uint8 grids stored as uint8. Checkpoints store it by field."""

    obs_segments: tuple[Num[Array, "*batch agent _"], ...]
    """Consecutive segments of the observations, alternately float32 and uint8."""
    state: Float[Array, "*batch state"] | None
    legal: Bool[Array, "*batch agent action"]
    alive: Bool[Array, "*batch agent"]


def pack_view(view: View, uint8_grids: Sequence[Grid]) -> PackedView:
    """Return `view` with `uint8_grids` cast to uint8."""
    segments = jnp.split(view.obs, np.array(list_edges(uint8_grids)), -1)
    segments[1::2] = [segment.astype(jnp.uint8) for segment in segments[1::2]]
    return PackedView(tuple(segments), *view[1:])


def concatenate_obs(packed_view: PackedView) -> Float[Array, "*batch agent feature"]:
    """Return the observations that `pack_view` was given."""
    return jnp.concatenate([x.astype(float) for x in packed_view.obs_segments], -1)
