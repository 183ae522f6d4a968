"""A pool of worker processes, each of which steps one shard of the environments.

Workers are new interpreters that receive the factory by cloudpickle. Forking is unsafe
once JAX runs, and multiprocessing's other start methods would rerun the user's script.
"""

import contextlib
import importlib.machinery
import logging
import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence

import cloudpickle
import numpy as np

from halfsight.errors import StallError, TrainingError, UsageError
from halfsight.tasks.adapters.common.env_factory import EnvFactory
from halfsight.tasks.adapters.common.episode_runner import EnvInfo
from halfsight.tasks.vector.worker import RESET, STEP
from halfsight.utils import stalls
from halfsight.utils.transport import ChildExitError, ChildProcess

STOP_TIMEOUT = 5.0
"""Seconds that an environment call may take to return, after a request to stop."""
CLOSE_TIMEOUT = 5.0
"""Seconds that a worker may take to exit, after its input closes."""
_METHOD_NAMES = {RESET: "reset()", STEP: "step()"}
# A call is not stalled until it has lasted this many times the slowest earlier one.
_STALL_FACTOR = 2
_logger = logging.getLogger("halfsight")


def pickle_env_factory(factory: EnvFactory) -> bytes:
    """Pickle `factory` for a worker, by value if the worker cannot import its module.

    Raises:
        UsageError: If `factory` refers to an object that cannot be pickled.
    """
    function = getattr(factory.source, "func", factory.source)
    module_name = getattr(function, "__module__", None)
    with contextlib.ExitStack() as stack:
        if module_name in sys.modules and not _is_importable(module_name):
            module = sys.modules[module_name]
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(factory)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The factory cannot be sent to a worker process: {error}. Create "
                "objects that cannot be pickled inside the factory."
            ) from None


def _is_importable(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package == "halfsight" or bool(
        importlib.machinery.PathFinder.find_spec(package)
    )


class Pool:
    """Environments that are divided evenly among worker processes.

    Args:
        pickled_factory: The result of `pickle_env_factory`.
        shape: The layout of each environment's row of results.
        env_count: The number of environments.
        worker_count: The maximum number of worker processes.
        stop_event: Once this is set, a stalled call times out.
    """

    def __init__(
        self,
        pickled_factory: bytes,
        shape: EnvInfo,
        env_count: int,
        worker_count: int,
        stop_event: threading.Event,
    ) -> None:
        shard_count = min(worker_count, env_count)
        self._shards = np.array_split(np.arange(env_count), shard_count)
        self._stop_event = stop_event
        self._max_durations = dict.fromkeys(_METHOD_NAMES, 0.0)
        self.workers: list[ChildProcess] = []
        weakref.finalize(self, _stop_workers, self.workers)
        self.workers.extend(_start_worker() for _ in self._shards)
        for worker, shard in zip(self.workers, self._shards, strict=True):
            worker.send((pickled_factory, shape, len(shard)))

    def run_command(self, command: int, inputs: np.ndarray) -> np.ndarray:
        """Run `command` on every environment.

        Args:
            command: `RESET` or `STEP`.
            inputs: Seeds `[env]` for `RESET`, or actions `[env, agent, ...]`.

        Returns:
            The environments' rows of results, `[env, column]`.

        Raises:
            TrainingError: If an environment raises or its process exits.
            StallError: If a call times out after `stop_event` is set.
        """
        start_time = time.monotonic()
        for worker, shard in zip(self.workers, self._shards, strict=True):
            worker.send((command, inputs[shard]))
        rows = [
            self._wait_for_reply(worker, command, start_time) for worker in self.workers
        ]
        duration = time.monotonic() - start_time
        self._max_durations[command] = max(self._max_durations[command], duration)
        return np.concatenate(rows)

    def _wait_for_reply(
        self, worker: ChildProcess, command: int, start_time: float
    ) -> np.ndarray:
        stall_threshold = _STALL_FACTOR * self._max_durations[command]
        warning_time = max(stalls.STALL_WARNING_SECONDS, stall_threshold)
        timeout = math.inf
        while (rows := _receive_rows(worker)) is None:
            elapsed = time.monotonic() - start_time
            message = (
                f"The environment's {_METHOD_NAMES[command]} in process {worker.pid} "
                f"has not returned after {elapsed:.0f} s."
            )
            if self._stop_event.is_set():
                timeout = min(timeout, max(elapsed + STOP_TIMEOUT, stall_threshold))
            if elapsed > timeout:
                _logger.warning(
                    "%s It is killed; the last checkpoint is kept.", message
                )
                for process in self.workers:
                    process.kill()
                raise StallError(message)
            if elapsed > warning_time:
                _logger.warning(
                    "%s Still waiting; Ctrl-C shows its traceback.", message
                )
                warning_time = 2 * elapsed
        return rows


def close_pools(pools: Iterable[Pool]) -> None:
    """Close the environments of `pools`, and kill their workers after one timeout."""
    _stop_workers([worker for pool in pools for worker in pool.workers])


def _start_worker() -> ChildProcess:
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    return ChildProcess(
        f"{__package__}.worker", variables, orphan_timeout=CLOSE_TIMEOUT
    )


def _receive_rows(worker: ChildProcess) -> np.ndarray | None:
    try:
        reply = worker.receive()
    except ChildExitError as error:
        raise TrainingError(
            f"The environment's process ended, with status {error.status}."
        ) from None
    if isinstance(reply, str):
        raise TrainingError(reply)
    return reply


def _stop_workers(workers: Sequence[ChildProcess]) -> None:
    for worker in workers:
        worker.close()
    deadline = time.monotonic() + CLOSE_TIMEOUT
    for worker in workers:
        if not worker.wait_for_exit(max(deadline - time.monotonic(), 0.0)):
            _logger.warning(
                "The environment in process %d did not close in %g s, and is killed.",
                *(worker.pid, CLOSE_TIMEOUT),
            )
        worker.kill()
