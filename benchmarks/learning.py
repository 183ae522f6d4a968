"""Times the command line from a cold start to a test win rate, one run at a time.

    python benchmarks/learning.py --out runs/learning

Each run has an empty compilation cache. It stops at the first evaluation that reaches
its goal, if it has one, and its policy is then scored on 1,000 new episodes: the
evaluation that stopped it is biased upwards. Requires Unix.
"""

import argparse
import json
import subprocess
from pathlib import Path

from markdown_tables import print_table
from process_usage import HALFSIGHT_COMMAND, measure_process

from halfsight import Run
from halfsight.methods.plugin_roles import MIXERS
from halfsight.metrics import WIN_RATE

MAPS = ("8m", "3s5z", "5m_vs_6m", "2c_vs_64zg", "MMM2", "27m_vs_30m")
CASES = (
    *(f"elp:3m::{seed}" for seed in range(3)),
    *(f"elp:{map_name}::0" for map_name in MAPS),
    "qmix:8m:0.96:0",
    "qmix:3s5z:0.9:0",
)
EVERY_METHOD = [
    f"{method}:3m:0.95:0"
    for method in (
        *MIXERS,
        "pqn",
        "ippo",
        "mappo",
        *(f"elp+{mixer}" for mixer in MIXERS),
    )
]


def measure_row(case: str, output_directory: Path) -> list[str]:
    method, map_name, goal, seed = case.split(":")
    run = Run(output_directory / f"{method}-{map_name}" / f"seed-{seed}")
    base_method, _, teacher_mixer = method.partition("+")
    train_arguments = ["train", base_method, f"battle/{map_name}", "--seeds", seed]
    train_arguments += [
        "--out",
        run.path.parent,
        *(["--method.mixer", teacher_mixer] * bool(teacher_mixer)),
    ]
    usage = measure_process(
        *HALFSIGHT_COMMAND,
        *train_arguments,
        *["--stop-at", f"{WIN_RATE.key}={goal}"] * bool(goal),
    )
    eval_command = [
        *HALFSIGHT_COMMAND,
        "eval",
        run.path,
        "--episodes",
        "1000",
        "--json",
    ]
    scores, last_row = (
        json.loads(subprocess.check_output(eval_command)),
        run.metrics[-1],
    )
    return [
        *(method, map_name, seed, f"{float(goal):.0%}" if goal else "-"),
        *(
            f"{last_row['step']:,}",
            f"{last_row['seconds']:.0f}",
            f"{last_row[WIN_RATE.key]:.1%}",
        ),
        *(f"{scores[WIN_RATE.key]:.1%}", f"{usage.peak_gigabytes:.1f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "checks", nargs="*", default=CASES, help="METHOD[+TEACHER]:MAP:GOAL:SEED"
    )
    parser.add_argument(
        "--every-method", action="store_true", help="each discrete method, on 3m"
    )
    options = parser.parse_args()
    cases = EVERY_METHOD if options.every_method else options.checks
    headers = [
        "method",
        "map",
        "seed",
        "goal",
        "steps",
        "seconds",
        "win rate",
        "retested",
    ]
    print_table([*headers, "GB"], (measure_row(case, options.out) for case in cases))


if __name__ == "__main__":
    main()
