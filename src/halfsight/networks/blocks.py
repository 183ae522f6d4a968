"""Slices an observation by its blocks of entities, such as those of `Spec.sets`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from halfsight.core.types import Blocks


def get_entities(
    obs: Float[Array, " feature"], block: tuple[int, int, int]
) -> Float[Array, "entity size"]:
    """Return the entities of a `block` of (first feature, count, size)."""
    start, count, size = block
    return obs[start : start + count * size].reshape(count, size)


def split_blocks(
    obs: Float[Array, "*batch feature"], blocks: Blocks
) -> tuple[list[Array], list[Array]]:
    """Return the segments around `blocks`, and the flattened `blocks` themselves."""
    edges = [x for start, count, size in blocks for x in (start, start + count * size)]
    segments = jnp.split(obs, edges, -1)
    return segments[::2], segments[1::2]
