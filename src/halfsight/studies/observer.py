"""What the local runner and the Slurm runner report about their jobs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from halfsight.api.train import MetricsCallback
from halfsight.storage.run_directory import Row
from halfsight.studies.job import Job


@runtime_checkable
class JobObserver(Protocol):
    """Receives the events of jobs, on any thread."""

    def report_status(self, message: str | None = None) -> None:
        """Show the current status, with `message`."""
        ...

    def record_steps(self, job: Job, steps: int) -> None:
        """Record that `job` has reached a total of `steps` environment steps."""
        ...

    def record_rows(self, job: Job, rows: Sequence[Row]) -> None:
        """Record that `job` has logged `rows`, which may repeat earlier ones."""
        ...

    def record_result(self, job: Job, error: str | None) -> None:
        """Record that `job` failed with `error` or, if that is None, ended."""
        ...


class MetricsForwarder:
    """Calls `on_metrics` once with each row that was logged after its job's creation.

    A run that resumes from a checkpoint logs again the rows that followed it.
    """

    def __init__(self, on_metrics: MetricsCallback | None) -> None:
        self._on_metrics = on_metrics
        self._last_steps: dict[Path, int | float] = {}

    def skip_logged_rows(self, job: Job) -> None:
        """Exclude the rows that the run of `job` already has."""
        if self._on_metrics and (rows := job.run.metrics):
            self._last_steps[job.run.path] = rows[-1]["step"]

    def forward_rows(self, job: Job, rows: Sequence[Row]) -> None:
        """Call `on_metrics` with each of `rows` that is new."""
        for row in rows:
            if self._on_metrics and row["step"] > self._last_steps.get(
                job.run.path, -1
            ):
                self._last_steps[job.run.path] = row["step"]
                self._on_metrics(job.run, dict(row))
