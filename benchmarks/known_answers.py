"""Trains methods on problems whose optimal return is known, and prints the scores.

    python benchmarks/known_answers.py --out runs/known --problems DIR

Every run uses its recipe, and is scored by its last policy: exactly on a Dec-POMDP, and
otherwise on new episodes. DIR contains the MADP toolbox's `broadcastChannel.dpomdp`.
Finished runs are reused, so the tasks can be divided among several processes.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from markdown_tables import print_table
from recipe_runs import parse_variant, train_or_reuse

import halfsight as hs
from halfsight.metrics import EXACT_RETURN, RETURN


class Problem(NamedTuple):
    task: str
    optimal_return: float
    variants: str
    """Separated by spaces, each with any overrides, as in `commnet+silent=true`."""
    episode_count: int = 8
    seed_count: int = 5
    horizon: int | None = None


# PyMARL's exploration schedule, which is shorter than the recipe's.
_SHORT_EPSILON_SCHEDULE = "epsilon_steps=5e4"
_ONE_STEP = "td_lambda=0"
PROBLEMS = {
    "matrix": Problem("game/qtran-matrix", 8, "qtran qplex cw-qmix ow-qmix vdn qmix"),
    "two-step": Problem("game/two-step", 8, "qmix vdn"),
    "hunt": Problem(
        "game/predator-prey",
        40,
        f"ow-qmix vdn ow-qmix+{_SHORT_EPSILON_SCHEDULE} vdn+{_SHORT_EPSILON_SCHEDULE}",
        episode_count=500,
        seed_count=3,
    ),
    "riddle": Problem("game/switch-riddle", 20 / 27, "dial rial", episode_count=50_000),
    "levers": Problem(
        "game/levers",
        1,
        "commnet commnet+silent=true",
        episode_count=20_000,
        seed_count=10,
    ),
    "peek": Problem(
        "game/peek",
        0.9,
        f"elp+{_ONE_STEP} elp elp-plus+{_ONE_STEP}",
        episode_count=50_000,
    ),
    "tiger": Problem("game/dec-tiger", 5.1908125, "vdn elp-plus", horizon=3),
    "tiger-4": Problem(
        "game/dec-tiger",
        4.8027552,
        "elp elp-plus elp-plus+joint_teacher=false",
        horizon=4,
    ),
    "broadcast": Problem("dpomdp/{}/broadcastChannel.dpomdp", 3.89, "vdn", horizon=4),
}


def measure_row(
    problem: Problem, variant: str, directory: Path, output_directory: Path
) -> list[str]:
    method, overrides = parse_variant(variant)
    settings: dict[str, Any] = {"method": overrides}
    if problem.horizon:
        settings["task"] = {"horizon": problem.horizon}
    task = problem.task.format(directory)
    runs = train_or_reuse(
        method, task, range(problem.seed_count), output_directory / variant, **settings
    )
    results = [hs.evaluate(run.path, episodes=problem.episode_count) for run in runs]
    returns = [result.get(EXACT_RETURN.key, result[RETURN.key]) for result in results]
    if problem.horizon and max(returns) > problem.optimal_return + 1e-6:
        raise SystemExit(
            f"{variant} exceeded the optimum of {task}: information leaks."
        )
    values = (
        problem.optimal_return,
        statistics.median(returns),
        min(returns),
        max(returns),
    )
    return [
        f"`{problem.task.replace('{}/', '')}`"
        + f", horizon {problem.horizon}" * bool(problem.horizon),
        f"`{variant}`",
        *(f"{value:.4g}" for value in values),
        f"{len(runs)} x {runs[0].config['steps']:,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--problems", type=Path, help="the .dpomdp directory; omit it to skip that row"
    )
    parser.add_argument("--only", nargs="+", default=PROBLEMS, choices=PROBLEMS)
    options = parser.parse_args()
    rows = (
        measure_row(PROBLEMS[name], variant, options.problems, options.out / name)
        for name in options.only
        if options.problems or name != "broadcast"
        for variant in PROBLEMS[name].variants.split()
    )
    headers = ["task", "method", "optimum", "median", "lowest", "highest"]
    print_table([*headers, "seeds x steps"], rows)


if __name__ == "__main__":
    main()
