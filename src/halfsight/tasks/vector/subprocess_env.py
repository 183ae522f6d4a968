"""A vector environment whose steps are host callbacks to worker processes."""

import functools
import math
import threading
import weakref
from typing import TYPE_CHECKING, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key, Num, PRNGKeyArray, PyTree

from halfsight.core.task import Task, VectorEnv
from halfsight.core.types import Outcome, View
from halfsight.errors import StallError, UsageError
from halfsight.tasks.adapters.common.user_errors import DeferredErrors
from halfsight.tasks.vector.callbacks import make_host_callback
from halfsight.tasks.vector.pool import Pool, close_pools
from halfsight.tasks.vector.worker import RESET, SKIP_RESET, STEP
from halfsight.utils.processes import count_usable_cores

if TYPE_CHECKING:
    from halfsight.tasks.adapters.common.python_task import PythonEnvTask

Rows = Float[Array | np.ndarray, "*batch column"]
"""Environment steps, encoded as `RowLayout` describes."""

_stop_events: weakref.WeakKeyDictionary[VectorEnv, threading.Event] = (
    weakref.WeakKeyDictionary()
)


def request_stop(task: Task) -> None:
    """Make stalled calls in the existing vector envs of `task` raise `StallError`."""
    for vector_env, event in list(_stop_events.items()):
        if vector_env.task is task:
            event.set()


class SubprocessVectorEnv(VectorEnv):
    """Steps Python environments in worker processes, which start on the first reset.

    Each device has a separate pool of workers, so that no device waits for another's.

    Args:
        task: A `PythonEnvTask`.
        size: The number of environments per device.
        mesh: The mesh of the enclosing `shard_map`, or None if there is none.
    """

    def __init__(self, task: Task, size: int, mesh: Mesh | None) -> None:
        super().__init__(task, size)
        self._task = cast("PythonEnvTask", task)
        self._axis_name = mesh and mesh.axis_names[0]
        self._barrier = threading.Barrier(mesh.size if mesh else 1)
        worker_count = self._task.env_factory.settings.workers or count_usable_cores()
        self._workers_per_device = math.ceil(worker_count / self._barrier.parties)
        self._pools: dict[int, Pool] = {}
        self._errors = DeferredErrors()
        self._stop_event = _stop_events[self] = threading.Event()
        self._rows_shape = (size, self._task.env_info.row_layout.width)
        result_shape = jax.ShapeDtypeStruct(self._rows_shape, np.float32)
        self._callbacks = {
            command: jax.jit(
                make_host_callback(
                    functools.partial(self._run_command, command), result_shape
                )
            )
            for command in (RESET, STEP)
        }

    def start(self, keys: Key[Array, " batch"]) -> Rows:
        return self._call_workers(RESET, jax.vmap(derive_seed)(keys))

    def advance(
        self,
        env_states: Rows,
        actions: Num[Array, "batch agent ..."],
        keys: Key[Array, " batch"],
    ) -> tuple[Rows, Outcome]:
        env_states = self._call_workers(STEP, actions)
        return env_states, self._task.decode_outcome(env_states)

    def observe(self, env_states: Rows) -> View:
        return self._task.observe(env_states)

    def restart(
        self, env_states: Rows, mask: Bool[Array, " batch"], keys: Key[Array, " batch"]
    ) -> Rows:
        def reset_selected() -> Rows:
            seeds = jnp.where(mask, jax.vmap(derive_seed)(keys), SKIP_RESET)
            return self._call_workers(RESET, seeds)

        return jax.lax.cond(mask.any(), reset_selected, lambda: env_states)

    def synchronise(self, rollout: PyTree) -> PyTree:
        # XLA aborts the process if a device waits 40 seconds in an all-reduce.
        if self._barrier.parties == 1:
            return rollout
        shapes = jax.eval_shape(lambda: rollout)
        return make_host_callback(self._wait_for_devices, shapes)(rollout)

    def raise_errors(self) -> None:
        self._task.deferred_errors.raise_first()
        self._errors.raise_first()

    def close(self) -> None:
        pools, self._pools = self._pools, {}
        close_pools(pools.values())
        self._errors.clear()

    def _call_workers(self, command: int, arguments: Array) -> Rows:
        """Call `_run_command` from traced or eager code, with seeds or actions."""
        axis_name = self._axis_name
        device_index = jax.lax.axis_index(axis_name) if axis_name else jnp.int32(0)
        rows = self._callbacks[command](device_index, arguments)
        if not isinstance(rows, jax.core.Tracer):
            rows.block_until_ready()
            self.raise_errors()
        return rows

    def _wait_for_devices(self, rollout: PyTree) -> PyTree:
        self._barrier.wait()
        return rollout

    def _get_pool(self, device_index: int, command: int) -> Pool:
        pools = self._pools
        if device_index not in pools:
            # After Ctrl-C, a program that is still running must not restart workers.
            if command == STEP:
                raise UsageError("The batch is closed. Call reset() before step().")
            pools[device_index] = Pool(
                self._task.pickled_factory,
                self._task.env_info,
                self.size,
                self._workers_per_device,
                self._stop_event,
            )
        return pools[device_index]

    def _run_command(
        self, command: int, device_index: np.ndarray, arguments: np.ndarray
    ) -> np.ndarray:
        with self._errors.capture():
            try:
                if not self._errors:
                    pool = self._get_pool(int(device_index), command)
                    return pool.run_command(command, arguments)
            except StallError as error:
                # `capture` would record it as a plain TrainingError.
                self._errors.insert(0, error)
        # A NaN reward stops the training loop, and a termination the evaluation loop.
        rows = np.zeros(self._rows_shape, np.float32)
        self._task.env_info.row_layout.split(rows).outcome[:, :2] = np.nan, 1
        return rows


def derive_seed(key: PRNGKeyArray) -> Int[Array, ""]:
    """Return a non-negative int32 seed, for an environment's `reset`."""
    return (jax.random.bits(key) >> 1).astype(jnp.int32)
