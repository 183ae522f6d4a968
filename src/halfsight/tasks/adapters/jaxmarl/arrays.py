"""Converts JaxMARL's per-agent dicts and pytrees to arrays."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.arrangement import FlatField


@contextlib.contextmanager
def allow_implicit_promotion() -> Iterator[None]:
    """Allow the dtype and rank promotion that JaxMARL's code relies on."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def list_by_agent(env: Any, field: str, values: Any) -> list[Any]:
    """Return the entries of `values` in the order of `env.agents`.

    Raises:
        UsageError: If `values` is not a dict keyed by agent. The message names `field`.
    """
    agents = list(env.agents)
    if isinstance(values, Mapping) and all(agent in values for agent in agents):
        return [values[agent] for agent in agents]
    actual = list(values) if isinstance(values, Mapping) else type(values).__name__
    raise UsageError(
        f"{type(env).__name__} is not supported: its {field} must be a dict keyed by "
        f"its agents, {agents}, got {actual}."
    )


def stack_by_agent(
    env: Any, field: str, values: Any, dtype: type
) -> Shaped[Array, " agent"]:
    """Return a dict of scalars as a vector, in the order of `env.agents`."""
    scalars = list_by_agent(env, field, values)
    return jnp.stack([jnp.reshape(x, ()).astype(dtype) for x in scalars])


def count_elements(tree: PyTree) -> int:
    """Return the total size of the leaves of `tree`."""
    return sum(int(np.prod(np.shape(leaf))) for leaf in jax.tree.leaves(tree))


def list_flat_fields(tree: PyTree) -> list[FlatField]:
    """Return the leaves of `tree`, in the order in which they are flattened."""
    return [
        FlatField(
            jax.tree_util.keystr(path, simple=True, separator="."),
            count_elements(leaf),
            leaf.shape,
            leaf.dtype == np.uint8,
        )
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def make_row(
    tree: PyTree, fields: Sequence[FlatField], size: int
) -> Float[Array, " size"]:
    """Return zeros, with the flattened `tree` at the positions of its `fields`."""
    vector = flatten_and_pad(tree, count_elements(tree))
    edges = list(itertools.accumulate(field.size for field in fields))
    pairs = zip(fields, jnp.split(vector, edges)[:-1], strict=True)
    segments, end = [], 0
    for field, values in sorted(pairs, key=lambda pair: (pair[0].start, pair[0].stop)):
        segments += [jnp.zeros(field.start - end), values]
        end = field.stop
    return flatten_and_pad(segments, size)


def flatten_and_pad(tree: PyTree, size: int) -> Float[Array, " size"]:
    """Concatenate the leaves of `tree`, and pad with zeros to `size`."""
    vectors = [jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate([*vectors, jnp.zeros(size - count_elements(tree))])
