"""`halfsight tune`."""

from typing import Any

import halfsight as hs
from halfsight.cli.parser import CommandParser
from halfsight.config.experiment import GROUPS
from halfsight.studies.slurm_settings import SlurmSettings

SUMMARY = "Search for a method's best settings on a task."
_EPILOG = """\
Pass settings and plug-ins as for train: --method.NAME V, --task.NAME V and
--eval.NAME V. A setting that the space has takes that value in the first trial
only. Any other is fixed. With --slurm, pass --slurm.NAME V, such as
--slurm.partition gpu or --slurm.sbatch.gres gpu:1.

The same command continues a search, also with more --trials."""


def add_arguments(parser: CommandParser) -> None:
    parser.setting_groups = (*GROUPS, "slurm")
    parser.setting_names["slurm"] = list(SlurmSettings.model_fields)
    parser.epilog = _EPILOG
    parser.add_argument(
        "method", metavar="METHOD", help="such as qmix, or FILE.py:CLASS"
    )
    parser.add_argument("task", metavar="TASK", help="such as battle/3m")
    parser.add_flag("--trials", metavar="N", required=True, help="the total of trials")
    parser.add_flag("--out", metavar="DIR", required=True, help="receives best.toml")
    for flag, metavar, help_text in (
        ("--steps", "N", "environment steps in each trial (default: the recipe's)"),
        ("--seconds", "N", "training time of each trial, instead of --steps"),
        ("--space", "FILE.toml", "the settings to search (default: the family's)"),
        ("--metric", "KEY", "default: win_rate if the task has one, else return"),
        ("--parallel", "N", "concurrent trials (default: a quarter of --trials)"),
        ("--config", "FILE.toml", "settings; flags override them"),
        ("--label", "NAME", "the method's name in reports, kept in best.toml"),
        ("--preset", "gpu", "scale the recipe's batch sizes for a GPU"),
    ):
        parser.add_flag(flag, metavar=metavar, help=help_text)
    help_text = "the last evaluation (default), or the area under the curve"
    parser.add_flag("--objective", metavar="final|auc", default="final", help=help_text)
    parser.add_flag("--minimise", action="store_true", help="a lower metric is better")
    help_text = "train every trial to its end"
    parser.add_flag("--no-prune", dest="prune", action="store_false", help=help_text)
    help_text = "the seeds of each trial, from 100 (default: 100)"
    parser.add_flag("--seeds", metavar="S", nargs="+", help=help_text)
    help_text = "also write TensorBoard logs"
    parser.add_flag("--tensorboard", action="store_true", default=None, help=help_text)
    parser.add_flag("--slurm", action="store_true", help="submit the trials to Slurm")


def run(**arguments: Any) -> str:
    """Call `halfsight.tune`, and return the table of trials."""
    from halfsight.cli.display import open_study_display

    with open_study_display() as show_status:
        return str(hs.tune(**arguments, progress=show_status))
