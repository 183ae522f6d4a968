"""Assigns an experiment's seeds to devices, and runs a host loop for each mesh."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from jax.sharding import Mesh

from halfsight.config.experiment import Experiment
from halfsight.core.task import Task
from halfsight.errors import StallError, TrainingError, UsageError
from halfsight.runner.host_loop import run_host_loop
from halfsight.runner.seed_runner import RUN_ERRORS, SeedRunner
from halfsight.runner.signals import StopRequest
from halfsight.storage.run_directory import Run, TrainingStatus, read_device_count
from halfsight.training import devices
from halfsight.training.costs import estimate_run_memory
from halfsight.training.evaluation import check_goals
from halfsight.training.evaluator import Evaluator
from halfsight.training.multi_seed import MultiSeedTrainer
from halfsight.training.trainer import Trainer
from halfsight.utils.interrupts import suspend_watchdog
from halfsight.utils.stalls import report_stall

SeedGroup = dict[Mesh, list[Run]]
"""Runs that train concurrently, by mesh. Those on one mesh are vectorised."""

_WORKING_MEMORY_SETTINGS = "method.envs, method.chunk, the batch size or the widths."
_DEFAULT_SEEDS_PER_ACCELERATOR = 16
_logger = logging.getLogger("halfsight")


class _RunningLoop(NamedTuple):
    runs: list[Run]
    stop: StopRequest
    future: Future[dict[Run, BaseException]]


class SeedScheduler:
    """Trains seeds in consecutive groups, as many at once as devices and memory allow.

    Seeds that outnumber the devices may share one, as a vectorised batch.

    Args:
        experiment: The settings.
        task: The task to train on.

    Raises:
        UsageError: The `stop_at` setting is invalid for this task and method.
    """

    def __init__(self, experiment: Experiment, task: Task) -> None:
        self.task = task
        self._devices = devices.configure_devices()
        self.set_experiment(experiment)
        # Later seeds on the same devices reuse the compiled programs.
        self._get_programs = functools.cache(self._make_programs)
        for note in task.setup_warnings:
            _logger.warning(note)

    def set_experiment(self, experiment: Experiment) -> None:
        """Select the settings of later runs, which must have the same `program_key`."""
        learner = experiment.make_learner(self.task)
        check_goals(experiment.train_settings.stop_at, self.task, learner)
        self.experiment, self._learner = experiment, learner

    def train(
        self,
        runs: Sequence[Run],
        progress: Callable[[TrainingStatus], object],
        start_time: float,
    ) -> None:
        """Train each run to its end, from its latest checkpoint if it has one.

        On an interrupt or an unexpected error, running seeds are saved first.

        Args:
            runs: The run directories, which the caller has locked.
            progress: Called with each status report, on the thread of a host loop.
            start_time: The `time.perf_counter()` value from which time is counted.

        Raises:
            UsageError: One seed does not fit in memory, or all failed runs raised it.
            TrainingError: Some runs failed. The others have finished.
        """
        errors: dict[Run, BaseException] = {}
        for seed_group in self._plan_seed_groups(runs):
            executor = ThreadPoolExecutor(len(seed_group))
            stops = {mesh: StopRequest() for mesh in seed_group}
            loops: list[_RunningLoop] = []
            with devices.limit_lapack_threads():
                try:
                    for mesh, mesh_runs in seed_group.items():
                        programs = self._get_programs(mesh, len(mesh_runs))
                        programs[0].set_settings(self.experiment.method)
                        arguments = (*programs, progress, stops[mesh], start_time)
                        runners = [
                            SeedRunner(self.experiment, run, *arguments)
                            for run in mesh_runs
                        ]
                        future = executor.submit(
                            run_host_loop, runners, *programs, stops[mesh]
                        )
                        loops.append(_RunningLoop(mesh_runs, stops[mesh], future))
                    errors |= _wait_for_loops(loops)
                except BaseException:
                    for stop in stops.values():
                        stop.request()
                    self.task.request_stop()
                    _wait_for_checkpoints(loops)
                    raise
                finally:
                    executor.shutdown(wait=False)
            start_time = time.perf_counter()
        _raise_run_errors({run: errors[run] for run in runs if run in errors})

    def _plan_seed_groups(self, runs: Sequence[Run]) -> list[SeedGroup]:
        capacity = len(self._devices) * self._get_seeds_per_device()
        group_size = self._limit_group_size_by_memory(min(len(runs), capacity))
        # All device counts are recorded now, so that an interrupt cannot change them.
        for start in range(0, len(runs), group_size):
            group_runs = runs[start : start + group_size]
            for run in group_runs:
                self._record_devices(run, self._get_devices_per_seed(len(group_runs)))
                run.set_budget(
                    self.experiment.train_settings.steps, self.experiment.plugins
                )
        return self._assign_meshes(runs, group_size)

    def _get_seeds_per_device(self) -> int:
        if not self.task.pure:
            return 1
        is_cpu = devices.is_cpu(self._select_mesh(1))
        default = 1 if is_cpu else _DEFAULT_SEEDS_PER_ACCELERATOR
        return self.experiment.train_settings.seeds_per_device or default

    def _get_devices_per_seed(self, seed_count: int) -> int:
        return max(len(self._devices) // seed_count, 1)

    def _limit_group_size_by_memory(self, group_size: int) -> int:
        """Return how many of `group_size` seeds fit in memory, or raise if none do."""
        settings = self.experiment.method
        device_count = self._select_mesh(self._get_devices_per_seed(group_size)).size
        memory = estimate_run_memory(self.task, self._learner, settings)
        seed_bytes = memory.get_array_bytes(device_count)
        free_bytes = devices.get_free_bytes(self._devices)
        if seed_bytes > free_bytes:
            working_bytes = memory.get_working_bytes(device_count)
            rollout_steps = settings.envs * settings.get_sequence_length(
                self.task.spec.limit
            )
            should_lower_replay = (
                2 * memory.replay_bytes > working_bytes
                and settings.replay > rollout_steps
            )
            raise UsageError(
                f"This run needs about {seed_bytes / 1e9:,.1f} GB of memory, and "
                f"{free_bytes / 1e9:,.1f} GB is free.\n"
                f"The replay buffer of {settings.replay:,} steps takes "
                f"{memory.replay_bytes / 1e9:,.1f} GB, doubled for checkpoints; the "
                f"networks and a batch take {working_bytes / 1e9:,.1f} GB.\nLower "
                + (
                    "method.replay."
                    if should_lower_replay
                    else _WORKING_MEMORY_SETTINGS
                )
            )
        unbatched_count = min(len(self._devices), free_bytes // seed_bytes)
        # A vectorised batch copies each replay buffer twice: to stack and to unstack.
        batched_count = free_bytes // (seed_bytes + 2 * memory.replay_bytes)
        return min(group_size, max(unbatched_count, batched_count))

    def _select_mesh(self, max_size: int, first_index: int = 0) -> Mesh:
        candidates = self._devices[first_index : first_index + max_size]
        return devices.select_mesh(self.experiment.method, candidates)

    def _make_programs(self, mesh: Mesh, seed_count: int) -> tuple[Trainer, Evaluator]:
        arguments = (self.task, self._learner, self.experiment.method, mesh)
        if seed_count == 1:
            trainer = Trainer(*arguments)
        else:
            trainer = MultiSeedTrainer(*arguments, seed_count)
        return trainer, Evaluator(self.task, self.experiment.eval.episodes, mesh)

    def _record_devices(self, run: Run, max_device_count: int) -> None:
        """A run keeps its first device count, which determines its rounding."""
        recorded_count, record = read_device_count(run), run.config["run"]
        device_count = self._select_mesh(recorded_count or max_device_count).size
        device_kind = self._devices[0].device_kind
        new_record = record | {"devices": device_count, "device_kind": device_kind}
        if recorded_count is None:
            run.amend_config({"run": new_record})
        elif new_record != record:
            _logger.warning(
                "%s started on %s x %s and resumes on %s x %s, so floating-point "
                "rounding will differ from here on.",
                *(run.path, recorded_count, record.get("device_kind")),
                *(device_count, device_kind),
            )

    def _assign_meshes(self, runs: Sequence[Run], group_size: int) -> list[SeedGroup]:
        groups: list[SeedGroup] = [{}]
        seed_count = assigned_device_count = 0
        for run in runs:
            mesh_size = self._select_mesh(read_device_count(run) or 1).size
            # Devices are reused, round-robin, only if every seed takes exactly one.
            can_vectorise = assigned_device_count + mesh_size == seed_count + 1
            has_devices = assigned_device_count + mesh_size <= len(self._devices)
            if seed_count == group_size or not (can_vectorise or has_devices):
                groups.append({})
                seed_count = assigned_device_count = 0
            first_index = assigned_device_count % len(self._devices)
            mesh = self._select_mesh(mesh_size, first_index)
            groups[-1].setdefault(mesh, []).append(run)
            seed_count += 1
            assigned_device_count += mesh.size
        return groups


def _wait_for_loops(loops: Sequence[_RunningLoop]) -> dict[Run, BaseException]:
    """Return the error of each failed run, or raise an unexpected exception."""
    errors: dict[Run, BaseException] = {}
    for loop in loops:
        try:
            loop_errors = loop.future.result()
        except RUN_ERRORS as error:
            loop_errors = dict.fromkeys(loop.runs, error)
        for run, error in loop_errors.items():
            if not isinstance(error, RUN_ERRORS):
                raise error
            # A stall has been logged, and the stop that caused it is raised instead.
            if not isinstance(error, StallError):
                errors[run] = error
    return errors


def _wait_for_checkpoints(loops: Sequence[_RunningLoop]) -> None:
    """After a stop request, wait for the loops that have progress to save."""
    saving_loops = [loop for loop in loops if loop.stop.has_progress]
    with suspend_watchdog(), report_stall("Saving the run"):
        # An exception from one loop must not cut short the saves of the others.
        wait([loop.future for loop in saving_loops])
        _raise_run_errors(_wait_for_loops(saving_loops))


def _raise_run_errors(errors: Mapping[Run, BaseException]) -> None:
    if errors:
        is_usage_error = all(isinstance(error, UsageError) for error in errors.values())
        lines = [f"{run.path}: {error}" for run, error in errors.items()]
        raise (UsageError if is_usage_error else TrainingError)("\n".join(lines))
