"""The checks that a stored run has the settings that are specified for it."""

import os
from typing import Any

from halfsight.config.experiment import GROUPS, Experiment
from halfsight.errors import UsageError
from halfsight.storage.run_directory import Run
from halfsight.utils.files import PathLike
from halfsight.utils.plugins import METHOD_ROLE, flatten_options, get_class_name


def check_same_names(run: Run, expected: Experiment) -> None:
    """Check that `run` has the task, the method and the plug-ins of `expected`.

    The files that define them may have moved or changed.

    Raises:
        UsageError: If a name differs.
    """
    method, task = Run.open(run.path).get_method_and_task()
    if not run.is_same_task(expected.task_name):
        raise make_conflict_error(run, "the task", task, expected.task_name)
    old = {METHOD_ROLE: method} | run.plugin_references
    new = {METHOD_ROLE: expected.method_name} | expected.plugin_references
    for role in old | new:
        if get_class_name(old.get(role, "")) != get_class_name(new.get(role, "")):
            name = "the method" if role == METHOD_ROLE else f"method.{role}"
            raise make_conflict_error(
                run,
                name,
                old.get(role, run.config["method"].get(role)),
                new.get(role, getattr(expected.method, role, None)),
            )


def check_same_settings(run: Run, expected: Experiment) -> None:
    """Check that `run`, which passes `check_same_names`, can continue as `expected`.

    Only `steps`, and the schedules derived from it, may differ. Otherwise the study's
    file would no longer describe its results.

    Raises:
        UsageError: If another setting differs, or `run` has passed a lowered `steps`.
    """
    steps, config, plugins = expected.train_settings.steps, run.config, expected.plugins
    actual = run.load_experiment({"steps": steps}, plugins=plugins)
    old, new = map(_flatten_settings, (actual, expected))
    if (stored_steps := config.get("steps", 0)) > steps:
        rows, stored = run.metrics, run.load_experiment(plugins=plugins)
        if actual.is_finished(rows[:-1]) or stored.is_finished(rows):
            old["steps"], new["steps"] = stored_steps, steps
    # A run that does not record `budget_schedules` keeps its stored schedules.
    ignored_names = set(expected.budget_schedules)
    if "budget_schedules" in config["run"]:
        ignored_names &= set(actual.budget_schedules)
    elif new.get("task.team_reward") == "auto":
        # Such a run also predates the default `team_reward = "auto"`.
        ignored_names.add("task.team_reward")
    for name in old | new:
        if old.get(name) != new.get(name) and name not in ignored_names:
            raise make_conflict_error(run, name, old.get(name), new.get(name))


def make_conflict_error(
    path: PathLike, name: str, old: object, new: object
) -> UsageError:
    """Return the error for the directory `path`, whose setting `name` has changed."""
    return UsageError(
        f"{os.fspath(path)} was run with {name} = {old!r}, and is now given {new!r}. "
        "Restore that value, or choose another --out."
    )


def _flatten_settings(experiment: Experiment) -> dict[str, Any]:
    settings = experiment.train_settings.model_dump(include={"stop_at", "label"})
    for group in GROUPS:
        values = flatten_options(getattr(experiment, group).model_dump())
        settings |= {f"{group}.{name}": value for name, value in values.items()}
    return settings
