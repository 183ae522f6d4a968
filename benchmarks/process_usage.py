"""Measures the wall-clock time and peak memory of a subprocess. Requires Unix."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

HALFSIGHT_COMMAND = (sys.executable, "-m", "halfsight")


class ProcessUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float
    """The peak resident set size of the largest process in its tree."""
    stdout: str


def measure_process(
    *command: Any,
    cache_directory: Path | None = None,
    cpu_ids: Sequence[int] | None = None,
) -> ProcessUsage:
    """Run `command` to completion, and exit if it fails.

    Args:
        *command: The program and its arguments.
        cache_directory: JAX's compilation cache. None selects an empty one.
        cpu_ids: The CPUs to pin the process to, which requires Linux.
    """
    taskset_prefix = ["taskset", "-c", ",".join(map(str, cpu_ids or ()))] * bool(
        cpu_ids
    )
    with contextlib.ExitStack() as stack:
        directory = cache_directory or stack.enter_context(
            tempfile.TemporaryDirectory()
        )
        stdout, stderr = (
            stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)
        )
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [*taskset_prefix, *map(str, command)],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory)},
            stdout=stdout,
            stderr=stderr,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{stderr.read()[-3000:]}")
        # The peak is in bytes on macOS, and in kibibytes elsewhere.
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return ProcessUsage(seconds, peak_bytes / 1e9, stdout.read())
