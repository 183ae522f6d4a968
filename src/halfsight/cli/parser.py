"""The argument parser of a command, and the arguments that several commands have."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from halfsight.errors import UsageError
from halfsight.methods.plugin_roles import PLUGIN_KINDS
from halfsight.utils.plugins import METHOD_ROLE


class CommandParser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `UsageError` instead of exiting.

    Attributes:
        flags: The names passed to `add_flag`, from which suggestions are drawn.
        setting_groups: The groups for which `--GROUP.NAME VALUE` is accepted.
        setting_names: The names that a group accepts, unless they are those of `train`.
        format_epilog: If set, builds the help's epilog from the other arguments and the
            settings by group.
    """

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self.flags: list[str] = []
        self.setting_groups: Sequence[str] = ()
        self.setting_names: dict[str, Sequence[str]] = {}
        self.format_epilog: Callable[..., str] | None = None

    def add_flag(self, name: str, **options: Any) -> None:
        """Add the optional argument `name`. `options` go to `add_argument`."""
        self.flags.append(name)
        self.add_argument(name, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`."
        )


def add_json_flag(parser: CommandParser) -> None:
    """Add `--json`, stored as `as_json`."""
    parser.add_flag("--json", dest="as_json", action="store_true", help="print JSON")


def add_best_flag(parser: CommandParser) -> None:
    """Add `--best`."""
    help_text = "use the run's best policy instead of its last"
    parser.add_flag("--best", action="store_true", help=help_text)


def add_seed_flag(parser: CommandParser) -> None:
    """Add `--seed`."""
    parser.add_flag("--seed", metavar="S", help="seeds the episodes (default: 0)")


def add_optional_task(parser: CommandParser) -> None:
    """Add a positional TASK that defaults to the run's."""
    help_text = "default: the run's task, unless it imports user code"
    parser.add_argument("task", metavar="TASK", nargs="?", help=help_text)


def add_task_settings(parser: CommandParser) -> None:
    """Accept `--task.NAME VALUE`."""
    parser.setting_groups = ("task",)
    parser.epilog = "--task.NAME VALUE sets an option of the task."


def add_plugin_arguments(parser: CommandParser) -> None:
    """Accept `--method` and `--method.ROLE`, which name a run's plug-ins again."""
    parser.add_flag("--method", metavar="FILE.py:CLASS", help="the run's custom method")
    parser.setting_groups = (*parser.setting_groups, "method")
    parser.setting_names["method"] = [x for x in PLUGIN_KINDS if x != METHOD_ROLE]
    parser.epilog = (
        f"{parser.epilog or ''}\nA run never imports code. Name its plug-ins again, as "
        "in --method.network FILE.py:CLASS."
    ).lstrip()


def add_policy_arguments(parser: CommandParser) -> None:
    """Add the arguments that select a policy, a task and the episodes' seed."""
    help_text = "a run directory, or the name of a scripted policy"
    parser.add_argument("policy", metavar="POLICY", help=help_text)
    add_optional_task(parser)
    add_task_settings(parser)
    add_plugin_arguments(parser)
    add_seed_flag(parser)
    add_best_flag(parser)
