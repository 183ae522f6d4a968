"""Builds the task that a run trains on, and checks that the method supports it."""

from typing import TYPE_CHECKING, Any, NamedTuple

from halfsight.config.experiment import Experiment
from halfsight.errors import UsageError
from halfsight.methods.registry import check_compatibility, find_method
from halfsight.storage.run_directory import Run
from halfsight.tasks.adapters.settings import ExternalSettings
from halfsight.tasks.registry import resolve_task
from halfsight.utils.imports import import_extra

if TYPE_CHECKING:
    from halfsight.core.task import Task
    from halfsight.core.types import Spec


class StoredInputs(NamedTuple):
    """How an adapter encoded observations and states when a run started."""

    spec: "Spec"
    has_layout_record: bool


def read_stored_inputs(run: Run, experiment: Experiment) -> StoredInputs | None:
    """Return a run's input encoding, or None if it has no policy file or no adapter."""
    if not isinstance(experiment.task, ExternalSettings):
        return None
    if not run.policy_file().exists():
        return None
    from halfsight.storage.policy_file import read_policy_spec

    return StoredInputs(read_policy_spec(run.policy_file()), run.layout_file.exists())


def build_training_task(
    experiment: Experiment, source: Any, stored_inputs: StoredInputs | None = None
) -> "Task":
    """Build a task with the experiment's options, without a state if none is needed.

    Args:
        experiment: The settings.
        source: A task's name, an environment's factory or a `Task`.
        stored_inputs: For a resumed run, the input encoding to reproduce.

    Raises:
        UsageError: See `check_task_compatibility`.
    """
    options = experiment.task.model_dump()
    task = resolve_task(source, options)
    if stored_inputs and not stored_inputs.has_layout_record:
        from halfsight.storage.migrations.adapter_options import migrate_adapter_options

        changes = migrate_adapter_options(stored_inputs.spec, task.spec)
        if changes := {key: value for key, value in changes.items() if key in options}:
            task = resolve_task(source, options | changes)
    check_task_compatibility(experiment, task)
    has_stored_state = stored_inputs and stored_inputs.spec.state_size != 1
    if not experiment.method.needs_state and not has_stored_state:
        task.drop_state()
    if stored_inputs:
        task.adopt_inputs(stored_inputs.spec)
    return task


def check_task_compatibility(experiment: Experiment, task: "Task") -> None:
    """Check that `experiment` can run on `task`.

    Raises:
        UsageError: The task lacks a capability or a step limit that the method needs,
            or TensorBoard logging is requested and not installed.
    """
    if experiment.train_settings.tensorboard:
        import_extra("tensorboardX", "tensorboard", "--tensorboard")
    method = experiment.method_name
    has_discrete_option = "discrete" in type(experiment.task).model_fields
    needs_discrete = (
        "discrete" in set(find_method(method).required_capabilities) - task.capabilities
    )
    hint = (
        " Try --task.discrete true." if has_discrete_option and needs_discrete else ""
    )
    check_compatibility(
        method, experiment.method, experiment.task_name, task.capabilities, hint
    )
    if experiment.method.whole_episodes and not task.has_limit:
        raise UsageError(
            "method.whole_episodes needs a step limit to size the replay buffer, and "
            f"{experiment.task_name} declares none. Set one with --task.step-limit."
        )
