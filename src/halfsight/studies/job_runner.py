"""Trains jobs in the calling process: a local worker, or a Slurm job."""

import shutil
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfsight.api.resume import Resumer, get_min_device_count
from halfsight.api.train import ProgressCallback
from halfsight.errors import TrainingError, UsageError
from halfsight.storage.run_directory import Run, TrainingStatus
from halfsight.studies.job import (
    JobRequest,
    delete_checkpoints,
    get_cancellation_file,
    get_error_file,
    is_divergence,
)
from halfsight.studies.throughput import ThroughputProbe
from halfsight.utils.files import write_text
from halfsight.utils.plugins import Plugin


class JobRunner:
    """Runs jobs in turn. Those with equal `program_key` share compiled programs.

    Args:
        progress: Called with each status report of a job's run.
    """

    def __init__(self, progress: ProgressCallback) -> None:
        self._progress = progress
        self._resumer = Resumer(self._handle_status)
        self._probe: ThroughputProbe | None = None

    def run_job(self, request: JobRequest) -> str | None:
        """Train a run, from its checkpoint if it has one, until it ends.

        Returns:
            None if it finished or was cancelled. Otherwise the error message, which is
            also written to `error.txt`.
        """
        run, message = Run(Path(request.run_directory)), None
        try:
            get_error_file(run).unlink(missing_ok=True)
            _check_not_cancelled(run)
            self._train(run, request)
        except Exception as error:
            if not get_cancellation_file(run).exists():
                is_expected = isinstance(error, UsageError | TrainingError | OSError)
                message = str(error) if is_expected else traceback.format_exc()
                message = message.removeprefix(f"{run.path}: ")
                write_text(get_error_file(run), message + "\n")
        if not request.keeps_checkpoint and (message is None or is_divergence(message)):
            delete_checkpoints(run)
        return message

    def _train(self, run: Run, request: JobRequest) -> None:
        from halfsight.training.devices import configure_devices

        # Devices come first, because the user's code may initialise JAX.
        configure_devices(get_min_device_count([run]))
        task, plugins = request.code.unpack()
        steps = request.steps
        if request.seconds is not None and run.has_started:
            steps = None
        elif request.seconds is not None:
            steps = self._measure_budget(run, task, plugins, request.seconds)
        self._resumer.resume_runs([run], task, steps, plugins)

    def _measure_budget(
        self, run: Run, task: Any, plugins: Mapping[str, Plugin], seconds: float
    ) -> int:
        """Return the steps that `run` can train in `seconds`, by training a copy."""
        self._probe = probe = ThroughputProbe(run, seconds)
        try:
            self._resumer.resume_runs([probe.create_run()], task, None, plugins)
        except (TrainingError, UsageError) as error:
            if not probe.is_complete:
                message = str(error).removeprefix(f"{probe.run.path}: ")
                raise type(error)(message) from None
        finally:
            self._probe = None
            shutil.rmtree(probe.run.path, ignore_errors=True)
        return probe.compute_steps()

    def _handle_status(self, status: TrainingStatus) -> None:
        # A `TrainingError` ends the run, and leaves the compiled programs usable.
        if self._probe is None:
            self._progress(status)
            _check_not_cancelled(status.run)
        else:
            self._probe.record_steps(status.steps)
            if self._probe.is_complete:
                raise TrainingError("The throughput has been measured.")


def _check_not_cancelled(run: Run) -> None:
    if get_cancellation_file(run).exists():
        raise TrainingError("The run was cancelled.")
