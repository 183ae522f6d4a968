"""`halfsight train`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser
from halfsight.cli.scores import format_final_scores
from halfsight.cli.settings_help import format_settings_help
from halfsight.config.experiment import GROUPS
from halfsight.metrics import WIN_RATE

SUMMARY = "Train a method on a task, with a tuned recipe."


def add_arguments(parser: CommandParser) -> None:
    parser.setting_groups = GROUPS
    parser.format_epilog = format_settings_help
    parser.add_argument(
        "method", metavar="METHOD", help="such as elp, qmix or FILE.py:CLASS"
    )
    parser.add_argument("task", metavar="TASK", help="such as battle/3m")
    parser.add_flag("--steps", metavar="N", help="environment steps, such as 2e6")
    parser.add_flag(
        "--seeds", metavar="S", nargs="+", help="one run for each (default: 0)"
    )
    parser.add_flag("--out", metavar="DIR", help="default: a new directory under runs/")
    parser.add_flag(
        "--config", metavar="FILE.toml", help="settings; flags override them"
    )
    parser.add_flag(
        "--stop-at",
        metavar="METRIC=VALUE",
        help=f"stop once an evaluation reaches it, such as {WIN_RATE.key}=0.9",
    )
    parser.add_flag("--label", metavar="NAME", help="the method's name in reports")
    parser.add_flag(
        "--tensorboard",
        action="store_true",
        default=None,
        help="also write TensorBoard logs",
    )
    parser.add_flag(
        "--preset", metavar="gpu", help="scale the recipe's batch sizes for a GPU"
    )
    parser.add_flag(
        "--seeds-per-device",
        metavar="N",
        help="seeds to train as one batch (default: 1 on a CPU, 16 on a GPU)",
    )


def run(**arguments: Any) -> str:
    """Call `halfsight.train_seeds`, and return each run's final scores."""
    from halfsight.cli.display import open_training_display

    with open_training_display("starting") as show_status:
        return format_final_scores(hs.train_seeds(**arguments, progress=show_status))
