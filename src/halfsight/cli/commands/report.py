"""`halfsight report`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser

SUMMARY = "Write an HTML report, figures and tables from results."


def add_arguments(parser: CommandParser) -> None:
    help_text = "directories of runs or of sacred results, and marl-eval JSON files"
    parser.add_argument("paths", metavar="PATH", nargs="+", help=help_text)
    parser.add_flag("--out", metavar="DIR", required=True)
    help_text = "the baseline method or label (default: each task's best)"
    parser.add_flag("--against", metavar="METHOD", help=help_text)


def run(**arguments: Any) -> str:
    """Call `halfsight.report`, and return a line that names the HTML file."""
    return f"Wrote {hs.report(**arguments)}"
