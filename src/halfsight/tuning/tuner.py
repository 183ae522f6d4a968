"""Creates the jobs of a search as workers become free, and reacts to their events."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from halfsight.api.train import MetricsCallback
from halfsight.errors import UsageError
from halfsight.storage.run_directory import Row
from halfsight.studies.cells import Cell
from halfsight.studies.job import (
    Job,
    delete_checkpoints,
    get_cancellation_file,
    is_divergence,
)
from halfsight.studies.observer import MetricsForwarder
from halfsight.studies.progress import StudyStatus, format_failure
from halfsight.tuning.objective import STAGE_COUNT, Objective
from halfsight.tuning.problem import TuningProblem
from halfsight.tuning.results import format_value, write_results
from halfsight.tuning.search import propose_values, should_prune
from halfsight.tuning.settings import TuneSettings
from halfsight.tuning.space import Space, Values
from halfsight.tuning.trial import Trial, TrialStore, get_trial_directory
from halfsight.utils.plugins import get_class_name

# Leaves room for the trial's number within the limit on a label's length.
_MAX_LABEL_PREFIX_LENGTH = 80


class Tuner:
    """The `JobObserver` of a search, and its source of jobs. It is thread-safe.

    Args:
        directory: The output directory, which the caller has locked.
        problem: The method, the task and the fixed settings.
        space: The validated space.
        objective: Determines the scores.
        settings: The number of trials, any time budget, and whether to prune.
        progress: Called with each change in the search's progress.
        on_metrics: Called with the run and each row that it logs.

    Attributes:
        trials: All trials, in order of number, including those already on disk.
        failures: The error message of each failed run, by its directory.
    """

    def __init__(
        self,
        directory: Path,
        problem: TuningProblem,
        space: Space,
        objective: Objective,
        settings: TuneSettings,
        progress: Callable[[StudyStatus], object],
        on_metrics: MetricsCallback | None,
    ) -> None:
        self._directory, self._problem, self._space = directory, problem, space
        self._objective, self._settings, self._progress = objective, settings, progress
        self._seeds = problem.base.train_settings.seeds
        self._store = TrialStore(directory, self._seeds, objective)
        self._forwarder = MetricsForwarder(on_metrics)
        self._trial_numbers: dict[Path, int] = {}
        self._is_space_exhausted = False
        self._lock = threading.RLock()
        self.trials = self._store.read_all()
        self.failures: dict[Path, str] = {}

    @property
    def needs_more_trials(self) -> bool:
        """Whether `create_jobs` will try to start another trial."""
        return len(self.trials) < self._settings.trials and not self._is_space_exhausted

    def resume_trials(self) -> list[Job]:
        """Return the remaining jobs of the trials that are on disk."""
        jobs = []
        for trial in self.trials:
            if trial.state == "unfinished":
                jobs += self._make_jobs(trial)
            else:
                # The process that trained it may have been killed before it did this.
                for run in trial.runs:
                    delete_checkpoints(run)
        return jobs

    def create_jobs(self) -> list[Job]:
        """Start a trial and return its jobs, or return none if no trial remains."""
        with self._lock:
            if not self.needs_more_trials:
                return []
            if (values := self._sample_values()) is None:
                self._is_space_exhausted = True
                self.report_status("the space has no more valid combinations to try")
                return []
            self.trials.append(self._store.write(len(self.trials), values))
            return self._make_jobs(self.trials[-1])

    def write_results(self) -> None:
        """Update `best.toml` and the table of trials."""
        write_results(self._directory, self.trials, self._problem, self._objective)

    def report_status(self, message: str | None = None) -> None:
        """Call `progress` with the counts of trials, and with `message`."""
        with self._lock:
            trial_count = max(self._settings.trials, len(self.trials))
            unfinished = [x for x in self.trials if x.state == "unfinished"]
            ended_count = len(self.trials) - len(unfinished)
            failed_count = len({self._trial_numbers[path] for path in self.failures})
            stage_count = sum(len(trial.stage_scores) for trial in unfinished)
            fraction = (ended_count + stage_count / STAGE_COUNT) / trial_count
            self._progress(
                StudyStatus(trial_count, ended_count, failed_count, fraction, message)
            )

    def record_steps(self, job: Job, steps: int) -> None:
        """Report the status, in which progress is measured in evaluations."""
        self.report_status()

    def record_rows(self, job: Job, rows: Sequence[Row]) -> None:
        """Pass the new `rows` to `on_metrics`, and prune their trial if it is poor."""
        with self._lock:
            self._forwarder.forward_rows(job, rows)
            self._refresh_trial(job)

    def record_result(self, job: Job, error: str | None) -> None:
        """Record that `job` failed with `error` or, if that is None, ended."""
        with self._lock:
            self._refresh_trial(job)
            if error is not None and not is_divergence(error):
                self.failures[job.run.path] = error
                self.report_status(format_failure(job, error))

    def _sample_values(self) -> Values | None:
        """Return values that are valid together, and that no trial has had."""
        if not self.trials:
            return self._problem.get_initial_values(self._space)
        used_values = [trial.values for trial in self.trials]
        for values in propose_values(self._space, self.trials):
            if values not in used_values:
                with contextlib.suppress(UsageError):
                    self._problem.estimate_cost(self._problem.resolve(values))
                    return values
        return None

    def _make_jobs(self, trial: Trial) -> list[Job]:
        base = self._problem.base
        # A label of its own keeps a report from pooling a trial with any other run.
        name = base.train_settings.label or get_class_name(base.method_name)
        label = f"{name[:_MAX_LABEL_PREFIX_LENGTH]} trial {trial.number}"
        experiment = self._problem.resolve(trial.values, label=label)
        seconds, memory_bytes = self._problem.estimate_cost(experiment)
        jobs = [
            Job(
                run=run,
                seed=seed,
                cell=Cell(get_trial_directory(trial.number), experiment),
                completed_steps=0,
                is_finished=False,
                remaining_seconds=self._settings.seconds or seconds,
                memory_bytes=memory_bytes,
                task_source=self._problem.task_source,
                seconds=self._settings.seconds,
                keeps_checkpoint=False,
            )
            for run, seed in zip(trial.runs, self._seeds, strict=True)
        ]
        for job in jobs:
            job.create_run()
            self._trial_numbers[job.run.path] = trial.number
            self._forwarder.skip_logged_rows(job)
        return [job for job in jobs if not job.has_ended()]

    def _refresh_trial(self, job: Job) -> None:
        """Read the trial of `job` again, and act on any new stage or on its end."""
        previous = self.trials[self._trial_numbers[job.run.path]]
        if previous.state != "unfinished":
            return
        trial = self._store.read(previous.number)
        stage = len(trial.stage_scores)
        if (
            self._settings.prune
            and trial.state == "unfinished"
            and stage > len(previous.stage_scores)
            and should_prune(trial, self.trials, self._objective)
        ):
            trial = self._store.write(trial.number, trial.values, stage)
        self.trials[trial.number] = trial
        if trial.state in ("pruned", "diverged"):
            for run in trial.runs:
                get_cancellation_file(run).touch()
        if trial.state != "unfinished":
            self.write_results()
            self.report_status(self._describe_outcome(trial))

    def _describe_outcome(self, trial: Trial) -> str:
        outcome = f"trial {trial.number} {trial.state}"
        if trial.score is not None:
            outcome += f", {self._objective} {format_value(trial.score)}"
        values = (f"{name}={format_value(x)}" for name, x in trial.values.items())
        return f"{outcome}: {' '.join(values)}"
