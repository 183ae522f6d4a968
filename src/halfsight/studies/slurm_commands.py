"""Access to Slurm's command-line tools and to submitit."""

import shutil
import subprocess
from types import ModuleType

from halfsight.errors import TrainingError, UsageError
from halfsight.utils.imports import import_extra


def require_slurm() -> ModuleType:
    """Check that Slurm can be used, and return the submitit module.

    Raises:
        UsageError: If submitit is not installed or a command is not on the PATH.
    """
    submitit = import_extra("submitit", "slurm", "--slurm")
    if not all(map(shutil.which, ("sbatch", "scontrol", "squeue", "srun"))):
        raise UsageError(
            "--slurm needs Slurm's sbatch, scontrol, squeue and srun on the PATH."
        )
    return submitit


def run_squeue(*arguments: str) -> list[str]:
    """Run `squeue` on all partitions with `arguments`, and return its output lines.

    Raises:
        TrainingError: If `squeue` fails.
    """
    command = ["squeue", "--noheader", "--all", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise TrainingError(
            f"squeue failed with status {result.returncode}: {result.stderr.strip()}"
        )
    return [line.strip() for line in result.stdout.splitlines()]
