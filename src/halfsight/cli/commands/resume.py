"""`halfsight resume`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser, add_optional_task, add_plugin_arguments
from halfsight.cli.scores import format_final_scores

SUMMARY = "Continue a run from its checkpoint, or extend it."


def add_arguments(parser: CommandParser) -> None:
    add_plugin_arguments(parser)
    help_text = "a run directory, or the parent directory of several seeds"
    parser.add_argument("path", metavar="DIR", help=help_text)
    add_optional_task(parser)
    parser.add_flag("--steps", metavar="N", help="a new total of environment steps")


def run(**arguments: Any) -> str:
    """Call `halfsight.resume`, and return each run's final scores."""
    from halfsight.cli.display import open_training_display

    with open_training_display("resuming") as show_status:
        return format_final_scores(hs.resume(**arguments, progress=show_status))
