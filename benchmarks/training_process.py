"""A training command in a subprocess, and timings taken from its progress lines."""

import contextlib
import json
import math
import os
import queue
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil

GOAL_WIN_RATE = 0.9
INTERVAL_COUNT = 3
_CLI_LINE = re.compile(r"step +([\d,]+) +[\d.]+ s +(?:win rate ([\d.]+)%)?")

Command = Sequence[Any]


class ProgressReport(NamedTuple):
    seconds: float
    """Since the process was started."""
    step: int
    win_rate: float | None


class CommandError(RuntimeError):
    """A command that exited with a non-zero status."""


class TrainingProcess(contextlib.ExitStack):
    """Starts `command` with an empty compilation cache, and kills it on exit."""

    def __init__(self, command: Command) -> None:
        super().__init__()
        directory = self.enter_context(tempfile.TemporaryDirectory())
        self._output: list[str] = []
        self._reports: queue.SimpleQueue[ProgressReport | None] = queue.SimpleQueue()
        self._start_time = time.time()
        self.process = psutil.Popen(
            list(map(str, command)),
            cwd=directory,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": directory},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.callback(self._kill)
        threading.Thread(target=self._parse_output, daemon=True).start()

    @property
    def elapsed_seconds(self) -> float:
        return time.time() - self._start_time

    def read_reports(self, timeout: float) -> Iterator[ProgressReport]:
        """Yield reports until the process exits or `timeout` seconds have passed."""
        deadline = time.monotonic() + timeout
        with contextlib.suppress(queue.Empty):
            while report := self._reports.get(
                timeout=max(deadline - time.monotonic(), 0)
            ):
                yield report
            if self.process.wait():
                raise CommandError("".join(self._output[-30:]))

    def wait_for_step(self, step: int, timeout: float) -> bool:
        """Return whether `step` was reported within `timeout` seconds."""
        return any(report.step >= step for report in self.read_reports(timeout))

    def measure_rates(self, interval_seconds: float, timeout: float) -> list[float]:
        """Return steps per second over at most the next `INTERVAL_COUNT` intervals."""
        rates, interval_start, now = [], None, self.elapsed_seconds
        for report in self.read_reports(timeout):
            if report.seconds < now:
                continue
            interval_start = interval_start or report
            if (seconds := report.seconds - interval_start.seconds) >= interval_seconds:
                rates.append((report.step - interval_start.step) / seconds)
                interval_start = report
            if len(rates) == INTERVAL_COUNT:
                break
        return rates

    def _parse_output(self) -> None:
        for line in self.process.stdout:
            self._output.append(line)
            if line.startswith('{"time"'):
                timestamp, step, win_rate = json.loads(line).values()
                self._reports.put(
                    ProgressReport(timestamp - self._start_time, step, win_rate)
                )
            elif match := _CLI_LINE.search(line):
                step = int(match[1].replace(",", ""))
                win_rate = match[2] and float(match[2]) / 100
                self._reports.put(ProgressReport(self.elapsed_seconds, step, win_rate))
        self._reports.put(None)

    def _kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


def measure_seconds_to_goal(command: Command, timeout: float) -> float:
    """Return the time from start-up to `GOAL_WIN_RATE`, or infinity on timeout."""
    with TrainingProcess(command) as training:
        for report in training.read_reports(timeout):
            if (report.win_rate or 0) >= GOAL_WIN_RATE:
                return report.seconds
    return math.inf
