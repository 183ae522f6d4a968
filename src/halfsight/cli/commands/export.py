"""`halfsight export`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import (
    CommandParser,
    add_best_flag,
    add_optional_task,
    add_plugin_arguments,
)

SUMMARY = "Export a run's decentralised policy as an ONNX file."


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    add_optional_task(parser)
    parser.add_flag("--out", metavar="FILE.onnx", required=True)
    add_best_flag(parser)
    add_plugin_arguments(parser)


def run(**arguments: Any) -> str:
    """Call `halfsight.export`, and return a line that names the file."""
    return f"Wrote {hs.export(**arguments)}"
