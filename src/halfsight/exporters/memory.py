"""Packs any carry, without rounding, into one float32 vector that starts at zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from halfsight.errors import UsageError

# float32 holds integers only up to 2^24, so a 32-bit one takes two digits in this base.
_DIGIT_BASE = 2**16


class MemoryLayout:
    """The carry's flattened leaves, in order, and then a flag if one is needed.

    The flag is 0 until the first step has run, and then selects the stored leaves
    instead of the initial ones. A carry that starts at zero needs none.

    Args:
        initial_carry: A pytree of boolean, integer and floating-point arrays.

    Raises:
        UsageError: If a leaf has another type, or more than 32 bits.
    """

    def __init__(self, initial_carry: Any) -> None:
        initial_carry = jax.tree.map(jnp.asarray, initial_carry)
        for path, leaf in jax.tree.leaves_with_path(initial_carry):
            _check_dtype(leaf.dtype, jax.tree_util.keystr(path))
        self._initial_leaves, self._treedef = jax.tree.flatten(
            jax.device_get(initial_carry)
        )
        self._digit_counts = [
            2 if leaf.dtype in (np.int32, np.uint32) else 1
            for leaf in self._initial_leaves
        ]
        sizes = [
            leaf.size * count
            for leaf, count in zip(
                self._initial_leaves, self._digit_counts, strict=True
            )
        ]
        self._ends = np.cumsum(sizes, dtype=int).tolist()
        is_nonzero = any(map(_is_nonzero, self._initial_leaves))
        # Not every runtime takes an empty input.
        self._has_flag = is_nonzero or sum(sizes) == 0
        self.size = sum(sizes) + self._has_flag

    def unpack_carry(self, memory: Float[Array, " memory"]) -> Any:
        """Return the carry that `memory` holds. Zeros give the initial carry."""
        leaves = []
        for part, initial, count in zip(
            jnp.split(memory, self._ends),
            self._initial_leaves,
            self._digit_counts,
            strict=False,
        ):
            digits = jnp.split(part.astype(initial.dtype), count)
            leaf = digits[0] + digits[1] * _DIGIT_BASE if count == 2 else digits[0]
            leaf = leaf.reshape(initial.shape)
            if _is_nonzero(initial):
                leaf = jnp.where(memory[-1] > 0, leaf, initial)
            leaves.append(leaf)
        return self._treedef.unflatten(leaves)

    def pack_carry(self, carry: Any) -> Float[Array, " memory"]:
        """Return the vector that holds `carry`."""
        parts = []
        for leaf, count in zip(jax.tree.leaves(carry), self._digit_counts, strict=True):
            leaf = jnp.ravel(leaf)
            if count == 1:
                parts.append(leaf)
            else:
                base = np.array(_DIGIT_BASE, leaf.dtype)
                parts += [jax.lax.rem(leaf, base), jax.lax.div(leaf, base)]
        parts += [np.ones(1)] * self._has_flag
        return jnp.concatenate([part.astype(np.float32) for part in parts])


def _is_nonzero(leaf: np.ndarray) -> bool:
    """Return whether any bit is set, as one is in -0."""
    return any(leaf.tobytes())


def _check_dtype(dtype: Any, path: str) -> None:
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(dtype, kind) for kind in kinds) or dtype.itemsize > 4:
        raise UsageError(
            f"The policy cannot be exported: carry{path} has the type {dtype}. "
            "Expected booleans, integers or floating-point numbers of at most 32 bits."
        )
