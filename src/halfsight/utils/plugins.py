"""References to the classes that users plug in. It loads without JAX."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from halfsight.errors import UsageError
from halfsight.utils import imports
from halfsight.utils.object_hash import get_source_file
from halfsight.utils.plugin_options import parse_options
from halfsight.utils.settings import Settings, normalise_key

METHOD_ROLE = "method"
"""The role of a whole method. Any other role is the name of a method's setting."""
OPTIONS_SUFFIX = "_options"
# The source in the reference of a class that no import can reach.
_SCRIPT_SOURCE = "__main__"


class Plugin(str):
    """SOURCE:NAME, with the class that it names.

    Settings that are read from a file hold plain strings, which are never imported.

    Attributes:
        cls: The class.
    """

    cls: type
    _was_imported: bool

    @classmethod
    def load(cls, source: object) -> "Plugin":
        """Return the plug-in for a class, or import it from FILE.py:CLASS."""
        if isinstance(source, cls):
            return source
        if isinstance(source, str):
            plugin = cls(imports.resolve_import_path(source))
            plugin.cls = imports.import_object(source)
        else:
            assert isinstance(source, type)
            plugin = cls(_format_reference(source))
            plugin.cls = source
        plugin._was_imported = isinstance(source, str)
        return plugin

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugin.load, (str(self) if self._was_imported else self.cls,)

    def __deepcopy__(self, memo: object) -> "Plugin":
        return self


class PluginConfig(Settings):
    """What a policy file stores of a plug-in. It does not say where the class is."""

    class_name: str
    options: dict[str, JsonValue]


@dataclasses.dataclass(frozen=True)
class PluginFactory:
    """Constructs a plug-in with its options. It is hashable, for static fields."""

    role: str
    class_name: str
    cls: type
    options_json: str

    @classmethod
    def create(
        cls, role: str, plugin: Plugin, options: Mapping[str, Any]
    ) -> "PluginFactory":
        """Return the factory of `plugin`, with `options` as a run records them."""
        return cls(role, get_class_name(plugin), plugin.cls, json.dumps(dict(options)))

    def __call__(self, *arguments: Any) -> Any:
        """Return `CLASS(*arguments, **options)`."""
        options = json.loads(self.options_json)
        group = f"method.{self.role}{OPTIONS_SUFFIX}"
        return self.cls(*arguments, **dict(parse_options(self.cls, options, group)))

    def to_config(self) -> PluginConfig:
        options = json.loads(self.options_json)
        return PluginConfig(class_name=self.class_name, options=options)


def get_class_name(reference: str) -> str:
    """Return the NAME of SOURCE:NAME. The file that defines it may have moved."""
    return reference.rpartition(":")[2]


def is_importable(reference: str) -> bool:
    """Return whether `reference` can be imported, unlike a class in a script."""
    return reference.rpartition(":")[0] != _SCRIPT_SOURCE


def format_plugin_flag(role: str, reference: str) -> str:
    """Return the command-line arguments that name the plug-in `reference`."""
    flag = "--method" if role == METHOD_ROLE else f"--method.{role.replace('_', '-')}"
    return f"{flag} {shlex.quote(reference)}"


def make_missing_plugin_error(references: Mapping[str, str], source: str) -> UsageError:
    """Return the error for plug-ins that `source`, such as a run, names.

    Args:
        references: The plug-ins that the user did not name, by role.
        source: The subject of the message.
    """
    names = ", ".join(
        f"the {role.replace('_', ' ')} {get_class_name(reference)}"
        for role, reference in references.items()
    )
    remedy = "Pass the class itself, in Python."
    if all(map(is_importable, references.values())):
        flags = " ".join(format_plugin_flag(*item) for item in references.items())
        remedy = f"If you trust that code, add: {flags}"
    return UsageError(
        f"{source} needs user code, and a file never causes an import: {names}.\n"
        + remedy
    )


def flatten_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each ROLE_options table as ROLE_options.NAME keys."""
    flattened = {}
    for name, value in values.items():
        if normalise_key(name).endswith(OPTIONS_SUFFIX) and isinstance(value, Mapping):
            flattened |= {f"{name}.{key}": option for key, option in value.items()}
        else:
            flattened[name] = value
    return flattened


def nest_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `flatten_options`."""
    nested: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        table, _, key = name.partition(".")
        if key and table.endswith(OPTIONS_SUFFIX):
            tables.setdefault(table, {})[key] = value
        else:
            nested[name] = value
    return tables | nested


def _format_reference(plugin_class: type) -> str:
    module_name, name = plugin_class.__module__, plugin_class.__name__
    file = get_source_file(plugin_class)
    if getattr(sys.modules.get(module_name), name, None) is not plugin_class:
        return f"{_SCRIPT_SOURCE}:{name}"
    is_in_package = "." in module_name or (file and file.name == "__init__.py")
    if module_name == _SCRIPT_SOURCE or is_in_package or file is None:
        return f"{module_name}:{name}"
    return f"{file}:{name}"
