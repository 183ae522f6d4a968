"""Times Halfsight and JaxMARL on JAX's default device, within nine minutes.

    python benchmarks/gpu.py --jaxmarl-clone DIR [--jaxmarl-python PATH]

JaxMARL's interpreter needs the packages that peers.py lists. Each row is printed once
it is measured. A failure or timeout is reported in its cell, and the others continue.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import simulator
from markdown_tables import format_median_and_range, print_table
from process_usage import HALFSIGHT_COMMAND
from training_process import (
    GOAL_WIN_RATE,
    Command,
    CommandError,
    TrainingProcess,
    measure_seconds_to_goal,
)
from workloads import CONTENDERS, JaxMarl, Workload, get_versions, make_race_command

SECTIONS = ("readme", "simulator", "throughput", "race")
SIMULATOR_TASK, RACE_MAP = "battle/3s5z", "3s5z"

Row = list[str]
Measurement = list[float] | str
"""Samples, or the reason that there are none."""


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._jaxmarl = JaxMarl(options.jaxmarl_python, options.jaxmarl_clone)
        self._deadline = time.monotonic() + options.timeout

    def measure_readme(self) -> Iterator[Row]:
        command = [*HALFSIGHT_COMMAND, "train", "elp", "battle/3m"]
        title = "`train elp battle/3m`"

        def take_measurement() -> Measurement:
            nonlocal title
            timeout = self._get_timeout(0.25)
            with TrainingProcess(command) as training:
                reports = list(training.read_reports(timeout))
                if training.elapsed_seconds >= timeout:
                    return f"over {timeout:.0f}"
                title += f", to a win rate of {reports[-1].win_rate:.1%}"
                return [training.elapsed_seconds]

        seconds = _catch_failure(take_measurement)
        yield _format_row(f"{title}, seconds", seconds, "")

    def measure_simulator(self) -> Iterator[Row]:
        def take_measurement(python: str, name: str) -> Measurement:
            timings = simulator.measure_batches(
                python,
                name,
                SIMULATOR_TASK,
                self._options.batches,
                timeout=self._get_timeout(0.12),
            )
            fastest = max(timings, key=lambda timing: timing.median)
            print(
                f"{name} is fastest with {fastest.batch_size} environments",
                file=sys.stderr,
            )
            return fastest.speeds

        yield _format_row(
            f"simulator on `{RACE_MAP}`, steps a second",
            _catch_failure(lambda: take_measurement(sys.executable, "halfsight")),
            _catch_failure(lambda: take_measurement(self._jaxmarl.python, "jaxmarl")),
        )

    def measure_throughput(self) -> Iterator[Row]:
        """Compile all workloads in parallel and suspend them, then time each alone."""
        seed_count = self._options.seed_count
        rows = {
            "QMIX": ("qmix", 1),
            "MAPPO": ("mappo", 1),
            f"QMIX with {seed_count} batched seeds": ("qmix", seed_count),
        }
        workloads = [
            workload
            for row in rows.values()
            for workload in self._jaxmarl.make_equal_workloads(*row)
        ]
        with (
            contextlib.ExitStack() as stack,
            ThreadPoolExecutor(len(workloads)) as pool,
        ):
            processes = [
                stack.enter_context(TrainingProcess(workload.command))
                for workload in workloads
            ]
            failures = list(pool.map(self._warm_up, processes, workloads))
            pending = zip(processes, failures, strict=True)
            for title, (_, row_seed_count) in rows.items():
                halfsight_result = self._measure_rates(*next(pending), row_seed_count)
                peer_result = self._measure_rates(*next(pending), row_seed_count)
                yield _format_row(
                    f"{title} on `smax/2s3z`, steps a second",
                    halfsight_result,
                    peer_result,
                )

    def measure_race(self) -> Iterator[Row]:
        def take_measurement(command: Command, fraction: float) -> Measurement:
            timeout = self._get_timeout(fraction)
            seconds = measure_seconds_to_goal(command, timeout)
            return [seconds] if math.isfinite(seconds) else f"over {timeout:.0f}"

        seed, contender = self._options.seed, self._options.contender
        peer_command = self._jaxmarl.make_race_command(contender, RACE_MAP, seed)
        yield _format_row(
            f"seconds to {GOAL_WIN_RATE:.0%} on `smax/{RACE_MAP}` (`{contender}`)",
            _catch_failure(
                lambda: take_measurement(make_race_command(RACE_MAP, seed), 0.2)
            ),
            _catch_failure(lambda: take_measurement(peer_command, 1.0)),
            lower_is_better=True,
        )

    def _get_timeout(self, fraction: float) -> float:
        """Return `fraction` of the total timeout, or what is left if that is less."""
        remaining = max(self._deadline - time.monotonic(), 0)
        return min(fraction * self._options.timeout, remaining)

    def _warm_up(self, training: TrainingProcess, workload: Workload) -> str:
        """Suspend `training` once it is compiled. Return the failure, if any."""

        def wait_until_compiled() -> str:
            timeout = self._get_timeout(0.35)
            is_compiled = training.wait_for_step(workload.first_timed_step, timeout)
            training.process.suspend()
            return "" if is_compiled else f"not started after {timeout:.0f} s"

        return str(_catch_failure(wait_until_compiled))

    def _measure_rates(
        self, training: TrainingProcess, failure: str, seed_count: int
    ) -> Measurement:
        def take_measurement() -> Measurement:
            training.process.resume()
            timeout = self._get_timeout(0.06)
            rates = training.measure_rates(self._options.seconds, timeout)
            return [seed_count * rate for rate in rates] or "timed out"

        with training:
            return failure or _catch_failure(take_measurement)


def _catch_failure(take_measurement: Callable[[], Measurement]) -> Measurement:
    try:
        return take_measurement()
    except subprocess.TimeoutExpired:
        return "timed out"
    except CommandError as error:
        print(error, file=sys.stderr)
        return "failed"


def _format_row(
    title: str,
    halfsight_result: Measurement,
    peer_result: Measurement,
    *,
    lower_is_better: bool = False,
) -> Row:
    cells = [
        x if isinstance(x, str) else format_median_and_range(x)
        for x in (halfsight_result, peer_result)
    ]
    if isinstance(halfsight_result, str) or isinstance(peer_result, str):
        return [title, *cells, ""]
    ratio = statistics.median(halfsight_result) / statistics.median(peer_result)
    return [title, *cells, f"{1 / ratio if lower_is_better else ratio:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    JaxMarl.add_arguments(parser)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--timeout", type=float, default=525, help="seconds for the whole command")
    add("--seconds", type=float, default=2, help="duration of each timed interval")
    add("--seed", type=int, default=0, help="seed of the time-to-goal runs")
    add("--contender", choices=CONTENDERS, default="mappo-narrow")
    add("--seed-count", type=int, default=16, help="seeds in a batch")
    add("--batches", nargs="+", type=int, default=[16_384, 131_072])
    options = parser.parse_args()
    benchmark = Benchmark(options)
    # Several processes hold the device at once.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    device_query = "import jax; print(jax.devices()[0].device_kind)"
    subprocess.run([sys.executable, "-c", device_query], check=True)
    print(get_versions(sys.executable, "halfsight jax equinox optax"))
    print(get_versions(options.jaxmarl_python, "jaxmarl jax flax optax"), end="\n\n")
    rows = (
        row
        for section in options.sections
        for row in getattr(benchmark, f"measure_{section}")()
    )
    print_table(["work", "Halfsight", "JaxMARL", "ratio"], rows)


if __name__ == "__main__":
    main()
