"""`train` and `train_seeds`. Settings are validated before JAX is imported."""

import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halfsight.api.plugins import import_plugins
from halfsight.config.experiment import (
    Experiment,
    check_imports_are_explicit,
    read_config,
    resolve_experiment,
)
from halfsight.errors import UsageError
from halfsight.runner.signals import handle_stop_signals
from halfsight.runner.training_task import StoredInputs, build_training_task
from halfsight.storage.code_identity import identify_code
from halfsight.storage.provenance import record_provenance
from halfsight.storage.run_creation import create_run_directories
from halfsight.storage.run_directory import Row, Run, TrainingStatus
from halfsight.tasks.registry import (
    CUSTOM,
    get_full_name,
    is_task_source,
    runs_user_code,
)
from halfsight.utils.files import PathLike, read_toml
from halfsight.utils.plugins import (
    METHOD_ROLE,
    format_plugin_flag,
    get_class_name,
    is_importable,
)
from halfsight.utils.settings import normalise_keys

if TYPE_CHECKING:
    from halfsight.runner.scheduler import SeedScheduler

ProgressCallback = Callable[[TrainingStatus], object]
MetricsCallback = Callable[[Run, Row], object]


def train(
    method: str | type,
    task: Any,
    *,
    seed: Any = None,
    steps: int | float | str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    stop_at: str | Mapping[str, Any] | None = None,
    label: str | None = None,
    tensorboard: bool | None = None,
    preset: str | None = None,
    seeds_per_device: int | str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
    on_metrics: MetricsCallback | None = None,
) -> Run:
    """Train a method on a task, with one seed.

    Keyword arguments override `settings`, which overrides `config`, which overrides
    the recipe. An argument that is None sets nothing.

    Args:
        method: A method's name, such as `"qmix"`, a subclass of `Learner`, or its
            import path `"FILE.py:CLASS"`.
        task: A task's name, such as `"battle/3m"`, an environment factory or a `Task`.
        seed: A non-negative integer, 0 by default.
        steps: The budget in environment steps.
        out: The run is written to `out/seed-S`. By default, `out` is a new directory
            under `runs`.
        config: The path of a TOML file of settings.
        stop_at: Metric thresholds at which training ends early, such as
            `"win_rate=0.9"` or `{"win_rate": 0.9}`.
        label: The method's name in reports.
        tensorboard: Whether to write TensorBoard events too.
        preset: The name of a preset, which scales the recipe's settings.
        seeds_per_device: Recorded in the run's config. It has no effect on one seed.
        settings: Settings in the layout of a config file, such as
            `{"method": {"td_lambda": 0.6}}`. A component, such as `"network"`, can be a
            class.
        progress: Called with a `TrainingStatus` about every second, on a worker thread.
        on_metrics: Called with the run and each row that it logs, on a worker thread.

    Returns:
        The finished run.

    Raises:
        UsageError: A setting is invalid, `settings` or `config` sets `seeds`, the
            method does not support the task, or the run's directory is not empty.
        TrainingError: The run failed, for example on a NaN. Its files are kept.
        Interrupted: SIGINT or SIGTERM stopped the run, which can be resumed.
    """
    layers = (read_toml(config) if config else {}, settings or {})
    if seed is None and any(normalise_keys(layer).get("seeds") for layer in layers):
        raise UsageError("train takes one `seed`. For `seeds`, call train_seeds.")
    [run] = train_seeds(
        method,
        task,
        seeds=None if seed is None else [seed],
        steps=steps,
        out=out,
        config=config,
        stop_at=stop_at,
        label=label,
        tensorboard=tensorboard,
        preset=preset,
        seeds_per_device=seeds_per_device,
        settings=settings,
        progress=progress,
        on_metrics=on_metrics,
    )
    return run


def train_seeds(
    method: str | type,
    task: Any,
    *,
    seeds: Iterable[Any] | None = None,
    steps: int | float | str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    stop_at: str | Mapping[str, Any] | None = None,
    label: str | None = None,
    tensorboard: bool | None = None,
    preset: str | None = None,
    seeds_per_device: int | str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
    on_metrics: MetricsCallback | None = None,
) -> list[Run]:
    """Train a method on a task once for each seed, concurrently where possible.

    Args:
        method: As for `train`.
        task: As for `train`.
        seeds: Distinct non-negative integers, `[0]` by default.
        steps: The budget of each seed, in environment steps.
        out: Each run is written to `out/seed-S`. By default, `out` is a new directory
            under `runs`.
        config: As for `train`.
        stop_at: As for `train`. Each seed stops independently.
        label: As for `train`.
        tensorboard: As for `train`.
        preset: As for `train`.
        seeds_per_device: The maximum number of seeds vectorised on one device. The
            default, 0, selects 1 on a CPU and 16 on an accelerator.
        settings: As for `train`.
        progress: As for `train`. Seeds on different devices call it concurrently.
        on_metrics: As for `train`. Seeds on different devices call it concurrently.

    Returns:
        The finished runs, in the order of `seeds`.

    Raises:
        UsageError: A setting is invalid, the method does not support the task, or a
            run's directory is not empty.
        TrainingError: Some seeds failed. The others have finished.
        Interrupted: SIGINT or SIGTERM stopped the runs, which can be resumed.
    """
    start_time = time.perf_counter()
    overrides = {
        "seeds": seeds,
        "steps": steps,
        "stop_at": stop_at,
        "label": label,
        "tensorboard": tensorboard,
        "preset": preset,
        "seeds_per_device": seeds_per_device,
    }
    top_level = {name: value for name, value in overrides.items() if value is not None}
    experiment, source = resolve_arguments(method, task, config, settings, top_level)
    with (
        create_run_directories(experiment, out) as runs,
        handle_stop_signals(lambda: format_resume_hint(runs, experiment)),
    ):
        scheduler = make_scheduler(experiment, source)
        identities = identify_code(source, experiment.plugins)
        for run in runs:
            record_provenance(run, scheduler.task, identities)
        scheduler.train(runs, combine_callbacks(progress, on_metrics), start_time)
    return runs


def resolve_arguments(
    method: object,
    task: Any,
    config: PathLike | None,
    settings: Mapping[str, Any] | None,
    *layers: Mapping[str, Any],
) -> tuple[Experiment, Any]:
    """Import the plug-ins among `train`'s arguments, and validate all settings.

    Returns:
        The experiment, with `layers` applied last, and the source of its task.
    """
    source, task_options = get_task_source(task)
    plugins = import_plugins(method, settings)
    method_name = str(plugins.get(METHOD_ROLE, method))
    experiment = resolve_experiment(
        method,
        get_full_name(source)
        if is_task_source(source)
        else CUSTOM + type(source).__name__,
        read_config(config, method_name) if config is not None else {},
        {"task": task_options},
        settings or {},
        *layers,
        plugins=plugins,
    )
    check_imports_are_explicit(experiment)
    if isinstance(source, str) and source.startswith(CUSTOM):
        raise UsageError(
            f"{source} is a user-defined task, which cannot be loaded by name. Pass "
            "the Task object as `task`."
        )
    return experiment, source


def get_task_source(task: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return the source and options given to `make_task`, or else `task, {}`."""
    return getattr(task, "origin", None) or (task, {})


def make_scheduler(
    experiment: Experiment,
    source: Any,
    min_device_count: int = 1,
    stored_inputs: StoredInputs | None = None,
) -> "SeedScheduler":
    """Import and configure JAX, build the task, and return a scheduler for it."""
    from halfsight.runner.scheduler import SeedScheduler
    from halfsight.training import devices

    # Devices come first, because importing the task's code may initialise JAX.
    devices.configure_devices(min_device_count)
    task = build_training_task(experiment, source, stored_inputs)
    return SeedScheduler(experiment, task)


def combine_callbacks(
    progress: ProgressCallback | None, on_metrics: MetricsCallback | None
) -> ProgressCallback:
    """Return a callback that passes statuses to `progress` and rows to `on_metrics`."""

    def dispatch_status(status: TrainingStatus) -> None:
        if progress:
            progress(status)
        if on_metrics and status.row:
            on_metrics(status.run, dict(status.row))

    return dispatch_status


def format_resume_hint(runs: Sequence[Run], experiment: Experiment) -> str:
    """Return the command or the Python call that resumes `runs`."""
    directory = str(runs[0].path if len(runs) == 1 else runs[0].path.parent)
    task, plugins = experiment.task_name, experiment.plugins
    if task.startswith(CUSTOM) or not all(map(is_importable, plugins.values())):
        arguments = [repr(directory)]
        if runs_user_code(task):
            arguments.append("task=task" if task.startswith(CUSTOM) else repr(task))
        names = {role: get_class_name(plugin) for role, plugin in plugins.items()}
        if method := names.pop(METHOD_ROLE, None):
            arguments.append(f"method={method}")
        if entries := ", ".join(f"{role!r}: {name}" for role, name in names.items()):
            arguments.append(f"settings={{'method': {{{entries}}}}}")
        return f"To continue, in Python:\n  halfsight.resume({', '.join(arguments)})"
    command = ["halfsight", "resume", directory, *[task] * runs_user_code(task)]
    flags = [format_plugin_flag(*item) for item in plugins.items()]
    return f"To continue:\n  {' '.join([shlex.join(command), *flags])}"
