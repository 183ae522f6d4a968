"""Holds the output directory of a study or a tuning while its jobs run."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from halfsight.errors import TrainingError
from halfsight.runner.signals import handle_stop_signals
from halfsight.storage.run_directory import lock_directory
from halfsight.utils.files import make_directory

_MAX_REPORTED_FAILURES = 20


@contextlib.contextmanager
def open_output_directory(directory: Path, *, slurm: bool) -> Iterator[Path]:
    """Create and lock `directory`, handle stop signals, and yield its log directory."""
    make_directory(log_directory := directory / "logs")
    hint = "The Slurm jobs continue. To monitor them" if slurm else "To continue"
    with (
        lock_directory(directory),
        handle_stop_signals(lambda: f"{hint}, run the same command again."),
    ):
        yield log_directory


def raise_failures(failures: Mapping[Path, str], run_count: int) -> None:
    """Raise `TrainingError` with the error of each failed run, if there is one."""
    if failures:
        lines = [f"{path}: {error.strip()}" for path, error in failures.items()]
        raise TrainingError(
            f"{len(failures):,} of {run_count:,} runs failed, and the rest have "
            "finished. Run the same command to retry them.\n"
            + "\n".join(lines[:_MAX_REPORTED_FAILURES])
        )
