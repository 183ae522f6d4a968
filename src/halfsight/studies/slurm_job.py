"""The code that runs inside a Slurm job, and requeues the job if it is stopped."""

import contextlib
import os
import signal
import subprocess
import threading

from halfsight.errors import Interrupted, TrainingError
from halfsight.storage.run_directory import TrainingStatus
from halfsight.studies.job import JobRequest
from halfsight.studies.job_runner import JobRunner
from halfsight.studies.slurm_commands import require_slurm, run_squeue
from halfsight.utils.interrupts import raise_on_signals
from halfsight.utils.processes import CORE_COUNT_VARIABLE

SIGNAL_LEAD_TIME = 90
"""Seconds before the time limit at which Slurm sends SIGUSR2."""
# Seconds after a signal at which a job is requeued, even if it is still saving.
_SAVE_TIMEOUT = 75
_MAX_RESTARTS = 1000


def run_slurm_job(request: JobRequest) -> None:
    """Train one run. On a stop signal, save its checkpoint and requeue the job.

    The job restarts with the same `request`, since the run directory holds its state.
    submitit's own handler requeues on SIGUSR2 at once, which would leave only Slurm's
    KillWait for the save.

    Raises:
        TrainingError: If the run fails.
        SystemExit: After a stop signal.
    """
    # Without task affinity or cgroups, a job sees all of the node's cores.
    os.environ[CORE_COUNT_VARIABLE] = os.environ["SLURM_CPUS_PER_TASK"]
    # SIGUSR2 announces the time limit, and SIGTERM a pre-emption or a cancellation.
    with raise_on_signals(signal.SIGUSR2, signal.SIGTERM) as received_signals:
        finished = threading.Event()
        arguments = (received_signals, finished)
        threading.Thread(target=_requeue_on_save_timeout, args=arguments).start()
        error = None
        try:
            with contextlib.suppress(Interrupted):
                error = JobRunner(_print_status).run_job(request)
        finally:
            finished.set()
        # The signal can also have reached the environment, and made the run fail.
        if received_signals:
            _requeue_job()
            raise SystemExit(1)
    if error is not None:
        raise TrainingError(error)


def _requeue_on_save_timeout(
    received_signals: list[int], finished: threading.Event
) -> None:
    """Requeue before the time limit, after which Slurm would not restart the job."""
    while not finished.wait(1):
        if received_signals:
            if not finished.wait(_SAVE_TIMEOUT):
                _requeue_job()
            return


def _requeue_job() -> None:
    """Requeue this job, unless Slurm has already requeued or cancelled it."""
    # For one task of each array, SLURM_JOB_ID names the whole array. This ID does not.
    job_id = require_slurm().JobEnvironment().job_id
    can_restart = int(os.environ.get("SLURM_RESTART_COUNT", 0)) < _MAX_RESTARTS
    if can_restart and run_squeue("--jobs", job_id, "--format", "%T") == ["RUNNING"]:
        subprocess.run(["scontrol", "requeue", job_id], check=True)


def _print_status(status: TrainingStatus) -> None:
    if status.is_initial or status.row:
        print(status.row or f"{status.run.path}: from step {status.steps}", flush=True)
