"""`halfsight watch`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser, add_policy_arguments

SUMMARY = "Render an episode as a GIF."


def add_arguments(parser: CommandParser) -> None:
    add_policy_arguments(parser)
    parser.add_flag("--out", metavar="FILE.gif", required=True)


def run(settings: dict[str, dict[str, str]], **arguments: Any) -> str:
    """Call `halfsight.watch`, and return a line that names the file."""
    task_options = settings.pop("task")
    return (
        f"Wrote {hs.watch(**arguments, task_options=task_options, settings=settings)}"
    )
