"""`halfsight study`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser

SUMMARY = "Run a sweep over methods, tasks, settings and seeds."


def add_arguments(parser: CommandParser) -> None:
    help_text = "a named study, such as elp-main, or a study file"
    parser.add_argument("file", metavar="NAME|FILE.toml", help=help_text)
    parser.add_flag("--out", metavar="DIR", help="the directory of the study's runs")
    parser.add_flag("--budget", metavar="quick|full", help="default: the study's first")
    parser.add_flag(
        "--only",
        metavar="NAME",
        nargs="+",
        default=(),
        help="restrict the study to these methods, these tasks, or both",
    )
    help_text = "validate the study and estimate its cost, without training"
    parser.add_flag("--dry-run", action="store_true", help=help_text)
    parser.add_flag("--slurm", action="store_true", help="submit a Slurm job array")


def run(dry_run: bool, slurm: bool, **arguments: Any) -> str:
    """Call `halfsight.study` or `halfsight.plan_study`, and return a summary."""
    from halfsight.cli.display import open_study_display

    if dry_run:
        return str(hs.plan_study(**arguments))
    with open_study_display() as show_status:
        runs = hs.study(**arguments, slurm=slurm, progress=show_status)
    return (
        f"All {len(runs):,} runs have finished. "
        f"Next: halfsight report {arguments['out']} --out DIR"
    )
