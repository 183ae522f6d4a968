"""`hs.plan_study`: matches a study's cells to stored runs, and lists the jobs."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from halfsight.storage.code_identity import identify_code
from halfsight.storage.provenance import Identities, find_changed_code
from halfsight.storage.run_directory import Run
from halfsight.studies.cells import Cell, attach_cell_directory
from halfsight.studies.compatibility import check_same_names, check_same_settings
from halfsight.studies.cost_estimator import CostEstimator
from halfsight.studies.grid import read_study
from halfsight.studies.job import Job
from halfsight.studies.slurm_settings import SlurmSettings
from halfsight.utils.file_hash import hash_bytes
from halfsight.utils.files import PathLike
from halfsight.utils.processes import count_usable_cores, get_available_memory


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    """A validated study. `str(plan)` is the summary that `--dry-run` prints."""

    jobs: list[Job]
    """One job for each seed of each cell, finished or not."""
    slurm: SlurmSettings
    """The study's `[slurm]` table."""
    stale_runs: list[Run]
    """Runs trained with another version of the user's code. No job refers to them."""

    @property
    def pending_jobs(self) -> list[Job]:
        """The unfinished jobs."""
        return [job for job in self.jobs if not job.is_finished]

    def describe_stale_runs(self) -> list[str]:
        """Return one warning line for each stale run."""
        return [
            f"stale, as its code has changed since; kept, and run again: {run.path}"
            for run in self.stale_runs
        ]

    def __str__(self) -> str:
        cell_count = len({id(job.cell.experiment) for job in self.jobs})
        jobs = self.pending_jobs
        lines = [
            f"{cell_count:,} cells, all valid: {len(self.jobs):,} runs, "
            f"{len(jobs):,} to do.",
            *self.describe_stale_runs(),
            *(_describe_costs(jobs) if jobs else ()),
        ]
        return "\n".join(lines)


def plan_study(
    file: PathLike,
    *,
    out: PathLike | None = None,
    budget: str | None = None,
    only: Iterable[str] = (),
) -> StudyPlan:
    """Validate a study and estimate its remaining work, without writing anything.

    Args:
        file: A TOML file or a built-in study's name.
        out: The output directory, whose stored runs count as progress.
        budget: The name of one of the study's budgets; by default, the first.
        only: The method and task names to select; by default, all.

    Returns:
        The jobs, each with its progress and its estimated time and memory.

    Raises:
        UsageError: If a cell is invalid or conflicts with a run in `out`.
    """
    study, estimator = read_study(file, budget, only), CostEstimator()
    output_directory = Path(out or "").expanduser().absolute()
    jobs, stale_runs = [], []
    for cell in study.cells:
        experiment = cell.experiment
        with attach_cell_directory(cell.directory):
            seconds, memory_bytes = estimator.estimate_cost(
                experiment, experiment.task_name
            )
            identities = identify_code(experiment.task_name, experiment.plugins)
        for seed in experiment.train_settings.seeds:
            run = Run(output_directory / cell.directory / f"seed-{seed}")
            job_cell, rows = cell, []
            while out is not None and run.config_file.exists():
                check_same_names(run, experiment)
                # Changed code may have other options, so they are compared last.
                if not find_changed_code(run, identities):
                    check_same_settings(run, experiment)
                    rows = run.metrics
                    break
                stale_runs.append(run)
                job_cell = _add_code_version(job_cell, identities)
                run = Run(output_directory / job_cell.directory / run.path.name)
            completed_steps = int(max([0, *(row["step"] for row in rows)]))
            remaining_fraction = max(
                1 - completed_steps / experiment.train_settings.steps, 0
            )
            job = Job(
                run=run,
                seed=seed,
                cell=job_cell,
                completed_steps=completed_steps,
                is_finished=experiment.is_finished(rows),
                remaining_seconds=seconds * remaining_fraction,
                memory_bytes=memory_bytes,
                task_source=experiment.task_name,
            )
            jobs.append(job)
    return StudyPlan(jobs, study.slurm, stale_runs)


def _add_code_version(cell: Cell, identities: Identities) -> Cell:
    """Return `cell` with a hash of the user's code appended to its directory."""
    hashes = "".join(
        identities[role].hash for role in sorted(identities, key=_order_task_first)
    )
    version = hash_bytes(hashes.encode())
    return cell._replace(directory=f"{cell.directory},code={version[:8]}")


def _order_task_first(role: str) -> tuple[bool, str]:
    return role != "task", role


def _describe_costs(jobs: list[Job]) -> list[str]:
    core_count, free_bytes = count_usable_cores(), get_available_memory()
    total_seconds = sum(job.remaining_seconds for job in jobs)
    longest = max(jobs, key=lambda job: job.remaining_seconds)
    largest = max(jobs, key=lambda job: job.memory_bytes)
    worker_count = max(1, min(core_count, free_bytes // largest.memory_bytes))
    cores_per_job = max(1, core_count // len(jobs))
    wall_seconds = max(
        total_seconds / worker_count, longest.remaining_seconds / cores_per_job
    )
    return [
        f"time: about {_format_duration(wall_seconds)} on this machine's {core_count} "
        f"cores, or {_format_duration(total_seconds)} on one. It may be out by a "
        "factor of 2 or 3.",
        f"  the longest run: {_format_duration(longest.remaining_seconds)} on one "
        f"core, for {longest.cell.directory}",
        f"memory: at most about {largest.memory_bytes / 1e9:,.1f} GB a run, for "
        f"{largest.cell.directory}",
        f"  {free_bytes / 1e9:,.1f} GB is free here"
        + (", which is not enough" if largest.memory_bytes > free_bytes else ""),
    ]


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
