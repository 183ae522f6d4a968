"""Suggests the intended flag or setting for an unknown flag."""

from halfsight.cli.parser import CommandParser
from halfsight.config.experiment import EvalSettings
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.methods.registry import METHODS
from halfsight.tasks.registry import get_descriptions, get_settings_class
from halfsight.utils.settings import normalise_key
from halfsight.utils.standard_names import find_setting_by_standard_name


def make_unknown_flag_error(flag: str, parser: CommandParser) -> UsageError:
    """Build the error for an unknown flag.

    A setting whose group is missing or misspelt is suggested with its group
    (`--discount`: `--method.discount`), and so is its standard name (`--gamma`).

    Args:
        flag: The unknown flag, with its dashes.
        parser: The command's parser.
    """
    known_flags, groups = parser.flags, parser.setting_groups
    name = normalise_key(flag.removeprefix("--").rpartition(".")[2])
    flags_by_name = {normalise_key(x.removeprefix("--")): x for x in known_flags}
    for group in groups:
        for setting in parser.setting_names.get(group) or _list_setting_names(group):
            flags_by_name.setdefault(setting, f"--{group}.{setting.replace('_', '-')}")
    if name not in flags_by_name:
        name = find_setting_by_standard_name(name, flags_by_name) or name
    choices = [*known_flags, *(f"--{group}.NAME" for group in groups)]
    return make_unknown_name_error("option", flag, choices, flags_by_name.get(name))


def _list_setting_names(group: str) -> list[str]:
    """Return the names in `group`, over all methods or all tasks."""
    settings_classes = {
        "method": [method.settings for method in METHODS.values()],
        "task": [get_settings_class(task) for task in get_descriptions()],
        "eval": [EvalSettings],
    }
    return [name for cls in settings_classes[group] for name in cls.model_fields]
