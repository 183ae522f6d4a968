"""Progress on standard error: bars on a terminal, and plain lines otherwise.

Commands import this module inside `run`, so that `--help` does not wait for Rich.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from halfsight.cli.scores import format_scores
from halfsight.storage.run_directory import TrainingStatus
from halfsight.studies.progress import StudyStatus


@contextlib.contextmanager
def open_training_display(verb: str) -> Iterator[Callable[[TrainingStatus], None]]:
    """Yield a `progress` callback. `verb`, such as "resuming", opens its first line."""
    if not sys.stderr.isatty():
        yield functools.partial(_print_status, verb)
        return
    bars = _TrainingProgressBars(verb)
    try:
        yield bars.show_status
    finally:
        if bars.progress.live.is_started:
            bars.progress.stop()


def _print_status(verb: str, status: TrainingStatus) -> None:
    if row := status.row:
        line = (
            f"step {status.steps:>10,}  {row['seconds']:7.1f} s  {format_scores(row)}"
        )
    elif status.is_initial:
        line = _format_start_message(verb, status)
    else:
        return
    sys.stderr.write(f"seed {status.seed}  {line}\n")


def _format_start_message(verb: str, status: TrainingStatus) -> str:
    return f"{verb} from step {status.steps} of {status.budget}, in {status.run.path}"


class _SpeedColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:,.0f} steps/s" if task.speed else "")


class _TrainingProgressBars:
    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._task_ids: dict[int, TaskID] = {}
        self.progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            _SpeedColumn(),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[score]}"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )

    def show_status(self, status: TrainingStatus) -> None:
        if status.is_initial:
            message = Text(
                f"seed {status.seed}  {_format_start_message(self._verb, status)}"
            )
            self.progress.console.print(message)
            self._task_ids[status.seed] = self.progress.add_task(
                f"seed {status.seed}",
                total=status.budget,
                completed=status.steps,
                score="compiling",
            )
            self.progress.start()
        task_id = self._task_ids[status.seed]
        self.progress.update(task_id, completed=status.steps)
        if status.row:
            self.progress.update(task_id, score=format_scores(status.row, max_count=2))


@contextlib.contextmanager
def open_study_display() -> Iterator[Callable[[StudyStatus], None]]:
    """Yield a `progress` callback: a line per finished run, and a bar on a terminal."""
    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        speed_estimate_period=600,
    )
    task_id = progress.add_task("", total=1)

    def show_status(status: StudyStatus) -> None:
        counts = f"{status.finished_count:,}/{status.run_count:,}"
        counts += f", {status.failed_count:,} failed" * bool(status.failed_count)
        progress.update(
            task_id, completed=status.completed_fraction, description=counts
        )
        if status.message:
            progress.console.print(Text(f"[{counts}] {status.message}"), soft_wrap=True)

    with progress if sys.stderr.isatty() else contextlib.nullcontext():
        yield show_status
