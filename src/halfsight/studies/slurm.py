"""Submits runs to Slurm as job arrays, and monitors them."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from halfsight.errors import TrainingError, UsageError
from halfsight.studies.job import Job, get_error_file, read_error
from halfsight.studies.observer import JobObserver
from halfsight.studies.slurm_commands import require_slurm, run_squeue
from halfsight.studies.slurm_job import SIGNAL_LEAD_TIME, run_slurm_job
from halfsight.studies.slurm_settings import SlurmSettings
from halfsight.utils.files import read_json, write_text

_POLL_INTERVAL_SECONDS = 10
_JOB_NAME = "halfsight"


def run_on_slurm(
    jobs: Sequence[Job],
    observer: JobObserver,
    log_directory: Path,
    settings: SlurmSettings,
    *,
    create_jobs: Callable[[], Sequence[Job]] = list,
    min_queued_jobs: int = 0,
) -> None:
    """Submit the `jobs` that are not in Slurm's queue, and wait until all have ended.

    Args:
        jobs: The unfinished jobs.
        observer: Receives their progress and results.
        log_directory: Receives Slurm's logs and `slurm-jobs.json`, which maps each
            job's name to its Slurm ID, so that a later call does not resubmit it.
        settings: The resources to request.
        create_jobs: Returns further jobs, or an empty list.
        min_queued_jobs: `create_jobs` is called while fewer jobs are unfinished.

    Raises:
        UsageError: If Slurm cannot use `log_directory` or rejects the submission.
    """
    if not str(log_directory).isprintable() or set(str(log_directory)) & set("%\\"):
        raise UsageError(
            f"Slurm cannot write its logs to {str(log_directory)!r}. Choose an --out "
            "without '%', a backslash or a control character."
        )
    job_id_file = log_directory / "slurm-jobs.json"
    job_ids: dict[str, str] = read_json(job_id_file) if job_id_file.exists() else {}
    jobs, queued_ids = list(jobs), _list_queued_ids()
    while True:
        while len(jobs) < min_queued_jobs and (created_jobs := create_jobs()):
            jobs += created_jobs
        if not jobs:
            return
        new_jobs = [job for job in jobs if job_ids.get(job.name) not in queued_ids]
        for start in range(0, len(new_jobs), settings.array_size):
            array = new_jobs[start : start + settings.array_size]
            new_ids = _submit_array(array, log_directory, settings)
            job_ids |= zip((job.name for job in array), new_ids, strict=True)
            write_text(job_id_file, json.dumps(job_ids, indent=0))
            array_id = new_ids[0].partition("_")[0]
            observer.report_status(f"submitted {len(array):,} runs as job {array_id}")
        queued_ids = _poll_queued_ids(observer)
        for job in jobs:
            if rows := job.run.metrics:
                observer.record_rows(job, rows)
                observer.record_steps(job, int(rows[-1]["step"]))
            if (job_id := job_ids[job.name]) not in queued_ids:
                observer.record_result(job, _read_error(job, job_id, log_directory))
        jobs = [job for job in jobs if job_ids[job.name] in queued_ids]


def _poll_queued_ids(observer: JobObserver) -> set[str]:
    """Wait for one poll interval, or for as many as `squeue` takes to succeed."""
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        try:
            return _list_queued_ids()
        except TrainingError as error:
            observer.report_status(str(error))


def _submit_array(
    jobs: Sequence[Job], log_directory: Path, settings: SlurmSettings
) -> list[str]:
    submitit = require_slurm()
    executor = submitit.SlurmExecutor(log_directory)
    gigabytes = settings.memory or 1.5 * max(job.memory_bytes for job in jobs) / 1e9
    options = settings.model_dump(include={"partition", "account", "qos", "constraint"})
    executor.update_parameters(
        job_name=_JOB_NAME,
        time=settings.time,
        ntasks_per_node=1,
        cpus_per_task=settings.cpus,
        # Slurm 22.05's srun does not inherit this from sbatch.
        srun_args=[f"--cpus-per-task={settings.cpus}"],
        gpus_per_node=settings.gpus or None,
        mem=None if settings.has_sbatch_memory else f"{math.ceil(1000 * gigabytes)}M",
        # A cluster that enforces wckeys refuses submitit's default, "submitit".
        wckey=None,
        signal_delay_s=SIGNAL_LEAD_TIME,
        array_parallelism=settings.at_once,
        stderr_to_stdout=True,
        additional_parameters={"requeue": True, **settings.sbatch},
        **{name: value for name, value in options.items() if value},
    )
    for job in jobs:
        get_error_file(job.run).unlink(missing_ok=True)
    try:
        array = executor.map_array(run_slurm_job, [job.make_request() for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(
            f"Slurm refused the jobs. Check the slurm settings.\n{error}"
        ) from None
    return [slurm_job.job_id for slurm_job in array]


def _read_error(job: Job, job_id: str, log_directory: Path) -> str | None:
    """Return why a job that has left the queue failed, or None if it ended."""
    if job.has_ended():
        return None
    return read_error(job.run) or (
        f"Slurm's job {job_id} ended before its run did. "
        f"See {log_directory / job_id}_0_log.out."
    )


def _list_queued_ids() -> set[str]:
    return set(run_squeue("--array", "--name", _JOB_NAME, "--format", "%i"))
