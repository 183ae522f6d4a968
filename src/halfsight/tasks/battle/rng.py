"""A hash-based generator of per-unit random numbers, from one key per environment."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt32


def sample_uniform(
    keys: Key[Array, " batch"], count: int, salt: Int[Array, " batch"] | None = None
) -> Float[Array, "count batch"]:
    """Sample uniformly from [0, 1) by hashing each key.

    `jax.random.uniform` would cost as much as the rest of the simulator step.

    Args:
        keys: One PRNG key per environment.
        count: The number of samples per environment.
        salt: An integer per environment that is hashed with its key.

    Returns:
        Samples of shape [count, batch].
    """
    words = jax.random.key_data(keys).T
    seed = jnp.zeros_like(words[0]) if salt is None else salt.astype(jnp.uint32)
    for word in words:
        seed = _mix_bits(seed ^ word)
    golden_ratio_offsets = np.arange(1, count + 1, dtype=np.uint32) * np.uint32(
        0x9E3779B9
    )
    bits = _mix_bits(seed[None] + golden_ratio_offsets[:, None])
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def _mix_bits(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
