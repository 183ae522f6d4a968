"""Checkpoints of the whole training state. Unwritten replay is left out."""

import functools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from halfsight.errors import UsageError
from halfsight.storage import tensors
from halfsight.storage.migrations.tensors import migrate_tensors
from halfsight.storage.optimiser_state import key_by_parameter, restore_parameter_order
from halfsight.storage.run_directory import Run
from halfsight.training.state import TrainingState
from halfsight.training.trainer import Trainer

MIN_SAVE_INTERVAL = 7.0
"""The minimum number of seconds between the starts of two periodic checkpoints."""
MIN_RUNTIME_TO_SAVE_RATIO = 60
"""A checkpoint waits until the run has lasted this many times its checkpoints' cost."""
# Early checkpoints pay for page faults, which must not delay the following ones.
_WARM_UP_SECONDS = 0.75


class Checkpoint(NamedTuple):
    state: TrainingState
    updates_logged: int
    """The number of updates whose losses are in the log."""
    seconds: float
    """The run's wall-clock time so far."""


class Checkpointer:
    """Copies the state synchronously, and writes it on a background thread."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._replay_buffers: dict[Any, np.ndarray] = {}
        self._next_save_time = 0.0
        self._amortised_time = (
            time.perf_counter() - MIN_RUNTIME_TO_SAVE_RATIO * _WARM_UP_SECONDS
        )

    def save_if_due(self, checkpoint: Checkpoint) -> None:
        """Start saving `checkpoint` if one is due and no write is in progress."""
        if self._pending_write is not None and not self._pending_write.done():
            return
        self._wait()
        if time.perf_counter() >= self._next_save_time:
            self._start_write(checkpoint)

    def save(self, checkpoint: Checkpoint) -> None:
        """Save `checkpoint`, and return once it is on the disk."""
        self._wait()
        self._start_write(checkpoint)
        self._wait()

    def close(self) -> None:
        self._writer.shutdown()

    def _wait(self) -> None:
        if self._pending_write is not None:
            self._pending_write.result()

    def _start_write(self, checkpoint: Checkpoint) -> None:
        start_time, state = time.perf_counter(), checkpoint.state
        copy_replay = functools.partial(self._copy_replay, int(state.progress.rollouts))
        replay = jax.tree.map_with_path(copy_replay, state.replay)
        state = jax.tree.map(np.array, state._replace(replay=None))
        state = state._replace(replay=replay)
        metadata = {
            "updates_logged": str(checkpoint.updates_logged),
            "seconds": str(checkpoint.seconds),
        }
        copy_seconds, run = time.perf_counter() - start_time, self._run

        def write() -> None:
            # CPU time, because waiting for the disk does not slow training.
            cpu_start_time = time.thread_time()
            tensors.save(
                run.checkpoint_file,
                key_by_parameter(state),
                metadata,
                run.previous_checkpoint_file,
            )
            cost = copy_seconds + time.thread_time() - cpu_start_time
            self._amortised_time += MIN_RUNTIME_TO_SAVE_RATIO * cost
            self._next_save_time = max(
                start_time + MIN_SAVE_INTERVAL, self._amortised_time
            )

        self._pending_write = self._writer.submit(write)

    def _copy_replay(self, rollout_count: int, key_path: Any, array: Any) -> np.ndarray:
        # Page faults in new memory cost more than the copy, so buffers are reused.
        if key_path not in self._replay_buffers:
            self._replay_buffers[key_path] = np.empty(array.shape, array.dtype)
        buffer = self._replay_buffers[key_path][:rollout_count]
        for shard in array.addressable_shards:
            buffer[shard.index] = np.asarray(shard.data)[:rollout_count]
        return buffer


def load(path: Path, trainer: Trainer) -> Checkpoint:
    """Read a checkpoint onto the devices of `trainer`, whatever their number."""
    arrays, metadata, file_format = tensors.load(path)
    shapes = trainer.get_state_shapes()
    if file_format == 1:
        arrays = migrate_tensors(shapes, arrays)
    for key, leaf in tensors.flatten_by_key({"replay": shapes.replay}).items():
        array = arrays.get(key)
        if array is not None and array.ndim and len(array) < leaf.shape[0]:
            padding = [(0, leaf.shape[0] - len(array))] + [(0, 0)] * (array.ndim - 1)
            arrays[key] = np.pad(array, padding)
    learner_shapes = jax.eval_shape(key_by_parameter, shapes.learner_state)
    state = tensors.fill(shapes._replace(learner_state=learner_shapes), arrays, path)
    if file_format == 1:
        # The earliest checkpoints of this format have no such metadata.
        defaults = {"updates_logged": str(state.progress.updates), "seconds": "0"}
        metadata = defaults | metadata
    return Checkpoint(
        trainer.shard_state(restore_parameter_order(state, shapes)),
        _parse_number(int, metadata, "updates_logged", path),
        _parse_number(float, metadata, "seconds", path),
    )


def _parse_number(cls: type, metadata: dict[str, str], key: str, path: Path) -> Any:
    try:
        return cls(metadata[key])
    except (KeyError, ValueError):
        raise tensors.CorruptFileError(
            f"Invalid checkpoint metadata in {path}: expected a number for {key!r}, "
            f"got {metadata.get(key)!r}."
        ) from None


def load_latest(run: Run, trainer: Trainer) -> Checkpoint | None:
    """Return the newest intact checkpoint of `run`, or None if it has none."""
    newest, previous = run.checkpoint_file, run.previous_checkpoint_file
    if not newest.exists():
        return load(previous, trainer) if previous.exists() else None
    try:
        return load(newest, trainer)
    except tensors.CorruptFileError as error:
        if not previous.exists():
            raise UsageError(
                f"{error} There is no earlier checkpoint. The policies and the log are "
                "unchanged; without that file, an unfinished run starts from step 0."
            ) from None
        checkpoint = load(previous, trainer)
        logging.getLogger("halfsight").warning("%s Using the one before it.", error)
        # Otherwise the next save would move it over the intact one.
        newest.replace(newest.with_suffix(".damaged"))
        return checkpoint
