"""Runs Halfsight and its peers in turn, and writes the tables of docs/performance.md.

    python benchmarks/peers.py --jaxmarl-python PATH --jaxmarl-clone DIR \\
        --benchmarl-python PATH

JaxMARL's interpreter needs jaxmarl, hydra-core, flashbax, distrax and safetensors, and
its training scripts come from a clone of its repository. BenchMARL's needs benchmarl
and vmas. Every run has an empty compilation cache, and all of this process's cores.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterator

import simulator
from markdown_tables import format_median_and_range, write_table
from training_process import GOAL_WIN_RATE, TrainingProcess, measure_seconds_to_goal
from workloads import (
    CONTENDERS,
    PEER_WORKER,
    JaxMarl,
    Workload,
    get_versions,
    make_race_command,
    make_workload,
)

from halfsight.utils.processes import count_usable_cores


class PeerBenchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.jaxmarl = JaxMarl(options.jaxmarl_python, options.jaxmarl_clone)

    def measure_rates(self, workload: Workload) -> list[float]:
        timeout = self.options.timeout
        with TrainingProcess(workload.command) as training:
            training.wait_for_step(workload.first_timed_step, timeout)
            return training.measure_rates(self.options.seconds, timeout)

    def compare_throughput(
        self, title: str, workload: Workload, *peer_workloads: Workload
    ) -> list[str]:
        """Compare steps per second with the fastest of `peer_workloads`."""
        rates = self.measure_rates(workload)
        peer_rates = max(map(self.measure_rates, peer_workloads), key=statistics.median)
        ratio = statistics.median(rates) / statistics.median(peer_rates)
        return [
            f"{title}, steps a second",
            format_median_and_range(rates),
            format_median_and_range(peer_rates),
            f"{ratio:.1f}",
        ]

    def measure_qmix(self) -> list[str]:
        workloads = self.jaxmarl.make_equal_workloads("qmix")
        return self.compare_throughput("QMIX on `smax/2s3z`", *workloads)

    def measure_mappo(self) -> list[str]:
        workloads = self.jaxmarl.make_equal_workloads("mappo")
        return self.compare_throughput("MAPPO on `smax/2s3z`", *workloads)

    def measure_maddpg(self) -> list[str]:
        method = {
            "envs": 32, "batch": 256, "update_every": 40, "width": 64,
            "critic_width": 64, "optimiser": "adam",
        }  # fmt: skip
        workload = make_workload(
            "maddpg", "spread/classic", {"task": {"discrete": False}, "method": method}
        )
        settings = {
            "width": 64,
            "off_policy_n_envs_per_worker": 32,
            "off_policy_collected_frames_per_batch": 800,
            "off_policy_n_optimizer_steps": 20,
            "off_policy_train_batch_size": 256,
            "off_policy_memory_size": 200_000,
        }
        worker = [self.options.benchmarl_python, PEER_WORKER, "benchmarl"]
        threads = sorted({1, count_usable_cores()})
        peer_commands = [
            [*worker, json.dumps(settings | {"threads": n})] for n in threads
        ]
        title = "MADDPG on spread, beside BenchMARL"
        return self.compare_throughput(title, workload, *map(Workload, peer_commands))

    def measure_race(self, name: str) -> list[str]:
        """Time runs to the goal. Skip a contender whose first seed is too slow."""
        options = self.options
        halfsight_times = [
            measure_seconds_to_goal(make_race_command(name, seed), options.timeout)
            for seed in options.seeds
        ]
        peer_cells, best_times = [], [math.inf]
        for title in options.contenders:
            first_command, *other_commands = (
                self.jaxmarl.make_race_command(title, name, seed)
                for seed in options.seeds
            )
            timeout = min(options.timeout, max(best_times))
            times = [measure_seconds_to_goal(first_command, timeout)]
            if times[0] > max(best_times):
                peer_cells.append(f"`{title}` over {timeout:.0f}")
                continue
            times += [
                measure_seconds_to_goal(command, options.timeout)
                for command in other_commands
            ]
            peer_cells.append(f"`{title}` {format_median_and_range(times)}")
            best_times = min(best_times, times, key=statistics.median)
        ratio = statistics.median(best_times) / statistics.median(halfsight_times)
        title = f"seconds to {GOAL_WIN_RATE:.0%} on `smax/{name}`"
        return [
            title,
            format_median_and_range(halfsight_times),
            "; ".join(peer_cells),
            f"{ratio:.1f}",
        ]

    def list_versions(self) -> Iterator[list[str]]:
        options = self.options
        libraries = {
            "Halfsight": (sys.executable, "halfsight jax equinox optax"),
            "JaxMARL": (options.jaxmarl_python, "jaxmarl jax flax optax"),
            "BenchMARL": (options.benchmarl_python, "benchmarl torch torchrl vmas"),
        }
        for library, (python, packages) in libraries.items():
            versions_text = get_versions(python, packages)
            if library == "JaxMARL":
                git_arguments = ("rev-parse", "--short=8", "HEAD")
                command = ["git", "-C", options.jaxmarl_clone, *git_arguments]
                commit = subprocess.check_output(command, text=True).strip()
                versions_text += f", training scripts at commit {commit}"
            yield [library, versions_text]
        yield ["machine", f"{count_usable_cores()} cores, {platform.machine()}"]


def main() -> None:
    training_rows = ("2s3z", "3s5z", "qmix", "mappo", "maddpg")
    all_rows = (*training_rows, *simulator.BATCH_SIZES)
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    add = parser.add_argument
    JaxMarl.add_arguments(parser)
    add("--benchmarl-python", type=os.path.abspath, required=True)
    add("--rows", nargs="+", choices=all_rows, default=all_rows)
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--seconds", type=float, default=6, help="duration of each timed interval")
    add("--timeout", type=float, default=3600, help="seconds allowed for a race")
    options = parser.parse_args()
    benchmark = PeerBenchmark(options)
    write_table("versions", ["side", "versions"], benchmark.list_versions())
    rows = (
        benchmark.measure_race(name)
        if name[0].isdigit()
        else getattr(benchmark, f"measure_{name}")()
        for name in options.rows
        if name in training_rows
    )
    write_table("peers", ["work", "Halfsight", "the peer", "ratio"], rows)
    rows = (
        simulator.measure_row(name, options.jaxmarl_python)
        for name in options.rows
        if name in simulator.BATCH_SIZES
    )
    write_table("simulators", simulator.HEADERS, rows)


if __name__ == "__main__":
    main()
