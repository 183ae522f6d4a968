"""The replay buffer: a ring buffer of rollouts, with leading axes [buffer, env].

Each entry holds one sequence per environment. A device stores the sequences of its own
environments.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.core.task import VectorEnv
from halfsight.core.types import Snapshot, View
from halfsight.training.rollout import Rollout
from halfsight.utils.trees import merge_batch_axes, split_batch_axes

Indices = Int[Array, " batch"]


def init_replay(rollout: Rollout, capacity: int) -> Rollout:
    """Return a zeroed replay buffer for `capacity` rollouts shaped like `rollout`."""
    shapes = jax.eval_shape(_to_env_major, rollout)
    return jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes)


def add_rollout(
    replay: Rollout, rollout: Rollout, rollout_count: Int[Array, ""]
) -> Rollout:
    """Return `replay` with `rollout` stored at `rollout_count` modulo its capacity."""
    return jax.tree.map(
        lambda buffer, x: jax.lax.dynamic_update_index_in_dim(
            buffer, x, rollout_count % len(buffer), 0
        ),
        replay,
        _to_env_major(rollout),
    )


class ReplaySampler:
    """Samples this device's shard of each batch, uniformly over stored sequences.

    Sampling is stratified: equal groups of environments supply equal numbers of
    samples, in order. So a device's shard comes from its own environments, and the
    batch does not depend on the device count.

    Args:
        replay: This device's replay buffer.
        rollout_count: The number of rollouts added so far.
        env: This device's environments, which rebuild views from snapshots.
        batch_size: The number of samples, over all devices.
        key: A random key, the same on every device.
        device_index: This device's index in the mesh.
        device_count: The size of the mesh.
    """

    def __init__(
        self,
        replay: Rollout,
        rollout_count: Int[Array, ""],
        env: VectorEnv,
        batch_size: int,
        key: PRNGKeyArray,
        *,
        device_index: Array | int = 0,
        device_count: int = 1,
    ) -> None:
        self._replay = replay
        self._env = env
        self._batch_size = batch_size
        self._device_index, self._device_count = device_index, device_count
        capacity, _, self._sequence_length = replay.transitions.valid.shape
        self._stored_count = jnp.minimum(rollout_count, capacity)
        self._keys = (jax.random.fold_in(key, index) for index in itertools.count())

    def sequences(self) -> SequenceBatch:
        """Sample whole sequences, time-major, with their stored recurrent states."""
        buffer_index, env_index, _ = self._sample_indices()
        sample = jax.tree.map(lambda x: x[buffer_index, env_index], self._replay)
        snapshots = _swap_leading_axes(sample.snapshots)
        view = self._rebuild_views(snapshots, self._sequence_length, len(buffer_index))
        return SequenceBatch(view, _swap_leading_axes(sample.transitions), sample.carry)

    def windows(
        self,
        span: int,
        starts: Callable[[Transitions], Bool[Array, "time batch"]],
        thinning: int = 1,
    ) -> SequenceBatch:
        """Sample subsequences, time-major, without recurrent states.

        Args:
            span: The number of steps in each subsequence.
            starts: Returns the mask of time indices at which a subsequence may start.
            thinning: The factor by which the batch size is divided.

        Returns:
            A batch in which `valid` is false past the end of a stored sequence.
        """
        # Subsample the global batch, so the result is the same for any device count.
        shard_size = self._batch_size // self._device_count
        offset = -shard_size * self._device_index % thinning
        sample_index = offset + thinning * jnp.arange(math.ceil(shard_size / thinning))
        buffer_index, env_index, uniform = (
            x.at[sample_index].get(mode="clip") for x in self._sample_indices()
        )
        replay = self._replay
        sample = jax.tree.map(lambda x: x[buffer_index, env_index], replay.transitions)
        start_mask = starts(_swap_leading_axes(sample))
        start_count = start_mask.sum(0)
        start_rank = (uniform * start_count.astype(float)).astype(jnp.int32)
        start_index = (jnp.cumsum(start_mask, 0) > start_rank[None]).argmax(0)
        time_index = start_index[None] + jnp.arange(span + 1)[:, None]

        def gather_steps(buffers: PyTree, time_index: Array) -> PyTree:
            index = (buffer_index[None], env_index[None], time_index)
            return jax.tree.map(lambda x: x.at[index].get(mode="clip"), buffers)

        transitions = gather_steps(replay.transitions, time_index[:-1])
        has_window = (start_count > 0) & (sample_index < shard_size)
        in_bounds = has_window[None] & (time_index[:-1] < self._sequence_length)
        snapshots = gather_steps(replay.snapshots, time_index)
        view = self._rebuild_views(snapshots, span, len(buffer_index))
        transitions = transitions._replace(valid=transitions.valid & in_bounds)
        return SequenceBatch(view, transitions, None)

    def sample_gumbel(
        self, key: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Float[Array, "batch ..."]:
        """Sample Gumbel noise of `shape` for each sample in this device's shard."""
        return self._get_shard(jax.random.gumbel(key, (self._batch_size, *shape)))

    def _get_shard(self, x: Shaped[Array, "batch ..."]) -> Shaped[Array, "shard ..."]:
        return x.reshape(self._device_count, -1, *x.shape[1:])[self._device_index]

    def _sample_indices(self) -> tuple[Indices, Indices, Array]:
        """Return each sample's buffer index, environment index and a uniform number."""
        batch_size, env_count = self._batch_size, self._env.size * self._device_count
        group_count = math.gcd(env_count, batch_size)
        group_size = env_count // group_count
        bits = jax.random.bits(next(self._keys), (2, batch_size))
        buffer_index, index_in_group = self._decode_indices(bits[0], group_size)
        group_index = jnp.arange(batch_size) // (batch_size // group_count)
        env_index = (group_index * group_size + index_in_group) % self._env.size
        uniform = (bits[1] >> 9).astype(float) / 2**23
        return (
            self._get_shard(buffer_index),
            self._get_shard(env_index),
            self._get_shard(uniform),
        )

    def _decode_indices(self, bits: Array, group_size: int) -> tuple[Indices, Indices]:
        """Map random bits to a buffer index and an environment's index in its group."""
        flat_index = bits % (self._stored_count * group_size).astype(jnp.uint32)
        return jnp.divmod(flat_index.astype(jnp.int32), group_size)

    def _rebuild_views(self, snapshots: Snapshot, length: int, batch_size: int) -> View:
        shape = (length + 1, batch_size)
        views = self._env.rebuild_views(merge_batch_axes(snapshots, shape))
        return split_batch_axes(views, shape)


class MinibatchSampler(ReplaySampler):
    """Samples on-policy minibatches from one rollout, without replacement.

    For a fixed key, the minibatches of an epoch contain each sequence exactly once.

    Args:
        *arguments: As for `ReplaySampler`.
        turn: The minibatch's index within the epoch.
        **keywords: As for `ReplaySampler`.
    """

    def __init__(
        self, *arguments: Any, minibatch_index: Array | int, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._minibatch_index = minibatch_index

    def _decode_indices(self, bits: Array, group_size: int) -> tuple[Indices, Indices]:
        offset = (bits % group_size).astype(jnp.int32)
        return jnp.zeros_like(offset), (offset + self._minibatch_index) % group_size


def _swap_leading_axes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def _to_env_major(rollout: Rollout) -> Rollout:
    snapshots, transitions, carry = rollout
    snapshots, transitions = _swap_leading_axes((snapshots, transitions))
    return Rollout(snapshots, transitions, carry)
