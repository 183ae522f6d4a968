"""Times a study on one core and on all, a large dry run, and a large report.

    python benchmarks/studies.py --out runs/studies

It needs Linux's taskset. The report's runs are synthetic, and serve only to time it.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from markdown_tables import print_table
from process_usage import HALFSIGHT_COMMAND, measure_process

from halfsight import Run
from halfsight.config.experiment import resolve_experiment
from halfsight.methods.plugin_roles import MIXERS
from halfsight.metrics import RETURN, WIN_RATE
from halfsight.tasks.battle.maps import get_descriptions
from halfsight.utils.processes import list_core_ids

SCALING_STUDY = """methods = ["vdn", "qmix"]
tasks = ["battle/3m"]
seeds = [0, 1, 2, 3, 4, 5]
"""
METHODS, MAPS = [*MIXERS, "pqn", "elp"], list(get_descriptions())
LARGE_STUDY = f"""methods = {METHODS}
tasks = {[f"battle/{name}" for name in MAPS[:20]]}
method.td_lambda = [0, 0.3, 0.6, 0.8, 0.9]
task.sight_range = [6, 9]
"""


def time_command(*arguments: Any, cpu_ids: list[int] | None = None) -> float:
    return measure_process(*HALFSIGHT_COMMAND, *arguments, cpu_ids=cpu_ids).seconds


def measure_scaling(output_directory: Path, steps: int) -> list[str]:
    file = output_directory / "scaling.toml"
    file.write_text(f"{SCALING_STUDY}steps = {steps}")
    all_cores_seconds = time_command(
        "study", file, "--out", output_directory / "every-core"
    )
    one_core_seconds = time_command(
        "study",
        file,
        "--out",
        output_directory / "one-core",
        cpu_ids=list_core_ids()[:1],
    )
    speedup = one_core_seconds / all_cores_seconds
    return [
        f"12 runs of {steps:,} steps, on one core and on {len(list_core_ids())}",
        f"{one_core_seconds:.0f} and {all_cores_seconds:.0f}: {speedup:.2f} times",
    ]


def measure_dry_run(output_directory: Path) -> list[str]:
    (file := output_directory / "large.toml").write_text(LARGE_STUDY)
    return [
        "a dry run of 2,000 cells",
        f"{time_command('study', file, '--dry-run'):.1f}",
    ]


def measure_report(output_directory: Path) -> list[str]:
    rng = np.random.default_rng(0)
    for method, name in itertools.product(METHODS, MAPS[:10]):
        experiment = resolve_experiment(method, f"battle/{name}", {"steps": 2e6})
        learning_duration = rng.uniform(20, 150)
        for seed in range(10):
            run = Run(output_directory / "synthetic" / name / method / f"seed-{seed}")
            run.path.mkdir(parents=True)
            run.write_config(experiment, seed)
            win_rates = (
                np.arange(201) / learning_duration + rng.normal(0, 0.05, 201)
            ).clip(0, 1)
            rows = [
                {
                    "step": 10_000 * i,
                    "seconds": i + seed,
                    RETURN.key: 20 * x,
                    WIN_RATE.key: x,
                }
                for i, x in enumerate(win_rates.tolist())
            ]
            run.rewrite_log(rows)
    duration = time_command(
        "report", output_directory / "synthetic", "--out", output_directory / "report"
    )
    return ["a report on 1,000 runs of 201 evaluations", f"{duration:.0f}"]


def main() -> None:
    checks = {
        "scaling": lambda output_directory: measure_scaling(
            output_directory, options.steps
        ),
        "dry_run": measure_dry_run,
        "report": measure_report,
    }
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checks", nargs="+", default=checks, choices=checks)
    parser.add_argument(
        "--steps", type=int, default=200_000, help="for each of 12 runs"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print_table(
        ["work", "seconds"], (checks[name](options.out) for name in options.checks)
    )


if __name__ == "__main__":
    main()
