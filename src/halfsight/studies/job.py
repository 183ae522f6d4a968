"""The unit of work of a study or a tuning: one run, trained in another process."""

from pathlib import Path
from typing import Any, NamedTuple

from halfsight.errors import DIVERGENCE_PREFIX
from halfsight.storage.run_directory import Run
from halfsight.studies.cells import Cell
from halfsight.studies.pickled_code import PickledCode
from halfsight.utils.files import make_directory, read_text


class JobRequest(NamedTuple):
    """What another process needs to train a run.

    It carries the code that the user named, because a run directory must never cause
    an import.
    """

    run_directory: str
    code: PickledCode
    steps: int
    seconds: float | None
    keeps_checkpoint: bool


class Job(NamedTuple):
    """One seed of one cell, with its progress and estimated cost."""

    run: Run
    seed: int
    cell: Cell
    completed_steps: int
    is_finished: bool
    remaining_seconds: float
    """The estimated time to finish, on one core."""
    memory_bytes: int
    """The estimated memory of the process that trains it."""
    task_source: Any
    """The task's name, an environment factory or a `Task`."""
    seconds: float | None = None
    """If set, the run's budget is the steps that it can train in this many seconds."""
    keeps_checkpoint: bool = True
    """Whether the checkpoint remains once the run has ended."""

    @property
    def name(self) -> str:
        """The run directory, relative to the output directory."""
        return f"{self.cell.directory}/{self.run.path.name}"

    def create_run(self) -> None:
        """Create the run's directory and config file, unless they exist."""
        if not self.run.config_file.exists():
            make_directory(self.run.path)
            self.run.write_config(self.cell.experiment, self.seed)

    def has_ended(self) -> bool:
        """Return whether the run on disk has reached its end or has been cancelled."""
        if get_cancellation_file(self.run).exists():
            return True
        if self.seconds is None:
            return self.cell.experiment.is_finished(self.run.metrics)
        rows = self.run.metrics
        return bool(rows) and rows[-1]["step"] >= self.run.config["steps"]

    def make_request(self) -> JobRequest:
        """Return the argument of `JobRunner.run_job` for this job."""
        experiment = self.cell.experiment
        return JobRequest(
            str(self.run.path),
            PickledCode.pack(self.task_source, experiment.plugins),
            experiment.train_settings.steps,
            self.seconds,
            self.keeps_checkpoint,
        )


def get_error_file(run: Run) -> Path:
    """Return the file that records why the last attempt at `run` failed."""
    return run.path / "error.txt"


def get_cancellation_file(run: Run) -> Path:
    """Return the file whose existence makes the job of `run` end, without an error."""
    return run.path / "cancelled"


def read_error(run: Run) -> str | None:
    """Return the error of the last attempt at `run`, if it recorded one."""
    return read_text(file) if (file := get_error_file(run)).exists() else None


def is_divergence(error: str | None) -> bool:
    """Return whether `error` reports a NaN or an infinity, which a retry repeats."""
    return error is not None and error.startswith(DIVERGENCE_PREFIX)


def delete_checkpoints(run: Run) -> None:
    """Delete the training state of `run`. Its policies and its log remain."""
    for file in (run.checkpoint_file, run.previous_checkpoint_file):
        file.unlink(missing_ok=True)
