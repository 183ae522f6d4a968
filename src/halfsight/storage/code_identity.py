"""What identifies the user's code, or data file, that a run is trained on."""

import functools
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from halfsight.tasks.registry import runs_user_code
from halfsight.utils import imports
from halfsight.utils.file_hash import hash_file, is_installed
from halfsight.utils.object_hash import (
    describe_arguments,
    get_closure,
    get_source_file,
    hash_definition,
)
from halfsight.utils.plugins import Plugin, get_class_name, is_importable


class CodeIdentity(NamedTuple):
    name: str
    """The factory or class, or "" for a data file."""
    file: Path | None
    hash: str
    """Of the file if the code was given by name, and of its definition otherwise."""
    arguments: str = ""
    """Those that a task's constructor took, or that a factory has bound."""

    def to_table(self, run_directory: Path) -> dict[str, str]:
        """Return its entry under [code] in the config.toml in `run_directory`."""
        path = ""
        if self.file is not None and not is_installed(self.file):
            path = Path(os.path.relpath(self.file, run_directory.resolve())).as_posix()
        table = {"path": path, "name": self.name, "hash": self.hash}
        return {
            key: x for key, x in (table | {"arguments": self.arguments}).items() if x
        }

    def matches(self, table: Mapping[str, Any]) -> bool:
        return (self.hash, self.arguments) == (
            table.get("hash"),
            table.get("arguments", ""),
        )


def identify_code(
    task: Any,
    plugins: Mapping[str, Plugin],
    recorded_references: Mapping[str, str] | None = None,
) -> dict[str, CodeIdentity]:
    """Return the identity of the "task", if it is the user's, and of each plug-in.

    It imports the code that `task` names, so that may not come from a stored run.

    Args:
        task: A name, a factory, a `Task`, or None to identify only the plug-ins.
        plugins: The loaded plug-ins, by role.
        recorded_references: Those of a run that the result will be compared with.
    """
    references = dict(plugins) | dict(recorded_references or {})
    identities = {
        role: _identify_plugin(plugin, references[role])
        for role, plugin in plugins.items()
    }
    if task is not None and (identity := identify_task(task)):
        identities["task"] = identity
    return identities


def _identify_plugin(plugin: Plugin, recorded_reference: str) -> CodeIdentity:
    """Identify `plugin` by its file, unless it was recorded as a class in a script."""
    file, name = get_source_file(plugin.cls), get_class_name(plugin)
    if file is None or not is_importable(recorded_reference):
        return CodeIdentity(name, file, hash_definition(plugin.cls))
    return CodeIdentity(name, file, hash_file(file))


def identify_task(task: Any) -> CodeIdentity | None:
    """`task` is a name, a factory or a `Task`. Built-in tasks give None."""
    if not isinstance(task, str):
        return _identify_object(task)
    family, _, member = task.partition("/")
    if family == "dpomdp":
        file = Path(member).expanduser().resolve()
        return CodeIdentity("", file, hash_file(file))
    return _identify_reference(member) if runs_user_code(task) else None


def unwrap_task(task: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class or function of a `Task` or factory, and its arguments."""
    definition, positional, keywords = task, (), {}
    if isinstance(task, functools.partial):
        definition, positional, keywords = task.func, task.args, task.keywords
    elif inspect.isfunction(task):
        return task, get_closure(task) | _bind_arguments(task, (), {})
    elif inspect.ismethod(task):
        return task.__func__, {"self": vars(task.__self__)}
    elif not inspect.isclass(task):
        definition = type(task)
        positional, keywords = getattr(task, "constructor_arguments", ((), vars(task)))
    return definition, _bind_arguments(definition, positional, keywords)


def _bind_arguments(
    definition: Any, positional: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Name the arguments, so that equal calls are recorded alike."""
    if inspect.isclass(definition):
        definition = functools.partial(definition.__init__, None)
    try:
        bound = inspect.signature(definition).bind_partial(*positional, **keywords)
    except (TypeError, ValueError):
        return dict(keywords)
    bound.apply_defaults()
    return {name: x for name, x in bound.arguments.items() if not _is_empty(x)}


def _is_empty(value: Any) -> bool:
    return isinstance(value, tuple | dict) and not value


def _identify_object(task: Any) -> CodeIdentity:
    definition, arguments = unwrap_task(task)
    return CodeIdentity(
        getattr(definition, "__name__", type(definition).__name__),
        get_source_file(definition),
        hash_definition(definition),
        describe_arguments(arguments),
    )


def _identify_reference(reference: str) -> CodeIdentity:
    source, _, name = reference.rpartition(":")
    file = get_source_file(imports.import_source(source))
    return CodeIdentity(name, file, hash_file(file) if file else "")
