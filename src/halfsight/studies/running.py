"""`hs.study`: plans a study and runs its unfinished jobs."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from halfsight.api.train import MetricsCallback
from halfsight.errors import UsageError
from halfsight.storage.run_directory import Run
from halfsight.studies.local import run_locally
from halfsight.studies.output_directory import open_output_directory, raise_failures
from halfsight.studies.planning import plan_study
from halfsight.studies.progress import ProgressTracker, StudyStatus
from halfsight.studies.slurm import run_on_slurm
from halfsight.studies.slurm_commands import require_slurm
from halfsight.utils.files import PathLike


def study(
    file: PathLike,
    *,
    out: PathLike | None,
    budget: str | None = None,
    only: Iterable[str] = (),
    slurm: bool = False,
    progress: Callable[[StudyStatus], object] | None = None,
    on_metrics: MetricsCallback | None = None,
) -> list[Run]:
    """Train every run of a study (a sweep) that is not yet finished in `out`.

    Args:
        file: A TOML file or a built-in study's name.
        out: The output directory. Each run is stored in `TASK/METHOD/seed-N`.
        budget: The name of one of the study's budgets; by default, the first.
        only: The method and task names to select; by default, all.
        slurm: Whether to submit the runs to Slurm rather than train them locally.
        progress: Called with a `StudyStatus` whenever a run advances or ends.
        on_metrics: Called in this process with the run and each row that it logs.
            Calls may come from any thread, but never concurrently.

    Returns:
        All selected runs, including those that were already finished.

    Raises:
        UsageError: If the study is invalid or conflicts with a run in `out`.
        TrainingError: If any run failed, once all of the others have ended.
        Interrupted: On SIGINT or SIGTERM. Local runs are saved first, and Slurm jobs
            continue.
    """
    if out is None:
        raise UsageError("A study needs an output directory: add --out DIR.")
    if slurm:
        require_slurm()
    plan = plan_study(file, out=out, budget=budget, only=only)
    tracker = ProgressTracker(plan.jobs, progress or (lambda _: None), on_metrics)
    output_directory = Path(out).expanduser().absolute()
    with open_output_directory(output_directory, slurm=slurm) as log_directory:
        for job in (jobs := plan.pending_jobs):
            job.create_run()
        for line in plan.describe_stale_runs():
            logging.getLogger("halfsight").warning(line)
        tracker.report_status(
            f"{len(jobs):,} of {len(plan.jobs):,} runs to do, in {out}"
        )
        if jobs and slurm:
            run_on_slurm(jobs, tracker, log_directory, plan.slurm)
        elif jobs:
            run_locally(jobs, tracker, log_directory, max_workers=len(jobs))
    raise_failures(tracker.failures, len(plan.jobs))
    return [job.run for job in plan.jobs]
