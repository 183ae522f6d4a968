"""`check`: validates a task from random episodes, and any plug-ins on it."""

import contextlib
import dataclasses
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from halfsight.api.controllers import prepare_task
from halfsight.api.evaluate import EvaluateOptions
from halfsight.api.train import resolve_arguments
from halfsight.config.experiment import Experiment
from halfsight.errors import UsageError
from halfsight.methods.registry import list_compatible_methods
from halfsight.runner.training_task import build_training_task
from halfsight.utils.files import PathLike
from halfsight.utils.plugins import METHOD_ROLE, get_class_name


class CheckResult(NamedTuple):
    """What `check` found."""

    properties: dict[str, str]
    """A description of the agents, spaces, state, rewards, episodes and speed."""
    warnings: list[str]
    """Findings that do not prevent training, but may be unintended."""
    methods: list[str]
    """The names of the compatible methods."""


@dataclasses.dataclass
class _EpisodeSummary:
    """Running totals of one episode. No step is kept, as one may hold many images."""

    step_count: int = -1
    total_reward: float = 0.0
    obs_checksum: int = 0
    terminated: bool = False
    truncated: bool = False
    has_reward: bool = False
    has_absent_agent: bool = False
    has_illegal_action: bool = False

    def add_step(self, step: Any) -> None:
        """Add a `Step` of NumPy arrays. The first is the one that `reset` returned."""
        self.step_count += 1
        self.total_reward += float(step.reward)
        self.obs_checksum = zlib.crc32(step.obs.tobytes(), self.obs_checksum)
        self.terminated, self.truncated = bool(step.terminated), bool(step.truncated)
        self.has_reward |= bool(step.reward)
        if not (self.terminated or self.truncated):
            self.has_absent_agent |= not step.alive.all()
            self.has_illegal_action |= not step.legal[step.alive].all()


def check(
    task: Any,
    *,
    episodes: int | float | str | None = None,
    seed: int | str | None = None,
    task_options: Mapping[str, Any] | None = None,
    method: str | type | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> CheckResult:
    """Run random episodes of a task, and validate every step.

    With `method`, also train for a few updates, and check its plug-ins: their shapes,
    that finite gradients reach every parameter, and that a mixer is monotone.

    Args:
        task: A task name, a factory or a `Task`.
        episodes: The number of episodes; 5 by default.
        seed: Determines the episodes; 0 by default.
        task_options: The options of the task, or the arguments of its factory.
        method: As for `train`.
        config: As for `train`. It requires `method`.
        settings: As for `train`. It requires `method`.

    Returns:
        The task's `properties`, any `warnings`, and the compatible `methods`.

    Raises:
        UsageError: On an invalid step. It names the episode, step, agent and field.
            On an invalid plug-in, it names the class, its method and what was expected.
    """
    options = EvaluateOptions.from_arguments(
        episodes=5 if episodes is None else episodes, seed=seed
    )
    experiment = source = None
    if method is not None:
        layer = {"task": task_options or {}}
        experiment, source = resolve_arguments(method, task, config, settings, layer)
        task, task_options = source, experiment.task.model_dump()
    elif config is not None or any((settings or {}).values()):
        raise UsageError("Name the method that the settings are for: --method METHOD.")
    task = prepare_task(task, task_options or {})

    import jax

    from halfsight.core.grids import check_uint8_grids
    from halfsight.tasks.adapters.common.python_task import PythonEnvTask
    from halfsight.training.episode import EpisodeStepper
    from halfsight.training.evaluator import RandomController

    if isinstance(task, PythonEnvTask):
        task.check_episodes_end()
    stepper, warnings = (
        EpisodeStepper(task, RandomController(task.spec)),
        dict.fromkeys(task.setup_warnings),
    )

    def run_episode(index: int) -> _EpisodeSummary:
        key = jax.random.fold_in(jax.random.key(options.seed), index)
        summary = _EpisodeSummary()
        try:
            for episode_step in stepper.run_episode(key):
                warnings.update(dict.fromkeys(task.get_warnings()))
                step = _validate_step(jax.device_get(episode_step.step), task.names)
                check_uint8_grids(task.spec.grids, step.obs)
                summary.add_step(step)
        except UsageError as error:
            raise UsageError(
                f"In episode {index + 1}, step {summary.step_count + 1}: {error}"
            ) from None
        return summary

    with contextlib.closing(task):
        summaries = [run_episode(index) for index in range(options.episodes)]
        start_time = time.perf_counter()
        repeated = run_episode(0)
        seconds = (time.perf_counter() - start_time) / (repeated.step_count + 1)
    if repeated.obs_checksum != summaries[0].obs_checksum:
        warnings["One seed gave two different episodes: reset may ignore its seed."] = (
            None
        )
    properties = _summarise_properties(
        task, summaries, getattr(task, "step_seconds", None) or seconds
    )
    if experiment is not None:
        properties |= _check_method(experiment, source)
    return CheckResult(
        properties,
        [*warnings, *_find_warnings(task, summaries)],
        list_compatible_methods(task.capabilities),
    )


def _check_method(experiment: Experiment, source: Any) -> dict[str, str]:
    from halfsight.training.learner_check import check_learner

    plugin = experiment.plugins.get(METHOD_ROLE)
    name = plugin and get_class_name(plugin)
    with contextlib.closing(build_training_task(experiment, source)) as task:
        learner = experiment.make_learner(task)
        results = check_learner(task, learner, experiment.method, name)
    return {
        "method": f"{name or experiment.method_name} trains, with finite losses"
    } | results


def _validate_step(step: Any, names: list[str]) -> Any:
    import numpy as np

    is_done = step.terminated or step.truncated
    for name, obs, legal, alive in zip(
        names, step.obs, step.legal, step.alive, strict=True
    ):
        if not np.isfinite(obs).all():
            feature = np.isfinite(obs).argmin()
            raise UsageError(
                f"The observation of {name} is {obs[feature]} at index {feature}."
            )
        if alive and not is_done and not legal.any():
            raise UsageError(f"The action_mask of {name} allows no action.")
    for field in ("state", "reward"):
        if not np.isfinite(getattr(step, field)).all():
            raise UsageError(f"The {field} holds a NaN or infinity.")
    return step


def _find_warnings(task: Any, summaries: list[_EpisodeSummary]) -> list[str]:
    conditions = {
        "An episode was neither terminated nor truncated at its limit, "
        f"{task.spec.limit}: training would never start another.": any(
            not (summary.terminated or summary.truncated) for summary in summaries
        ),
        "Every reward was 0, so learning may be slow to start.": not any(
            summary.has_reward for summary in summaries
        ),
    }
    return [warning for warning, is_true in conditions.items() if is_true]


def _describe_entities(spec: Any) -> list[str]:
    """Return a line for each set, and for each block of targets that is not a set."""
    suffixes = dict.fromkeys(spec.sets, "")
    for first_action, start, count, size in spec.targets:
        actions = f"{first_action}:{first_action + count}"
        suffixes[start, count, size] = f", targeted by actions {actions}"
    return [
        f"{count} of size {size} at features {start}:{start + count * size}{suffix}"
        for (start, count, size), suffix in sorted(suffixes.items())
    ]


def _summarise_properties(
    task: Any, summaries: list[_EpisodeSummary], step_seconds: float
) -> dict[str, str]:
    spec, task_properties = task.spec, task.get_properties()
    lengths = [summary.step_count for summary in summaries]
    terminated_count = sum(summary.terminated for summary in summaries)
    returns = [summary.total_reward for summary in summaries]
    has_absent_agent = any(summary.has_absent_agent for summary in summaries)
    has_illegal_action = any(summary.has_illegal_action for summary in summaries)
    limit = f"of at most {spec.limit:,}" if task.has_limit else "with no stated limit"
    actions = "choices" if spec.bounds is None else f"numbers within {spec.bounds}"
    return {
        "agents": f"{spec.agents}: {', '.join(task.names)}"
        + ("; some leave or join" if has_absent_agent else ""),
        **task_properties,
        "observations": f"{spec.obs_size} numbers for each agent",
        "entities": "\n".join(_describe_entities(spec)) or "none declared",
        "grids": "\n".join(map(str, spec.grids)) or "none",
        "actions": f"{spec.actions} {actions}",
        "masks": "some actions are illegal at times"
        if has_illegal_action
        else "none seen",
        "state": f"{spec.state_size} numbers: {task_properties['state']}",
        "episode lengths": f"{min(lengths)} to {max(lengths)} steps, {limit}; "
        f"{terminated_count} terminated, {len(summaries) - terminated_count} truncated",
        "random return": f"{sum(returns) / len(returns):.4g}",
        "speed": f"{1 / step_seconds:,.0f} steps a second, for a single environment",
    }
