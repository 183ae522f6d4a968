"""Creates the directories of new runs, without overwriting an existing run."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from halfsight.config.experiment import Experiment
from halfsight.errors import UsageError
from halfsight.storage.run_directory import Run, lock_directory
from halfsight.utils.files import PathLike, make_directory


@contextlib.contextmanager
def create_run_directories(
    experiment: Experiment, out: PathLike | None
) -> Iterator[list[Run]]:
    """Yield a locked run for each seed, with its config written so that it can resume.

    On an error, the runs that have logged nothing are deleted.
    """
    parent = Path("runs" if out is None else out).expanduser()
    new_directories = [
        directory for directory in (parent, *parent.parents) if not directory.exists()
    ]
    runs: list[Run] = []
    with contextlib.ExitStack() as locks:
        try:
            make_directory(parent)
            if out is None:
                parent = _create_unique_directory(parent, experiment)
                new_directories.insert(0, parent)
            for seed in experiment.train_settings.seeds:
                run = Run(parent / f"seed-{seed}")
                _check_unused(run)
                make_directory(run.path)
                locks.enter_context(lock_directory(run.path))
                # Another process may have written a run before the lock was taken.
                _check_unused(run)
                runs.append(run)
                run.write_config(experiment, seed)
            yield runs
        except Exception:
            for run in runs:
                if not run.metrics_file.exists():
                    shutil.rmtree(run.path, ignore_errors=True)
            for directory in new_directories:
                with contextlib.suppress(OSError):
                    directory.rmdir()
            raise


def _check_unused(run: Run) -> None:
    allowed_names = {".lock", f".{run.config_file.name}.partial"}
    if run.path.is_dir() and {file.name for file in run.path.iterdir()} - allowed_names:
        raise UsageError(
            f"{run.path} already exists, and a run is never overwritten. Choose "
            "another --out or seed, or resume that run: halfsight resume DIR."
        )


def _create_unique_directory(parent: Path, experiment: Experiment) -> Path:
    family, *_, member = experiment.task_name.split("/")
    stem = re.sub(r"\W+", "-", f"{experiment.method_name} {family} {member}")
    candidates = (parent / f"{stem}-{number}" for number in itertools.count(2))
    directory = parent / stem
    while True:
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            return directory
        directory = next(candidates)
