"""Times the simulators and their peers, in environment steps a second.

    python benchmarks/simulator.py --jaxmarl-python PATH/TO/python

That interpreter needs the `jaxmarl` package, for SMAX and its version of spread. All
take random legal actions, reset finished episodes, and materialise every step's
observations, state and masks. Each gets the cores that this process may use, and is
reported at its best batch size, with the cores as one device or as one device each.
mpe2 has no batches, and gets a process on each core.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from markdown_tables import format_median_and_range, print_table
from training_process import CommandError

from halfsight.utils.processes import count_usable_cores

BATCH_SIZES = {
    "battle/3m": (128, 512, 2048),
    "battle/8m": (64, 256, 1024),
    "battle/3s5z": (64, 256, 1024),
    "battle/5m_vs_6m": (64, 256, 1024),
    "battle/27m_vs_30m": (16, 64, 256),
    "spread/classic": (512, 2048, 8192),
}
"""Environments per device. Both simulators are fastest while a batch fits in cache."""
HEADERS = ("thousands of steps a second", "Halfsight", "JaxMARL", "ratio")
WORKER = Path(__file__).with_name("simulator_worker.py")


class Timing(NamedTuple):
    """Steps per second in each timed interval, for one configuration."""

    speeds: list[float]
    batch_size: int
    device_count: int

    @property
    def median(self) -> float:
        return statistics.median(self.speeds)

    def __str__(self) -> str:
        thousands = [speed / 1000 for speed in self.speeds]
        speed = format_median_and_range(thousands, 1)
        return f"{speed}, {self.device_count} x {self.batch_size}"


def measure_batches(
    python: str,
    simulator: str,
    task_name: str,
    batches: Sequence[int],
    seconds: float = 1,
    cpu_device_count: int | None = None,
    timeout: float | None = None,
) -> list[Timing]:
    """Time each batch size on CPU devices or, by default, on JAX's default device."""
    job = json.dumps([simulator, task_name, cpu_device_count, batches, seconds])
    result = subprocess.run(
        [python, WORKER, job], capture_output=True, text=True, timeout=timeout
    )
    if result.returncode:
        raise CommandError(
            f"Timing {simulator} on {task_name} failed:\n{result.stderr}"
        )
    return [Timing(*timing) for timing in json.loads(result.stdout.splitlines()[-1])]


def find_fastest_timing(
    python: str,
    simulator: str,
    task_name: str,
    batches: Sequence[int] | None = None,
    seconds: float = 1,
) -> Timing:
    """Time each device count in its own process, because JAX fixes it at start-up."""
    batches, core_count = batches or BATCH_SIZES[task_name], count_usable_cores()
    timings = []
    for device_count in sorted({1, core_count}):
        # SMAX is slow to compile, and only a large batch lets a device use two cores.
        sizes = batches if device_count == core_count else [max(batches)]
        timings += measure_batches(
            python, simulator, task_name, sizes, seconds, device_count
        )
    print(simulator, task_name, *timings, sep="; ", file=sys.stderr)
    return max(timings, key=lambda timing: timing.median)


def measure_row(
    task_name: str, jaxmarl_python: str | None, *arguments: Any
) -> list[str]:
    timing = find_fastest_timing(sys.executable, "halfsight", task_name, *arguments)
    if not jaxmarl_python:
        return [f"`{task_name}`", str(timing), "", ""]
    peer_timing = find_fastest_timing(jaxmarl_python, "jaxmarl", task_name, *arguments)
    return [
        f"`{task_name}`",
        str(timing),
        str(peer_timing),
        f"{timing.median / peer_timing.median:.1f}",
    ]


def measure_mpe2_step_rate(seconds: float) -> float:
    import numpy as np
    from mpe2 import simple_spread_v4

    env, rng = simple_spread_v4.parallel_env(), np.random.default_rng()
    steps, start_time = 0, time.perf_counter()
    while time.perf_counter() - start_time < seconds:
        env.reset()
        while env.agents:
            env.step(dict(zip(env.agents, rng.integers(5, size=3), strict=True)))
            steps += 1
    return steps / (time.perf_counter() - start_time)


def main() -> None:
    core_count = count_usable_cores()
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    add = parser.add_argument
    add("--jaxmarl-python", help="an interpreter with jaxmarl, to compare with")
    add("--tasks", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    add("--batches", nargs="+", type=int, help="sizes to try on each device")
    add("--seconds", type=float, default=1, help="per configuration")
    options = parser.parse_args()

    arguments = (options.jaxmarl_python, options.batches, options.seconds)
    print_table(
        HEADERS, (measure_row(task_name, *arguments) for task_name in options.tasks)
    )
    if "spread/classic" in options.tasks:
        with ProcessPoolExecutor(core_count) as pool:
            speed = sum(
                pool.map(measure_mpe2_step_rate, [5 * options.seconds] * core_count)
            )
        print(f"\nmpe2's spread: {speed:,.0f}")


if __name__ == "__main__":
    main()
