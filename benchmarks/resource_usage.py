"""Measures the time and memory of every method and command, for docs/tables/.

    python benchmarks/resource_usage.py [methods] [commands] [scaling]

Each measurement is a new process, on an idle machine. It needs Linux and mpe2.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from markdown_tables import format_median_and_range, write_table
from process_usage import HALFSIGHT_COMMAND, ProcessUsage, measure_process

from halfsight import Run
from halfsight.methods.registry import METHODS
from halfsight.utils.processes import list_core_ids

WORKER = Path(__file__).with_name("resource_usage_worker.py")
MPE_SPREAD = "pettingzoo/mpe2.simple_spread_v4:parallel_env"
TWELVE_AGENT_SPREAD = "spread/broadcast-alternating agents=12"
# A small task and a large one, on which no recipe was tuned.
BATTLE_TASKS = ("battle/3m", "battle/corridor")
SPREAD_TASKS = ("spread/broadcast-fixed", TWELVE_AGENT_SPREAD)
OTHER_CASES = (
    ("qmix", "battle/bane_vs_bane"),
    ("elp", "battle/27m_vs_30m"),
    ("vdn", MPE_SPREAD),
)
COMMAND_CASES = (
    ("elp", "battle/3m"),
    ("qmix", "battle/bane_vs_bane"),
    ("maddpg-m", TWELVE_AGENT_SPREAD),
    ("vdn", MPE_SPREAD),
)


class ProgressSample(NamedTuple):
    seed: int
    seconds: float
    steps: int
    rss_bytes: int


def run_worker(*job: Any, **process_options: Any) -> tuple[Any, ProcessUsage]:
    usage = measure_process(
        sys.executable, WORKER, json.dumps([time.time(), *job]), **process_options
    )
    return json.loads(usage.stdout.splitlines()[-1]), usage


def parse_task(task: str) -> tuple[str, dict[str, str]]:
    name, *options = task.split()
    return name, dict(option.split("=") for option in options)


def measure_training(
    method: str, task: str, seconds: float, seed_count: int = 1, **process_options: Any
) -> tuple[list[ProgressSample], ProcessUsage]:
    name, options = parse_task(task)
    settings = {"task": options, "eval": {"every": 1e9}}
    arguments = {"settings": settings, "steps": 1e9, "seeds": list(range(seed_count))}
    with tempfile.TemporaryDirectory() as output_directory:
        samples, usage = run_worker(
            "train",
            method,
            name,
            seconds,
            arguments | {"out": output_directory},
            **process_options,
        )
    return [ProgressSample(*sample) for sample in samples], usage


def compute_step_rate(samples: list[ProgressSample]) -> float:
    """Return the sum over seeds of the median steps per second between samples."""

    def compute_seed_rate(seed: int) -> float:
        intervals = itertools.pairwise(
            sample for sample in samples if sample.seed == seed
        )
        return statistics.median(
            (b.steps - a.steps) / (b.seconds - a.seconds) for a, b in intervals
        )

    return sum(map(compute_seed_rate, {sample.seed for sample in samples}))


def measure_methods(names: list[str], seconds: float) -> None:
    def measure_cells(method: str, task: str) -> list[str]:
        samples, usage = measure_training(method, task, seconds)
        startup_seconds = samples[0].seconds
        return [
            f"{startup_seconds:.0f}",
            f"{compute_step_rate(samples):,.0f}",
            f"{usage.peak_gigabytes:.1f}",
        ]

    headers = ["start, s", "steps a second", "GB"]
    for table, tasks in (("battles", BATTLE_TASKS), ("spreads", SPREAD_TASKS)):
        rows = (
            [
                f"`{name}`",
                *itertools.chain(*(measure_cells(name, task) for task in tasks)),
            ]
            for name in names
            if (METHODS[name].family == "ddpg") == (tasks == SPREAD_TASKS)
        )
        task_headers = [
            f"{size}: {header}"
            for size, header in itertools.product(("small", "large"), headers)
        ]
        write_table(table, ["method", *task_headers], rows)
    rows = ([f"`{m}` on `{task}`", *measure_cells(m, task)] for m, task in OTHER_CASES)
    write_table("others", ["run", *headers], rows)


def measure_commands(method: str, task: str, directory: Path) -> Iterator[list[str]]:
    name, options = parse_task(task)
    flags = [f"--task.{key}={value}" for key, value in options.items()]
    output_directory, cache_directory = directory / "run", directory / "cache"
    train_arguments = [
        "train",
        method,
        name,
        *flags,
        "--steps=5000",
        "--out",
        output_directory,
    ]
    measure_process(
        *HALFSIGHT_COMMAND, *train_arguments, cache_directory=cache_directory
    )
    run = Run.open(output_directory)
    task_arguments = [name] * (name == MPE_SPREAD)
    arguments_by_command = {
        "eval": task_arguments,
        "watch": [*task_arguments, "--out", directory / "episode.gif"],
        "export": ["--out", directory / "policy.onnx"],
        "report": ["--out", directory / "report"],
        "resume": [*task_arguments, "--steps", run.metrics[-1]["step"] + 1],
    }
    usages = [
        measure_process(
            *HALFSIGHT_COMMAND,
            command,
            output_directory,
            *x,
            cache_directory=cache_directory,
        )
        for command, x in arguments_by_command.items()
    ]
    title = f"`{method}` on `{task}`"
    cells = [
        f"{usage.seconds:.1f} s, {usage.peak_gigabytes:.1f} GB" for usage in usages
    ]
    yield [f"{title}, command line", *cells, ""]
    times, _ = run_worker(
        "api",
        str(output_directory),
        (task_arguments or [None])[0],
        str(directory),
        cache_directory=cache_directory,
    )
    load_seconds, act_seconds = times.pop("act")
    cells = [
        f"{first_seconds:.1f}, then {repeat_seconds:.1f} s"
        for first_seconds, repeat_seconds in times.values()
    ]
    yield [
        f"{title}, Python",
        *cells,
        f"{load_seconds:.1f} s, then {act_seconds * 1e6:.0f} µs",
    ]


def measure_all_commands(directory: Path) -> Iterator[list[str]]:
    for index, (method, task) in enumerate(COMMAND_CASES):
        yield from measure_commands(method, task, directory / str(index))


def measure_startup(directory: Path) -> Iterator[list[str]]:
    for argument in ("--help", "list"):
        times = [
            measure_process(*HALFSIGHT_COMMAND, argument).seconds for _ in range(5)
        ]
        yield [f"`halfsight {argument}`, seconds", format_median_and_range(times, 2)]
    cache_directories = [directory / f"start-{index}" for index in range(3)]
    for state in ("empty", "full"):
        runs = [
            measure_training("elp", "battle/3m", 0, cache_directory=path)
            for path in cache_directories
        ]
        times = [samples[0].seconds for samples, _ in runs]
        title = f"seconds until ELP has trained on `3m`, with the cache {state}"
        yield [title, format_median_and_range(times, 1)]


def measure_scaling(directory: Path) -> Iterator[list[str]]:
    output_directories = (directory / f"run-{n}" for n in itertools.count())
    cache_directory = directory / "cache"

    def run_vdn(*flags: Any) -> ProcessUsage:
        command = [
            "train",
            "vdn",
            "battle/3m",
            "--steps=1e5",
            "--out",
            next(output_directories),
        ]
        return measure_process(
            *HALFSIGHT_COMMAND, *command, *flags, cache_directory=cache_directory
        )

    def compare_flags(
        title: str, base_flags: list[Any], larger_flags: list[Any]
    ) -> list[str]:
        # Each is compiled first, so that only the work is compared.
        for flags in (base_flags, larger_flags):
            run_vdn(*flags, "--steps=1")
        usages = run_vdn(*base_flags), run_vdn(*larger_flags)
        cells = (f"{x.seconds:.0f} s and {x.peak_gigabytes:.2f} GB" for x in usages)
        return [f"VDN on `3m`: {title}", ", then ".join(cells)]

    yield compare_flags("100,000 steps, then 1 million", [], ["--steps=1e6"])
    yield compare_flags("2 seeds, then 20", ["--seeds", 0, 1], ["--seeds", *range(20)])
    yield compare_flags(
        "a replay of 200,000, then 2 million", [], ["--method.replay=2e6"]
    )
    samples, _ = measure_training(
        "vdn", "battle/3m", 60, cache_directory=cache_directory
    )
    quarters = [samples[len(samples) * n // 4 - 1] for n in (1, 2, 3, 4)]
    cells = [f"{x.rss_bytes / 1e9:.2f} at {x.steps / 1e6:.1f}M" for x in quarters]
    yield ["VDN on `3m`: GB in use, by step", ", ".join(cells)]

    core_count = len(list_core_ids())
    one_core_rate = compute_step_rate(
        measure_training(
            "vdn",
            "battle/3m",
            15,
            cache_directory=cache_directory,
            cpu_ids=list_core_ids()[:1],
        )[0]
    )
    all_cores_rate = compute_step_rate(
        measure_training(
            "vdn", "battle/3m", 15, core_count, cache_directory=cache_directory
        )[0]
    )
    speedup = all_cores_rate / one_core_rate
    yield [
        "VDN on `3m`: steps a second of one seed on one core, "
        f"and {core_count} on {core_count}",
        f"{one_core_rate:,.0f} and {all_cores_rate:,.0f}: {speedup:.2f} times",
    ]


def main() -> None:
    all_parts = ["methods", "commands", "scaling"]
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", metavar="|".join(all_parts), default=all_parts
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seconds", type=float, default=3, help="per rate measurement")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if "methods" in options.parts:
            measure_methods(options.methods, options.seconds)
        if "commands" in options.parts:
            command_headers = [
                "`eval`",
                "`watch`",
                "`export`",
                "`report`",
                "`resume`",
                "`act`",
            ]
            write_table(
                "commands", ["run", *command_headers], measure_all_commands(directory)
            )
        if "scaling" in options.parts:
            rows = itertools.chain(
                measure_startup(directory), measure_scaling(directory)
            )
            write_table("scaling", ["work", "measured"], rows)


if __name__ == "__main__":
    main()
