"""Resolves the settings of a run from arguments, a config file and the recipe."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from halfsight.config.presets import Preset, get_preset_factors
from halfsight.config.recipes import list_recipe_layers
from halfsight.config.schedules import BUDGET_SCHEDULES
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.methods.base_settings import MethodSettings
from halfsight.methods.registry import Method, find_method
from halfsight.tasks.registry import get_full_name, get_settings_class
from halfsight.utils.files import PathLike, read_toml
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugin_options import match_option_names
from halfsight.utils.plugins import (
    METHOD_ROLE,
    Plugin,
    flatten_options,
    get_class_name,
    make_missing_plugin_error,
    nest_options,
)
from halfsight.utils.settings import (
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    Settings,
    normalise_keys,
)
from halfsight.utils.standard_names import find_setting_by_standard_name

if TYPE_CHECKING:
    from halfsight.core.learner import Learner
    from halfsight.core.task import Task

GROUPS = ("method", "task", "eval")
# What a run's config.toml records besides settings, so that it can serve as a config.
_RECORD_KEYS = ("format", "run", "code", "versions")

Episodes = Annotated[PositiveInt, Field(le=1_000_000)]


class EvalSettings(Settings):
    """Evaluation during training."""

    every: PositiveInt = 50_000
    """Environment steps between evaluations."""
    episodes: Episodes = 128
    """Episodes in each evaluation."""
    absolute: bool = False
    """Finally evaluate the best policy on ten times as many episodes, all new."""


def _parse_goals(value: Any) -> Any:
    if isinstance(value, str):
        metric, equals, threshold = value.partition("=")
        if not equals:
            raise ValueError("expected METRIC=VALUE, such as win_rate=0.9")
        value = {metric.strip(): threshold.strip()}
    return normalise_keys(value) if isinstance(value, Mapping) else value


def _to_list(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _validate_label(label: str) -> str:
    if not label.isprintable():
        raise ValueError("expected one line of printable characters")
    return label.strip()


class TrainSettings(Settings):
    """The top-level settings of a run."""

    steps: PositiveInt = 1_000_000
    """The budget, in environment steps."""
    seeds: Annotated[
        tuple[NonNegativeInt, ...],
        Field(min_length=1, max_length=200),
        BeforeValidator(_to_list),
    ] = (0,)
    """One run is trained for each."""
    stop_at: Annotated[dict[str, FiniteFloat], BeforeValidator(_parse_goals)] = Field(
        default_factory=dict
    )
    """End a run once each of these metrics is at least its value."""
    label: Annotated[str, Field(max_length=100), AfterValidator(_validate_label)] = ""
    """The method's name in reports."""
    tensorboard: bool = False
    """Log to TensorBoard as well."""
    preset: Preset = "none"
    """gpu multiplies the recipe's batch sizes and budget."""
    seeds_per_device: Annotated[NonNegativeInt, Field(le=200)] = 0
    """Maximum seeds batched on one device; 0 is 1 on a CPU and 16 on a GPU."""


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A method, a task, and every validated setting."""

    method_name: str
    task_name: str
    train_settings: TrainSettings
    method: MethodSettings
    task: Settings
    eval: EvalSettings
    budget_schedules: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The keys of `BUDGET_SCHEDULES` that the user did not set."""

    @property
    def method_entry(self) -> Method:
        """The method's registry entry."""
        return find_method(self.method_name)

    @property
    def plugin_references(self) -> dict[str, str]:
        """The import path of each plug-in by role, whether or not it is loaded."""
        references = self.method.get_plugin_references()
        if is_import_path(self.method_name):
            return {METHOD_ROLE: self.method_name} | references
        return references

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The plug-ins that are loaded, by role."""
        references = self.plugin_references.items()
        return {role: x for role, x in references if isinstance(x, Plugin)}

    @property
    def program_key(self) -> str:
        """A string that is equal for experiments that can share compiled programs."""
        traced = dict.fromkeys(self.method.get_traced_values(), "traced")
        method = self.method.model_dump() | traced
        task = self.task.model_dump()
        return repr(
            (self.method_name, method, self.task_name, task, self.eval.episodes)
        )

    def make_learner(self, task: "Task") -> "Learner":
        """Return the method's learner for `task`. It imports JAX."""
        return self.method_entry.learner(task, self.method)

    def to_config(self, seed: int) -> dict[str, Any]:
        """Return the settings of one seed, in the layout of a config file."""
        train_settings = {"seed": seed} | self.train_settings.model_dump(
            exclude={"seeds"}
        )
        return train_settings | {
            group: getattr(self, group).model_dump() for group in GROUPS
        }

    def is_finished(self, rows: Sequence[Mapping[str, int | float]]) -> bool:
        """Return whether a run ends with the last of these logged `rows`."""
        return any(
            row["step"] >= self.train_settings.steps or self.meets_goals(row)
            for row in rows[-1:]
        )

    def meets_goals(self, row: Mapping[str, int | float]) -> bool:
        """Return whether `row` meets `stop_at`, and follows at least one update."""
        step, goals = row["step"], self.train_settings.stop_at
        return (
            bool(goals)
            and self.method.count_updates_due(step, rollouts=min(step, 1)) > 0
            and all(row.get(name, -math.inf) >= x for name, x in goals.items())
        )


class RecordedSettings(dict[str, Any]):
    """A layer of settings that was read from a run's config.toml."""

    budget_schedules: Sequence[str] = ()


def resolve_experiment(
    method: object,
    task: str,
    *layers: Mapping[str, Any],
    plugins: Mapping[str, Plugin] | None = None,
) -> Experiment:
    """Apply `layers` in order on top of the recipe, and validate the result.

    Nothing is imported. `plugins` replaces the method, and any setting, of each role.
    """
    components = dict(plugins or {})
    method = components.pop(METHOD_ROLE, method)
    if not isinstance(method, str):
        raise UsageError(
            "A method is a name such as 'qmix', FILE.py:CLASS or a subclass of "
            f"halfsight.Learner, not {method!r}."
        )
    entry = find_method(method)
    task = get_full_name(task)
    settings_classes = {
        "train": TrainSettings,
        "method": entry.settings,
        "task": get_settings_class(task),
        "eval": EvalSettings,
    }
    overrides = _merge_layers(layers, settings_classes["task"])
    overrides["method"] |= components
    if isinstance(method, Plugin):
        overrides["method"] = match_option_names(method.cls, overrides["method"])
    defaults = {
        group: _get_defaults(settings_class)
        for group, settings_class in settings_classes.items()
    }
    defaults["method"] |= entry.defaults
    agents = 0
    if "agents" in settings_classes["task"].model_fields:
        agents = dict(settings_classes["task"].parse(overrides["task"], "task"))[
            "agents"
        ]
    recipe = _merge_layers(
        list_recipe_layers(method, task, agents), settings_classes["task"]
    )
    recipe = {group: defaults[group] | values for group, values in recipe.items()}
    preset = TrainSettings.parse(
        {"preset": overrides["train"].get("preset", "none")}
    ).preset
    for group, factors in get_preset_factors(preset, task).items():
        for name in factors.keys() & recipe[group].keys():
            recipe[group][name] *= factors[name]
    # A setting that a run does not record is newer than the run. Its default is how
    # things worked before, whatever today's recipe says.
    recorded = next((x for x in layers if isinstance(x, RecordedSettings)), None)
    base = recipe if recorded is None else defaults
    groups = {group: base[group] | values for group, values in overrides.items()}
    train_settings = _parse_train_settings(groups["train"], entry.settings)
    if len(set(train_settings.seeds)) < len(train_settings.seeds):
        raise UsageError(
            f"The seeds {list(train_settings.seeds)} repeat. Give each once."
        )
    budget_schedules = _find_budget_schedules(layers, settings_classes)
    if "steps" in overrides["train"] and train_settings.steps != (recorded or {}).get(
        "steps"
    ):
        for key in budget_schedules:
            group, name = key.split(".")
            groups[group][name] = BUDGET_SCHEDULES[key](
                train_settings.steps, recipe[group][name]
            )
    groups["method"] = nest_options(groups["method"])
    settings: list[Any] = [
        settings_classes[group].parse(groups[group], group) for group in GROUPS
    ]
    return Experiment(
        method, task, train_settings, *settings, budget_schedules=budget_schedules
    )


def _get_defaults(settings_class: type[Settings]) -> dict[str, Any]:
    return flatten_options(settings_class.model_construct().model_dump())


def _find_budget_schedules(
    layers: Sequence[Mapping[str, Any]], settings_classes: Mapping[str, type[Settings]]
) -> tuple[str, ...]:
    """Return the method's schedules that the user has set in none of the `layers`."""
    keys = {
        f"{group}.{name}"
        for group in GROUPS
        for name in settings_classes[group].model_fields
    }
    for layer in layers:
        if isinstance(layer, RecordedSettings):
            keys &= set(layer.budget_schedules)
        else:
            groups = _merge_layers([layer], settings_classes["task"])
            keys -= {f"{group}.{name}" for group in GROUPS for name in groups[group]}
    return tuple(key for key in BUDGET_SCHEDULES if key in keys)


def _merge_layers(
    layers: Sequence[Mapping[str, Any]], task_settings: type[Settings]
) -> dict[str, dict[str, Any]]:
    """Return the merged values by group, with top-level ones under "train"."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in ("train", *GROUPS)}
    for layer in layers:
        for name, value in normalise_keys(layer).items():
            if name not in GROUPS:
                groups["train"]["seeds" if name == "seed" else name] = value
            elif isinstance(value, Mapping) and name == "task":
                groups[name] |= task_settings.normalise_keys(value)
            elif isinstance(value, Mapping):
                groups[name] |= normalise_keys(flatten_options(value))
            else:
                raise UsageError(
                    f"{name} must be a table of settings, headed [{name}] in a file, "
                    f"not {value!r}. The method and the task are named in the command."
                )
    return groups


def _parse_train_settings(
    values: dict[str, Any], method: type[Settings]
) -> TrainSettings:
    for name in values.keys() - TrainSettings.model_fields.keys():
        if name not in method.model_fields:
            known = [*TrainSettings.model_fields, *GROUPS]
            suggestion = find_setting_by_standard_name(name, known)
            if match := find_setting_by_standard_name(name, method.model_fields):
                suggestion = f"method.{match}"
            raise make_unknown_name_error("setting", name, known, suggestion)
        raise UsageError(f"{name} is a setting of the method: put it under [method].")
    return TrainSettings.parse(values)


def read_config(path: PathLike, method: str) -> dict[str, Any]:
    """Read a user's config file, or the config.toml of a run of the method `method`."""
    config = read_toml(path)
    match config:
        # Its mixer or critic would silently turn this method into that one.
        case {"run": {"method": str(other)}} if get_class_name(other) != get_class_name(
            method
        ):
            raise UsageError(
                f"{path} is the record of a run of {other}, not of {method}. "
                "Copy the settings that you want into a file of their own."
            )
    settings = {
        name: value for name, value in config.items() if name not in _RECORD_KEYS
    }
    match config:
        case {"run": dict(record), "method": dict()}:
            settings = RecordedSettings(settings)
            if isinstance(keys := record.get("budget_schedules"), list):
                settings.budget_schedules = list(map(str, keys))
    return settings


def check_imports_are_explicit(
    experiment: Experiment, source: str = "The config"
) -> None:
    """Refuse a plug-in that only `source` names, since a file may be untrusted."""
    references, plugins = experiment.plugin_references, experiment.plugins
    if missing := {role: x for role, x in references.items() if role not in plugins}:
        raise make_missing_plugin_error(missing, source)
