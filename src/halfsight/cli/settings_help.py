"""The list of settings that `--help` prints for a method and a task."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from halfsight.api.plugins import import_plugins
from halfsight.config.experiment import GROUPS, resolve_experiment
from halfsight.methods.registry import METHODS
from halfsight.tasks.registry import CUSTOM, FAMILIES
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugin_options import get_options_class
from halfsight.utils.plugins import OPTIONS_SUFFIX
from halfsight.utils.settings import Settings
from halfsight.utils.standard_names import STANDARD_NAMES


def format_settings_help(tokens: Sequence[str], settings: Mapping[str, Any]) -> str:
    """List the settings of the method, task and plug-ins on a command line.

    Args:
        tokens: The arguments other than `--GROUP.NAME VALUE`.
        settings: The values of those, by group.
    """
    tasks = [token for token in tokens if token.partition("/")[0] in FAMILIES]
    methods = [
        token
        for token in tokens
        if token in METHODS or (is_import_path(token) and token not in tasks)
    ]
    if not methods:
        return (
            "Pass settings as --method.NAME V, --task.NAME V, --eval.every N and\n"
            "--eval.episodes N. To list them all: halfsight train METHOD TASK --help"
        )
    plugins = import_plugins(methods[0], settings)
    task = tasks[0] if tasks else CUSTOM
    experiment = resolve_experiment(methods[0], task, settings, plugins=plugins)
    steps = experiment.train_settings.steps
    lines = [f"settings, with the recipe's values ({steps:,} steps):"]
    for group in GROUPS:
        model: Settings = getattr(experiment, group)
        for name, value in model.model_dump().items():
            plugin = plugins.get(name.removesuffix(OPTIONS_SUFFIX))
            if plugin and isinstance(value, dict):
                options_class = get_options_class(plugin.cls)
                for option in value.items():
                    lines += _format_setting(options_class, f"{group}.{name}", *option)
            elif name in type(model).model_fields and not isinstance(value, dict):
                lines += _format_setting(type(model), group, name, value)
    return "\n".join(lines)


def _format_setting(
    settings_class: type[Settings], prefix: str, name: str, value: object
) -> Iterator[str]:
    text = str(value).lower() if isinstance(value, bool | None) else value
    line = f"  --{prefix}.{name}".replace("_", "-") + f" {text}"
    if name in STANDARD_NAMES and prefix in GROUPS:
        line += f"  (standard name: {', '.join(STANDARD_NAMES[name])})"
    yield line
    if description := settings_class.model_fields[name].description:
        yield textwrap.indent(textwrap.fill(description, 72), " " * 6)
