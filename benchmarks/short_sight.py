"""Compares ELP's extensions with their baselines, on battles at two sight ranges.

    python benchmarks/short_sight.py --out runs/short-sight

A run is scored by its last evaluation. Finished runs are reused, so the rows can be
divided among several processes.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from markdown_tables import format_mean_and_range, run_table_script
from recipe_runs import parse_variant, train_or_reuse

import halfsight as hs
from halfsight.metrics import RETURN, WIN_RATE

SEEDS, EVALUATION_COUNT, EPISODE_COUNT = (0, 1, 2), 10, 256
VALUE_METHODS = ("qmix", "elp", "elp-plus")
POLICY_GRADIENT_VARIANTS = ("mappo", "elp-ppo", "elp-ppo+kl_weight=0")
COMMUNICATION_VARIANTS = ("qmix+slots=1", "elp+slots=1")
# The value methods use the policy-gradient methods' network, with no target head.
MATCHED_NETWORK = {"aim": False, "recurrent": True}
# On 5m_vs_6m ELP's students collect, as ELP-plus's always do.
STUDENT_COLLECTION = {"collector": "student", "temperature": 0.3}


class Scenario(NamedTuple):
    map_name: str
    sight_range: int
    steps: int
    target_return: float
    """The table shows the first step at which the mean return reaches this."""
    variants: tuple[str, ...] = VALUE_METHODS + POLICY_GRADIENT_VARIANTS


SCENARIOS = {
    "3s5z:9": Scenario("3s5z", 9, 1_000_000, 18),
    "3s5z:3": Scenario(
        "3s5z",
        3,
        1_000_000,
        18,
        VALUE_METHODS + COMMUNICATION_VARIANTS + POLICY_GRADIENT_VARIANTS,
    ),
    "5m_vs_6m:9": Scenario("5m_vs_6m", 9, 1_600_000, 14),
    "5m_vs_6m:3": Scenario("5m_vs_6m", 3, 1_000_000, 5),
}


def train_variant(
    scenario: Scenario, variant: str, output_directory: Path
) -> list[hs.Run]:
    method, overrides = parse_variant(variant)
    if method in VALUE_METHODS:
        overrides |= MATCHED_NETWORK
        if scenario.map_name == "5m_vs_6m":
            overrides |= {"state_scale": 1.0} | (
                STUDENT_COLLECTION if method == "elp" else {}
            )
    return train_or_reuse(
        method,
        f"battle/{scenario.map_name}",
        SEEDS,
        output_directory / f"{scenario.map_name}-{scenario.sight_range}" / variant,
        steps=scenario.steps,
        method=overrides | {"anneal_steps": scenario.steps},
        task={"sight_range": scenario.sight_range},
        eval={"every": scenario.steps // EVALUATION_COUNT, "episodes": EPISODE_COUNT},
    )


def measure_row(scenario: Scenario, variant: str, output_directory: Path) -> list[str]:
    logs = [
        run.metrics[-EVALUATION_COUNT:]
        for run in train_variant(scenario, variant, output_directory)
    ]
    win_rates, returns, steps = (
        np.array([[log_row[key] for log_row in log] for log in logs])
        for key in (WIN_RATE.key, RETURN.key, "step")
    )
    steps_at_target = steps.mean(0)[returns.mean(0) >= scenario.target_return]
    return [
        f"`{scenario.map_name}`, sight {scenario.sight_range}: `{variant}`",
        format_mean_and_range(100 * win_rates[:, -1], 0),
        format_mean_and_range(returns[:, -1], 1),
        f"{returns.mean():.1f}",
        f"{steps_at_target[0] / 1e6:.2f}M" if len(steps_at_target) else "never",
    ]


if __name__ == "__main__":
    headers = ["run", "win rate, %", "return", "return over the run", "steps to target"]
    run_table_script("short-sight", headers, SCENARIOS, measure_row, __doc__)
