"""`resume`: continues interrupted runs, and extends finished ones."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from halfsight.api.plugins import import_run_plugins
from halfsight.api.train import (
    MetricsCallback,
    ProgressCallback,
    combine_callbacks,
    format_resume_hint,
    get_task_source,
    make_scheduler,
)
from halfsight.config.experiment import Experiment, check_imports_are_explicit
from halfsight.errors import TrainingError, UsageError
from halfsight.runner.signals import handle_stop_signals
from halfsight.runner.training_task import StoredInputs, read_stored_inputs
from halfsight.storage.code_identity import identify_code
from halfsight.storage.provenance import record_provenance
from halfsight.storage.run_directory import Run, lock_directory, read_device_count
from halfsight.tasks.registry import CUSTOM, is_task_source
from halfsight.utils.files import PathLike
from halfsight.utils.plugins import Plugin

if TYPE_CHECKING:
    from halfsight.runner.scheduler import SeedScheduler

# CPU devices can share cores, but more than this many would be impractically slow.
_MAX_DEVICE_COUNT = 64


def resume(
    path: PathLike,
    task: Any = None,
    *,
    steps: int | float | str | None = None,
    method: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
    on_metrics: MetricsCallback | None = None,
) -> list[Run]:
    """Continue runs from their latest checkpoints. Finished runs are left unchanged.

    Args:
        path: A run's directory, or a directory of `seed-*` runs.
        task: The run's task. It is required if that is user code, which is never
            imported on the authority of a run's files.
        steps: A new total budget, in environment steps.
        method: The run's method, which is required if it is a plug-in.
        settings: The run's other plug-ins, as given to `train`, such as
            `{"method": {"network": MyNetwork}}`. Their options come from the run.
        progress: As for `train_seeds`.
        on_metrics: As for `train_seeds`.

    Returns:
        All the runs in `path`.

    Raises:
        UsageError: `path` holds no run, another process is writing a run, a finished
            run's checkpoint is missing, or the task or a plug-in differs from a run's.
        TrainingError: Some runs failed. The others have finished.
        Interrupted: SIGINT or SIGTERM stopped the runs, which can be resumed again.
    """
    runs = Run.find_all(path)
    resumer = Resumer(combine_callbacks(progress, on_metrics))
    plugins = import_run_plugins(runs, method, settings, get_min_device_count(runs))
    resumer.resume_runs(runs, task, steps, plugins)
    return runs


class _RunGroup(NamedTuple):
    """Runs that can share compiled programs."""

    experiment: Experiment
    stored_inputs: StoredInputs | None
    runs: list[Run]


class Resumer:
    """Resumes runs. Consecutive ones with an equal `program_key` share their programs.

    Args:
        progress: Called with each status report.
    """

    def __init__(self, progress: ProgressCallback) -> None:
        self._progress = progress
        self._scheduler: SeedScheduler | None = None
        self._scheduler_key: object = None

    def resume_runs(
        self,
        runs: Sequence[Run],
        task: Any,
        steps: int | float | str | None,
        plugins: Mapping[str, Plugin],
    ) -> None:
        """Lock `runs` and train them to their end. See `resume` for the arguments."""
        start_time = time.perf_counter()
        with contextlib.ExitStack() as locks:
            for run in runs:
                locks.enter_context(lock_directory(run.path))
            groups = _group_unfinished_runs(runs, steps, plugins)
            sources = [_resolve_task_source(group.runs[0], task) for group in groups]
            min_device_count = get_min_device_count(runs)
            error_messages = []
            with handle_stop_signals(
                lambda: format_resume_hint(runs, groups[0].experiment)
            ):
                for group, source in zip(groups, sources, strict=True):
                    scheduler = self._get_scheduler(group, source, min_device_count)
                    for run in group.runs:
                        identities = identify_code(
                            source, plugins, run.plugin_references
                        )
                        record_provenance(run, scheduler.task, identities)
                    try:
                        scheduler.train(group.runs, self._progress, start_time)
                    except TrainingError as error:
                        error_messages.append(str(error))
                    start_time = time.perf_counter()
        if error_messages:
            raise TrainingError("\n".join(error_messages))

    def _get_scheduler(
        self, group: _RunGroup, source: Any, min_device_count: int
    ) -> "SeedScheduler":
        """Reuse the last scheduler if the program, inputs and code are unchanged."""
        experiment, stored_inputs, _ = group
        identities = identify_code(source, experiment.plugins)
        key = (experiment.program_key, stored_inputs, identities)
        if self._scheduler is None or key != self._scheduler_key:
            self._scheduler = make_scheduler(
                experiment, source, min_device_count, stored_inputs
            )
            self._scheduler_key = key
        else:
            self._scheduler.set_experiment(experiment)
        return self._scheduler


def get_min_device_count(runs: Sequence[Run]) -> int:
    counts = [read_device_count(run) or 1 for run in runs]
    return max(count if count <= _MAX_DEVICE_COUNT else 1 for count in counts)


def _group_unfinished_runs(
    runs: Sequence[Run], steps: int | float | str | None, plugins: Mapping[str, Plugin]
) -> list[_RunGroup]:
    """Group consecutive unfinished runs that differ only in their seeds."""
    groups: list[_RunGroup] = []
    for run in runs:
        stored_experiment = run.load_experiment(plugins=plugins)
        changes = {} if steps is None else {"steps": steps}
        experiment = run.load_experiment(changes, plugins=plugins)
        if experiment.is_finished(run.metrics):
            continue
        check_imports_are_explicit(experiment, str(run.path))
        _check_checkpoint_not_deleted(run, stored_experiment)
        train_settings = experiment.train_settings.model_copy(update={"seeds": ()})
        experiment = dataclasses.replace(experiment, train_settings=train_settings)
        stored_inputs = read_stored_inputs(run, experiment)
        if not groups or groups[-1][:2] != (experiment, stored_inputs):
            groups.append(_RunGroup(experiment, stored_inputs, []))
        groups[-1].runs.append(run)
    return groups


def _check_checkpoint_not_deleted(run: Run, stored: Experiment) -> None:
    """Without a checkpoint, resuming would overwrite a finished run from step 0."""
    if run.checkpoint_file.exists() or run.previous_checkpoint_file.exists():
        return
    from halfsight.storage.policy_file import read_saved_scores

    message = f"{run.checkpoint_file} is missing, so this run cannot be resumed."
    if stored.is_finished(run.metrics):
        raise UsageError(message)
    if stored.is_finished(scores := read_saved_scores(run.policy_file())):
        raise UsageError(
            f"{message} It had finished, but {run.metrics_file} lacks its last row:\n"
            + json.dumps(scores[0])
        )


def _resolve_task_source(run: Run, task: Any) -> Any:
    source = get_task_source(run.resolve_task_source(task, "resume"))[0]
    task_name = run.get_method_and_task()[1]
    is_same_task = (
        run.is_same_task(source)
        if is_task_source(source)
        else task_name.startswith(CUSTOM)
    )
    if not is_same_task:
        raise UsageError(
            f"{run.path} was trained on {task_name}, and cannot resume on another task."
        )
    return source
