"""The method, task and fixed settings of a search, from which each trial is derived."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from halfsight.api.plugins import import_plugins
from halfsight.api.train import get_task_source
from halfsight.config.experiment import (
    GROUPS,
    Experiment,
    check_imports_are_explicit,
    read_config,
    resolve_experiment,
)
from halfsight.errors import UsageError
from halfsight.studies.cost_estimator import CostEstimator
from halfsight.studies.pickled_code import PickledCode
from halfsight.tasks.registry import CUSTOM, get_full_name, is_task_source
from halfsight.tuning.settings import FIRST_TUNING_SEED
from halfsight.tuning.space import Domain, Range, Space, Values
from halfsight.utils.files import PathLike
from halfsight.utils.plugins import METHOD_ROLE, flatten_options, nest_options
from halfsight.utils.settings import normalise_key, normalise_keys


class TuningProblem:
    """Resolves the experiment of any values of the searched settings.

    Args:
        method: As for `train`.
        task: As for `train`.
        config: As for `train`. Its `seeds` and `stop_at` do not apply.
        settings: As for `train`.
        overrides: Top-level settings, which take precedence over `settings`.

    Attributes:
        task_source: A task's name, an environment factory or a `Task`.
        base: The experiment of the given settings and the recipe.

    Raises:
        UsageError: If a setting is invalid, or a seed is reserved for reporting.
    """

    def __init__(
        self,
        method: str | type,
        task: Any,
        config: PathLike | None,
        settings: Mapping[str, Any],
        overrides: Mapping[str, Any],
    ) -> None:
        source, task_options = get_task_source(task)
        if isinstance(source, str) and source.startswith(CUSTOM):
            raise UsageError(
                f"{source} cannot be loaded by name. Pass it as an object."
            )
        is_named = is_task_source(source)
        name = get_full_name(source) if is_named else CUSTOM + type(source).__name__
        self.task_source = name if isinstance(source, str) else source
        self._plugins = import_plugins(method, settings)
        self._names = (self._plugins.get(METHOD_ROLE, method), name)
        self._layers = (
            {} if config is None else read_config(config, str(self._names[0])),
            {"task": task_options, "seeds": [FIRST_TUNING_SEED], "stop_at": {}},
            settings,
            overrides,
        )
        self._estimator = CostEstimator()
        self.base = self.resolve({})
        _check_train_settings(self.base)
        # This fails now, rather than in a trial, if the code cannot be pickled.
        PickledCode.pack(self.task_source, self._plugins)

    def resolve(self, values: Values, **train_settings: Any) -> Experiment:
        """Return `base` with the method's `values` and top-level `train_settings`.

        Raises:
            UsageError: If the result is invalid.
        """
        layers = (*self._layers, {"method": values}, train_settings)
        experiment = resolve_experiment(*self._names, *layers, plugins=self._plugins)
        check_imports_are_explicit(experiment, "The config or search space")
        return experiment

    def estimate_cost(self, experiment: Experiment) -> tuple[float, int]:
        """Return the seconds and the bytes of one run, or raise if it cannot start."""
        return self._estimator.estimate_cost(experiment, self.task_source)

    def list_metric_keys(self) -> list[str]:
        """Return the keys of the policy's metrics in each evaluation."""
        from halfsight.training.evaluator import get_metric_keys
        from halfsight.utils.trees import eval_shapes

        self.estimate_cost(self.base)
        task = self._estimator.get_task(self.base, self.task_source)
        learner = self.base.make_learner(task)
        return get_metric_keys(task, learner.get_controller(eval_shapes(learner.init)))

    def get_initial_values(self, space: Space) -> Values:
        """Return the first trial's values: those given, or else the recipe's."""
        return {name: _get_method_value(self.base, name) for name in space}

    def validate_space(self, space: Space) -> Space:
        """Return `space` with each bound and choice converted to its setting's type.

        Raises:
            UsageError: If a setting is unknown, or rejects a bound or a choice.
        """
        try:
            return {name: self._validate_domain(name, space) for name in space}
        except UsageError as error:
            raise UsageError(f"In the search space: {error}") from None

    def make_config(self, values: Values) -> dict[str, Any]:
        """Return `values` and the given settings, without a budget or a seed."""
        experiment = self.resolve(values)
        config = experiment.train_settings.model_dump(
            include={"label", "preset"}, exclude_defaults=True
        )
        layers = [normalise_keys(x) for x in (*self._layers, {"method": values})]
        for group in GROUPS:
            given_names = {
                normalise_key(name)
                for layer in layers
                for name in flatten_options(layer.get(group, {}))
            }
            resolved = flatten_options(getattr(experiment, group).model_dump())
            table = {
                name: value
                for name, value in resolved.items()
                if normalise_key(name) in given_names
                and f"{group}.{name}" not in experiment.budget_schedules
            }
            if table and group != "eval":
                config[group] = nest_options(table)
        return config

    def _validate_domain(self, name: str, space: Space) -> Domain:
        if name in self._plugins:
            raise UsageError(
                f"method.{name} is given as a plug-in, so it cannot be searched. Tune "
                "each one separately."
            )
        domain = space[name]
        values = [self._convert_value(name, x, space) for x in _list_probes(domain)]
        if not isinstance(domain, Range):
            return [x for index, x in enumerate(values) if x not in values[:index]]
        if not all(type(value) in (int, float) for value in values):
            raise UsageError(f"method.{name} is not a number. List its choices.")
        return domain._replace(low=values[0], high=values[1])

    def _convert_value(self, name: str, value: Any, space: Space) -> Any:
        """Validate `value` alone or, failing that, with another searched value."""
        for other_values in _list_other_values(name, space):
            with contextlib.suppress(UsageError):
                return self._resolve_value(name, other_values | {name: value})
        return self._resolve_value(name, {name: value})

    def _resolve_value(self, name: str, values: Values) -> Any:
        self.estimate_cost(experiment := self.resolve(values))
        return _get_method_value(experiment, name)


def _list_probes(domain: Domain) -> list[Any]:
    return [domain.low, domain.high] if isinstance(domain, Range) else domain


def _list_other_values(name: str, space: Space) -> Iterator[Values]:
    yield {}
    for other_name in space.keys() - {name}:
        yield from ({other_name: value} for value in _list_probes(space[other_name]))


def _get_method_value(experiment: Experiment, name: str) -> Any:
    return normalise_keys(flatten_options(experiment.method.model_dump()))[name]


def _check_train_settings(experiment: Experiment) -> None:
    settings = experiment.train_settings
    if min(settings.seeds) < FIRST_TUNING_SEED:
        raise UsageError(
            f"Tuning seeds must be at least {FIRST_TUNING_SEED}, got "
            f"{min(settings.seeds)}. Lower seeds are reserved for reported results."
        )
    if settings.stop_at:
        raise UsageError("stop_at cannot be set: every trial has the same budget.")
