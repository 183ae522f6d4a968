"""Kills runs at random times, and measures checkpoint overhead. Requires Unix.

python benchmarks/resuming.py kill --out runs/killed
python benchmarks/resuming.py cost --out runs/cost
"""

import argparse
import itertools
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from markdown_tables import print_table
from process_usage import HALFSIGHT_COMMAND

import halfsight as hs

KILL_CASES = {
    "elp": ("battle/3m", 700_000),
    "maddpg-m": ("spread/broadcast-fixed", 1_400_000),
    "mappo": ("battle/3m", 900_000),
}
CHECKPOINT_CASES = {
    "3m": ("elp", "battle/3m", 1_000_000),
    "spread": ("maddpg-m", "spread/broadcast-fixed", 1_400_000),
    "27m": ("elp", "battle/27m_vs_30m", 300_000),
}
KILL_COUNT = 20


def start_command(*arguments: Any) -> subprocess.Popen:
    command = [*HALFSIGHT_COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_for_success(process: subprocess.Popen) -> None:
    _, stderr_text = process.communicate()
    if process.returncode:
        sys.exit(stderr_text)


def read_log_without_seconds(run: hs.Run) -> list[dict[str, float]]:
    return [{k: x for k, x in row.items() if k != "seconds"} for row in run.metrics]


def measure_kills(method: str, output_directory: Path) -> list[str]:
    task, steps = KILL_CASES[method]
    train_arguments = (
        "train",
        method,
        task,
        "--steps",
        steps,
        "--eval.every",
        steps // 20,
        "--out",
    )
    reference, killed = (
        hs.Run(output_directory / method / name / "seed-0")
        for name in ("reference", "killed")
    )
    wait_for_success(start_command(*train_arguments, reference.path.parent))
    rng, starts, lost_seconds = random.Random(0), set(), []
    process = start_command(*train_arguments, killed.path.parent)
    while not killed.config_file.exists():
        time.sleep(0.01)
    while len(lost_seconds) < KILL_COUNT:
        # The first three kills are during start-up, and the rest after training begins.
        if is_during_startup := len(lost_seconds) < 3:
            time.sleep(rng.uniform(0, 3))
        else:
            starts.update(re.findall(r"from step (\d+)", process.stderr.readline()))
        start_time = time.time()
        time.sleep(0 if is_during_startup else rng.uniform(0, 14))
        if process.poll() is not None:
            break
        process.kill()
        # A process saves after its first rollout, so until then it loses nothing.
        save_time = max(
            [0, *(f.stat().st_mtime for f in killed.path.glob("checkpoint.*"))]
        )
        lost_seconds.append((time.time() - save_time) * (save_time > start_time))
        process.communicate()
        process = start_command("resume", killed.path)
    wait_for_success(process)
    files = [
        [run.policy_file(best=b).read_bytes() for b in (False, True)]
        for run in (reference, killed)
    ]
    final_resume = start_command("resume", killed.path)
    final_resume.communicate()
    matches = (
        files[0] == files[1],
        read_log_without_seconds(reference) == read_log_without_seconds(killed),
    )
    cells = (
        len(lost_seconds),
        len(starts),
        *matches,
        f"{max(lost_seconds):.1f}",
        final_resume.returncode,
    )
    return [method, task, *map(str, cells)]


def measure_checkpoint_cost(name: str, output_directory: Path) -> list[str]:
    """Sum the training pauses and the writer's CPU time, as if none overlapped."""
    from halfsight.storage import checkpoint, tensors

    method, task, steps = CHECKPOINT_CASES[name]
    durations, starts = [], []
    start_checkpoint, save = checkpoint.Checkpointer._start_write, tensors.save

    def timed_start(*arguments: Any) -> None:
        starts.append(time.perf_counter())
        start_checkpoint(*arguments)
        durations.append(time.perf_counter() - starts[-1])

    def timed_save(path: Path, *arguments: Any) -> None:
        start_time = time.thread_time()
        save(path, *arguments)
        durations.append(
            (time.thread_time() - start_time) * path.name.startswith("checkpoint")
        )

    with (
        mock.patch.object(checkpoint.Checkpointer, "_start_write", timed_start),
        mock.patch.object(tensors, "save", timed_save),
    ):
        run = hs.train(method, task, steps=steps, out=output_directory / name)
    seconds, size = run.metrics[-1]["seconds"], run.checkpoint_file.stat().st_size
    max_interval = max(b - a for a, b in itertools.pairwise(starts))
    cells = (
        f"{seconds:.0f}",
        f"{size / 1e6:.0f}",
        len(starts),
        f"{max_interval:.1f}",
        f"{sum(durations) / seconds:.1%}",
    )
    return [method, task, *map(str, cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("mode", choices=["kill", "cost"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checks", nargs="+", choices=[*KILL_CASES, *CHECKPOINT_CASES])
    options = parser.parse_args()
    if options.mode == "kill":
        headers = [
            "kills",
            "different starts",
            "same policies",
            "same log",
            "max seconds lost",
            "status when finished",
        ]
        rows = (
            measure_kills(name, options.out) for name in options.checks or KILL_CASES
        )
    else:
        headers = [
            "seconds",
            "MB",
            "checkpoints",
            "max interval, s",
            "fraction of the time",
        ]
        rows = (
            measure_checkpoint_cost(name, options.out)
            for name in options.checks or CHECKPOINT_CASES
        )
    print_table(["method", "task", *headers], rows)


if __name__ == "__main__":
    main()
