"""`halfsight check`."""

import textwrap
from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser, add_seed_flag
from halfsight.cli.settings_help import format_settings_help
from halfsight.config.experiment import GROUPS
from halfsight.methods.registry import format_compatible_methods

SUMMARY = "Validate a task, and a method with its plug-ins, before a long run."
_LABEL_WIDTH = 18


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("task", metavar="TASK", help="such as pettingzoo/env.py:make")
    parser.setting_groups = GROUPS
    parser.format_epilog = format_settings_help
    parser.add_flag(
        "--method", metavar="METHOD", help="also check this method, with any plug-ins"
    )
    parser.add_flag("--config", metavar="FILE.toml", help="the method's settings")
    parser.add_flag("--episodes", metavar="N", help="default: 5")
    add_seed_flag(parser)


def run(settings: dict[str, dict[str, str]], **arguments: Any) -> str:
    """Call `halfsight.check`, and return the properties, methods and warnings."""
    task_options = settings.pop("task")
    result = hs.check(**arguments, task_options=task_options, settings=settings)
    methods = format_compatible_methods(result.methods)
    rows = [
        *result.properties.items(),
        ("methods that fit", textwrap.fill(methods, 70, break_on_hyphens=False)),
        *(("note", warning) for warning in result.warnings),
    ]
    return "\n".join(
        f"{label} ".ljust(_LABEL_WIDTH)
        + textwrap.indent(text, " " * _LABEL_WIDTH).lstrip()
        for label, text in rows
    )
