"""Resolves a command's POLICY and TASK to a controller and a task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfsight.api.plugins import import_policy_plugins
from halfsight.api.train import get_task_source
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.storage.code_identity import CodeIdentity, identify_task
from halfsight.storage.provenance import check_layout, warn_of_changed_code
from halfsight.storage.run_directory import Run
from halfsight.storage.task_options import is_same_factory
from halfsight.tasks.registry import (
    CUSTOM,
    FAMILIES,
    get_full_name,
    get_settings_class,
    is_task_source,
    resolve_task,
)
from halfsight.utils import imports
from halfsight.utils.file_hash import hash_file, is_installed
from halfsight.utils.files import PathLike
from halfsight.utils.plugins import Plugin

SCRIPTS = {"random": "each agent samples uniformly among its legal actions"} | {
    name: description
    for family in FAMILIES.values()
    for name, description in family.scripts.items()
}


def load_controller_and_task(
    command: str,
    policy: PathLike,
    task: Any,
    best: bool,
    options: Mapping[str, Any],
    method: object,
    settings: Mapping[str, Any] | None,
) -> tuple[Any, Any]:
    run = _find_run(policy)
    if run is not None:
        task = run.resolve_task_source(task, command)
    elif method is not None or any((settings or {}).values()):
        raise UsageError(f"Only a run has plug-ins, and {policy} is a script.")
    elif best:
        raise UsageError(f"Only a run has a best policy, and {policy} is a script.")
    elif task is None:
        raise UsageError(f"Name a task, as in: halfsight {command} {policy} battle/3m")
    source, task = get_task_source(task)[0], prepare_task(task, options, run)
    if run is None:
        return _make_scripted_controller(str(policy), task), task
    plugins = import_policy_plugins(run, method, settings)
    controller = _load_run_controller(run, task, best, plugins)
    if is_same_factory(run.get_method_and_task()[1], source) and (
        identity := _identify_like(run, source)
    ):
        warn_of_changed_code(run, {"task": identity})
    return controller, task


def _identify_like(run: Run, source: Any) -> CodeIdentity | None:
    """Identify `source` as `run` identified its task: by name, or as an object."""
    was_object = run.get_method_and_task()[1].startswith(CUSTOM)
    if isinstance(source, str) and was_object:
        return identify_task(imports.import_object(source.partition("/")[2]))
    identity = identify_task(source)
    if identity is None or isinstance(source, str) or was_object:
        return identity
    if identity.file is None or is_installed(identity.file):
        return None
    return identity._replace(hash=hash_file(identity.file), arguments="")


def prepare_task(task: Any, options: Mapping[str, Any], run: Run | None = None) -> Any:
    """Validate `options` before JAX loads, configure the devices, and make the task."""
    if is_task_source(task):
        settings_class = get_settings_class(get_full_name(task))
        settings_class.parse(options := settings_class.normalise_keys(options), "task")
    from halfsight.training import devices

    devices.configure_devices()
    return (
        resolve_task(task, options) if run is None else run.make_task(task, **options)
    )


def _find_run(policy: PathLike) -> Run | None:
    if policy in SCRIPTS:
        return None
    path = Path(policy).expanduser()
    if not path.exists() and len(path.parts) == 1:
        error = make_unknown_name_error("policy", str(policy), SCRIPTS)
        raise UsageError(f"{error} Or give a run directory.")
    return Run.open(path)


def _make_scripted_controller(name: str, task: Any) -> Any:
    from halfsight.training.evaluator import RandomController

    scripts = {"random": RandomController(task.spec), **task.get_scripts()}
    if name not in scripts:
        raise UsageError(
            f"This task has no {name} policy. It has: {', '.join(scripts)}."
        )
    return scripts[name]


def _load_run_controller(
    run: Run, task: Any, best: bool, plugins: Mapping[str, Plugin]
) -> Any:
    from halfsight.storage.policy_file import load_resized_controller

    path = run.policy_file(best=best)
    controller, is_resized = load_resized_controller(path, task, plugins)
    task.adopt_inputs(controller.spec)
    if not is_resized:
        _check_policy_fits(run, controller, task)
    return controller


def _check_policy_fits(run: Run, controller: Any, task: Any) -> None:
    expected_sizes, actual_sizes = (
        f"{spec.agents} agents, {spec.obs_size} features and {spec.actions} "
        + ("actions" if spec.bounds is None else f"numbers within {spec.bounds}")
        for spec in (controller.spec, task.spec)
    )
    if expected_sizes != actual_sizes:
        raise UsageError(
            f"The policy in {run.path} is for {expected_sizes}, but this task has "
            f"{actual_sizes}."
        )
    check_layout(run, task)
    # Two line-ups of one width can split it differently between enemies and allies.
    for expected, actual in zip(
        controller.spec.targets[:1], task.spec.targets, strict=False
    ):
        if expected != actual:
            raise UsageError(
                f"{run.path} was trained on another observation layout: each agent had "
                f"{expected[2]} targets of {expected[3]} features from index "
                f"{expected[1]}, and has {actual[2]} of {actual[3]} from {actual[1]}."
            )
