"""`hs.tune`: validates a search, and runs its remaining trials."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from halfsight.api.train import MetricsCallback
from halfsight.errors import TrainingError, UsageError, make_unknown_name_error
from halfsight.metrics import PRIMARY_METRICS
from halfsight.studies.local import run_locally
from halfsight.studies.output_directory import open_output_directory, raise_failures
from halfsight.studies.progress import StudyStatus
from halfsight.studies.slurm import run_on_slurm
from halfsight.studies.slurm_commands import require_slurm
from halfsight.studies.slurm_settings import SlurmSettings
from halfsight.tuning.definition import (
    check_first_trial,
    describe_search,
    record_definition,
)
from halfsight.tuning.objective import Objective
from halfsight.tuning.problem import TuningProblem
from halfsight.tuning.results import BEST_FILE, TuningResult, format_value
from halfsight.tuning.settings import TuneSettings
from halfsight.tuning.space import Space, format_domain, get_default_space, read_space
from halfsight.tuning.trial import find_best_trial
from halfsight.utils.files import PathLike
from halfsight.utils.imports import import_extra
from halfsight.utils.settings import normalise_key, normalise_keys


def tune(
    method: str | type,
    task: Any,
    *,
    trials: int | str,
    out: PathLike,
    steps: int | float | str | None = None,
    seconds: int | float | str | None = None,
    space: PathLike | Mapping[str, Any] | None = None,
    objective: str = "final",
    metric: str | None = None,
    minimise: bool = False,
    prune: bool = True,
    seeds: Iterable[Any] | None = None,
    parallel: int | str | None = None,
    slurm: bool = False,
    config: PathLike | None = None,
    label: str | None = None,
    tensorboard: bool | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[StudyStatus], object] | None = None,
    on_metrics: MetricsCallback | None = None,
) -> TuningResult:
    """Search for a method's best settings on a task, and write `out/best.toml`.

    The first trial has the given settings. In later trials, those in `space` are
    sampled and the others are fixed. The same call continues an earlier search.

    Args:
        method: As for `train`.
        task: As for `train`. An object must be picklable by cloudpickle.
        trials: The total number of trials, including those already in `out`.
        out: The output directory.
        steps: Each run's budget in environment steps; by default, the recipe's.
        seconds: Each run's training time, without compilation and evaluation. It
            replaces `steps`.
        space: A TOML file, or a mapping in its layout, such as
            `{"method": {"clip": {"low": 0.1, "high": 0.3}, "width": [32, 64]}}`. By
            default, the space of the method's family.
        objective: `"final"` for the last evaluation, or `"auc"` for the area under the
            learning curve divided by its steps.
        metric: The key of the metric; by default, `"win_rate"` if the task has one, and
            otherwise `"return"`.
        minimise: Whether lower values of the metric are better.
        prune: Whether to stop the trials that fall behind.
        seeds: The seeds of each trial, each at least 100; by default, `[100]`.
        parallel: The maximum number of concurrent trials; by default, a quarter of
            `trials`, and at least 2.
        slurm: Whether to submit the runs to Slurm rather than train them locally.
        config: As for `train`. Its `seeds` and `stop_at` do not apply.
        label: As for `train`. It is written to `best.toml`.
        tensorboard: As for `train`.
        preset: As for `train`.
        settings: As for `train`, and optionally a `"slurm"` table as in a study.
        progress: Called with a `StudyStatus`, whose counts are of trials.
        on_metrics: As for `study`.

    Returns:
        The path of `best.toml`, the best trial, and all trials.

    Raises:
        UsageError: If Optuna is missing, an argument or the space is invalid, or `out`
            was tuned with other settings or code.
        TrainingError: If every trial diverged, or if a run failed for another reason,
            once all of the others have ended.
        Interrupted: On SIGINT or SIGTERM. Local runs are saved first, and Slurm jobs
            continue.
    """
    if steps is not None and seconds is not None:
        raise UsageError("A trial has one budget. Give either steps or seconds.")
    options = TuneSettings.parse(
        {"trials": trials, "seconds": seconds, "parallel": parallel, "prune": prune}
        | {"objective": objective, "metric": metric, "minimise": minimise}
    )
    settings = normalise_keys(settings or {})
    slurm_settings = _parse_slurm_settings(settings.pop("slurm", {}), slurm)
    overrides = {"steps": steps, "seeds": seeds, "label": label}
    overrides |= {"tensorboard": tensorboard, "preset": preset}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    problem = TuningProblem(method, task, config, settings, overrides)
    if space is None:
        entries = get_default_space(problem.base, has_time_budget=seconds is not None)
    else:
        entries = read_space(space)
    import_extra("optuna", "tune", "Tuning")
    from halfsight.tuning.tuner import Tuner

    goal = _select_objective(problem, options)
    entries = problem.validate_space(entries)
    definition = describe_search(problem, entries, goal, options.seconds)

    directory = Path(out).expanduser().absolute()
    with open_output_directory(directory, slurm=slurm) as log_directory:
        record_definition(directory, definition)
        progress = progress or (lambda _: None)
        tuner = Tuner(directory, problem, entries, goal, options, progress, on_metrics)
        if tuner.trials:
            check_first_trial(tuner.trials[0], problem, entries)
        tuner.report_status(_describe_space(problem, entries, goal))
        jobs = tuner.resume_trials() or tuner.create_jobs()
        seed_count = len(problem.base.train_settings.seeds)
        run_count = options.get_concurrent_trial_count() * seed_count
        arguments = (jobs, tuner, log_directory)
        if jobs and slurm_settings:
            run_on_slurm(
                *arguments,
                slurm_settings,
                create_jobs=tuner.create_jobs,
                min_queued_jobs=run_count - seed_count + 1,
            )
        elif jobs:
            run_locally(
                *arguments,
                max_workers=run_count,
                create_jobs=tuner.create_jobs,
                use_one_core_each=seconds is not None,
            )
        tuner.write_results()
    raise_failures(tuner.failures, len(tuner.trials) * seed_count)
    if (best_trial := find_best_trial(tuner.trials)) is None:
        raise TrainingError(
            f"Every trial in {directory} diverged, so there is no {BEST_FILE}. See "
            "error.txt in their runs."
        )
    return TuningResult(directory / BEST_FILE, best_trial, tuner.trials, goal)


def _parse_slurm_settings(table: Any, slurm: bool) -> SlurmSettings | None:
    """Parse the `slurm` group, in which flags give `sbatch` as `sbatch.NAME` keys."""
    if not slurm:
        if table:
            raise UsageError("The slurm settings apply only with --slurm.")
        return None
    if not isinstance(table, Mapping):
        raise UsageError(f"slurm must be a table of settings, got {table!r}.")
    values: dict[str, Any] = {}
    for key, value in normalise_keys(table).items():
        if (option := key.removeprefix("sbatch.")) == key:
            values[key] = value
        else:
            flag_values = {"true": True, "false": False}
            option_value = flag_values.get(str(value).lower(), value)
            values["sbatch"] = values.get("sbatch", {}) | {option: option_value}
    settings = SlurmSettings.parse(values, "slurm")
    require_slurm()
    return settings


def _select_objective(problem: TuningProblem, options: TuneSettings) -> Objective:
    keys = problem.list_metric_keys()
    if options.metric is None:
        key = next(metric.key for metric in PRIMARY_METRICS if metric.key in keys)
    elif (key := normalise_key(options.metric)) not in keys:
        raise make_unknown_name_error("metric", options.metric, keys)
    return Objective(key, options.objective, options.minimise)


def _describe_space(problem: TuningProblem, space: Space, objective: Objective) -> str:
    verb = "minimising" if objective.minimise else "maximising"
    lines = [
        f"  method.{name}: {format_domain(space[name])}; first {format_value(value)}"
        for name, value in problem.get_initial_values(space).items()
    ]
    return "\n".join([f"{verb} {objective} over", *lines])
