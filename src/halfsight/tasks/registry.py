"""The registry of tasks by name. It loads without JAX."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.tasks.adapters import settings as external
from halfsight.tasks.battle import maps
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.dpomdp.settings import HorizonSettings
from halfsight.tasks.games import settings as games
from halfsight.tasks.spread import settings as spread
from halfsight.utils.imports import import_extra, is_import_path, resolve_import_path
from halfsight.utils.settings import Settings

# Name prefixes for tasks that were passed as Python objects.
CUSTOM = "custom/"
FACTORY = f"{CUSTOM}factory/"


def _reject_all(member: str) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Family:
    """Tasks named `family/member` that are made by one callable."""

    members: Callable[[], dict[str, str]]
    """A description of each member, or of the form of unlisted members."""
    settings: Callable[[str], type[Settings]]
    """The class of a member's settings."""
    task_path: str
    scripts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """A description of each scripted policy of its tasks."""
    accepts_member: Callable[[str], bool] = _reject_all
    """Whether a member that is not listed may exist."""
    resolve_member: Callable[[str], str] = str
    """Makes the path in a member absolute."""
    runs_user_code: Callable[[str], bool] = _reject_all
    """Whether making a member imports code that its name refers to."""
    runs_in_python: bool = False
    """Whether its tasks are stepped in Python instead of being compiled."""


def _make_adapter_family(
    family_name: str, form: str, description: str, settings: type[Settings]
) -> Family:
    return Family(
        lambda: {form: description},
        lambda _: settings,
        f"halfsight.tasks.adapters.builders:make_{family_name}_task",
        accepts_member=is_import_path if is_import_path(form) else bool,
        resolve_member=resolve_import_path,
        runs_user_code=is_import_path,
        runs_in_python=issubclass(settings, external.PythonEnvSettings),
    )


FAMILIES = {
    "battle": Family(
        maps.get_descriptions,
        lambda _: BattleSettings,
        "halfsight.tasks.battle.task:Battle",
        {"focus-fire": "battles: each agent attacks its nearest enemy until it dies"},
        accepts_member=maps.is_custom_map_name,
    ),
    "spread": Family(
        spread.get_descriptions,
        spread.get_settings_class,
        "halfsight.tasks.spread.make:make",
        {"oracle": "spread: steers to the best assignment of the true landmarks"},
    ),
    "game": Family(
        games.get_descriptions,
        games.get_settings_class,
        "halfsight.tasks.games.make:make",
    ),
    "dpomdp": Family(
        lambda: {"FILE": "a Dec-POMDP from a file in the .dpomdp format"},
        lambda _: HorizonSettings,
        "halfsight.tasks.dpomdp.task:make",
        accepts_member=bool,
        resolve_member=lambda member: str(Path(member).expanduser().resolve()),
    ),
    "pettingzoo": _make_adapter_family(
        "pettingzoo",
        "SOURCE:FACTORY",
        "a parallel environment; SOURCE is a module or a .py file",
        external.PythonEnvSettings,
    ),
    "gym": dataclasses.replace(
        _make_adapter_family(
            "gym",
            "ID",
            "a Gymnasium environment, for one agent or a tuple of them",
            external.PythonEnvSettings,
        ),
        runs_user_code=external.gym_runs_user_code,
        settings=external.get_gym_settings_class,
    ),
    "pymarl": _make_adapter_family(
        "pymarl",
        "SOURCE:FACTORY",
        "a MultiAgentEnv of PyMARL",
        external.PythonEnvSettings,
    ),
    "smac": _make_adapter_family(
        "smac", "MAP", "the real StarCraft II, through SMAC", external.SmacSettings
    ),
    "jaxmarl": _make_adapter_family(
        "jaxmarl", "NAME", "an environment of JaxMARL", external.ExternalSettings
    ),
    "smax": _make_adapter_family(
        "smax",
        "MAP",
        "JaxMARL's battles, against its script",
        external.ExternalSettings,
    ),
    "jax": _make_adapter_family(
        "jax",
        "SOURCE:FACTORY",
        "a halfsight.Task of your own",
        external.FactorySettings,
    ),
}


def get_descriptions() -> dict[str, str]:
    """Return a description of each task, by its full name."""
    return {
        f"{prefix}/{member}": description
        for prefix, family in FAMILIES.items()
        for member, description in family.members().items()
    }


def get_full_name(source: Any) -> str:
    """Return the name that a run records for a task name or a factory."""
    if not isinstance(source, str):
        function = getattr(source, "func", source)
        return FACTORY + getattr(function, "__name__", type(function).__name__)
    prefix, _, member = source.partition("/")
    if prefix not in FAMILIES or not member:
        return source
    return f"{prefix}/{FAMILIES[prefix].resolve_member(member)}"


def runs_user_code(name: str) -> bool:
    """Return whether making the task `name` imports user code."""
    return name.startswith(CUSTOM) or _find_family(name).runs_user_code(
        name.partition("/")[2]
    )


def runs_in_python(name: str) -> bool:
    """Return whether the task `name` is known to be stepped in Python."""
    family = FAMILIES.get(name.partition("/")[0])
    return family is not None and family.runs_in_python


def _find_family(name: str) -> Family:
    prefix, _, member = name.partition("/")
    family = FAMILIES.get(prefix)
    if family and (family.accepts_member(member) or member in family.members()):
        return family
    if family and family.runs_user_code is not _reject_all:
        [(form, description)] = family.members().items()
        raise UsageError(f"{name} is not of the form {prefix}/{form} ({description}).")
    known = get_descriptions()
    # A name without its family, such as `3m`, is not textually close to any task.
    suggestions = [task for task in known if task.endswith(f"/{name}")]
    suggestions += [f"dpomdp/{name}"] * name.lower().endswith(".dpomdp")
    suggestions += [f"pettingzoo/{name}"] * (is_import_path(name) and "/" not in name)
    if prefix == "battle" and "_vs_" in member.lower() and member != member.lower():
        suggestions.append(name.lower())
    raise make_unknown_name_error(
        "task", name, known, nearest=suggestions[0] if suggestions else None
    )


def get_settings_class(name: str) -> type[Settings]:
    if name.startswith(CUSTOM):
        return external.AutoRewardSettings if name.startswith(FACTORY) else Settings
    return _find_family(name).settings(name.partition("/")[2])


def make_task(source: Any, /, **options: Any) -> Any:
    """Make a task, as in `make_task("battle/3m", sight_range=6)`.

    Args:
        source: A task name, or a function that makes a PettingZoo, Gymnasium, PyMARL
            or JaxMARL environment, or a `Task`.
        **options: The task's settings. Any others are passed to its factory.

    Returns:
        The `Task`.

    Raises:
        UsageError: If the name or an option is invalid, or the environment is of an
            unsupported kind.
    """
    name = get_full_name(source)
    settings_class = get_settings_class(name)
    settings: Any = settings_class.parse(settings_class.normalise_keys(options), "task")
    if isinstance(source, str):
        source = name
        make = pkgutil.resolve_name(_find_family(name).task_path)
        task = make(name.partition("/")[2], settings)
    else:
        from halfsight.tasks.adapters.builders import make_task_from_factory

        task = make_task_from_factory(source, settings)
    task.origin = (source, settings.model_dump())
    return task


def is_task_source(task: Any) -> bool:
    """Return whether `task` is a name or a factory, as opposed to a `Task`."""
    return isinstance(task, str) or callable(task)


def resolve_task(source: Any, options: Mapping[str, Any]) -> Any:
    """Return the `Task` for a name, a factory or a `Task`."""
    if is_task_source(source):
        return make_task(source, **options)
    if options:
        raise UsageError("Options go with a task's name, not with a task already made.")
    from halfsight.core.validation import validate_task

    return validate_task(source)


def as_pettingzoo(task: Any, /, render_mode: str | None = None, **options: Any) -> Any:
    """Wrap a task as a PettingZoo parallel environment, for use in other libraries.

    Args:
        task: A task name or a `Task`.
        render_mode: None, or "rgb_array".
        **options: The task's settings.

    Returns:
        A `ParallelEnv` with `state()`, in which every agent gets the team's reward.

    Raises:
        UsageError: If the `pettingzoo` extra is missing, or an argument is invalid.
    """
    import_extra("pettingzoo", "pettingzoo", "as_pettingzoo")
    from halfsight.tasks.adapters.pettingzoo_export import TaskParallelEnv

    name = task if isinstance(task, str) else type(task).__name__
    return TaskParallelEnv(resolve_task(task, options), name, render_mode)
