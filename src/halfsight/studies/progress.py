"""Tracks the progress and failures of a study's jobs."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from halfsight.api.train import MetricsCallback
from halfsight.metrics import RETURN
from halfsight.storage.run_directory import Row
from halfsight.studies.job import Job
from halfsight.studies.observer import MetricsForwarder


class StudyStatus(NamedTuple):
    """The argument of the `progress` callback of `study` and `tune`.

    For `tune`, each count is of trials instead of runs.
    """

    run_count: int
    """The number of runs in the study."""
    finished_count: int
    """The number of finished runs, including those of earlier invocations."""
    failed_count: int
    """The number of runs that failed in this invocation."""
    completed_fraction: float
    """The completed fraction of the work that was pending when the study started."""
    message: str | None
    """A line to log, if there is one."""


class ProgressTracker:
    """The `JobObserver` of a study.

    Args:
        jobs: All of the study's jobs.
        callback: Called with each change in their aggregate progress.
        on_metrics: Called with the run and each row that it logs.

    Attributes:
        failures: The error message of each failed job, by run directory.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        callback: Callable[[StudyStatus], object],
        on_metrics: MetricsCallback | None,
    ) -> None:
        self.failures: dict[Path, str] = {}
        self._run_count = len(jobs)
        self._finished_count = sum(job.is_finished for job in jobs)
        self._total_seconds = (
            sum(job.remaining_seconds for job in jobs if not job.is_finished) or 1.0
        )
        self._completed_seconds = 0.0
        self._job_fractions: dict[Path, float] = {}
        self._callback = callback
        self._forwarder = MetricsForwarder(on_metrics)
        for job in jobs:
            self._forwarder.skip_logged_rows(job)
        self._lock = threading.Lock()

    def report_status(self, message: str | None = None) -> None:
        """Call the callback with the current status and `message`."""
        counts = (self._run_count, self._finished_count, len(self.failures))
        fraction = self._completed_seconds / self._total_seconds
        self._callback(StudyStatus(*counts, fraction, message))

    def record_steps(self, job: Job, steps: int) -> None:
        """Record that `job` has reached a total of `steps` environment steps."""
        remaining_steps = max(
            job.cell.experiment.train_settings.steps - job.completed_steps, 1
        )
        fraction = (steps - job.completed_steps) / remaining_steps
        with self._lock:
            self._set_fraction(job, min(max(fraction, 0.0), 1.0))
            self.report_status()

    def record_rows(self, job: Job, rows: Sequence[Row]) -> None:
        """Pass the `rows` that are new to `on_metrics`."""
        with self._lock:
            self._forwarder.forward_rows(job, rows)

    def record_result(self, job: Job, error: str | None) -> None:
        """Record that `job` failed with `error` or, if that is None, finished."""
        with self._lock:
            self._set_fraction(job, 1.0)
            if error is None:
                self._finished_count += 1
                score = job.run.metrics[-1][RETURN.key]
                self.report_status(f"finished {job.name}: {RETURN.label} {score:.4g}")
            else:
                self.failures[job.run.path] = error
                self.report_status(format_failure(job, error))

    def _set_fraction(self, job: Job, fraction: float) -> None:
        increment = fraction - self._job_fractions.get(job.run.path, 0)
        self._completed_seconds += job.remaining_seconds * increment
        self._job_fractions[job.run.path] = fraction


def format_failure(job: Job, error: str) -> str:
    """Return the line that reports the failure of `job`."""
    return f"FAILED {job.name}: {error.strip().splitlines()[-1]}"
