"""Evaluates MADDPG-M on tasks that need several senders, or have many agents.

    python benchmarks/senders.py --out runs/senders

Every run uses its recipe, and is scored by its last policy on 500 new episodes.
Finished runs are reused, so the rows can be divided among several processes.
"""

from pathlib import Path
from typing import NamedTuple

from markdown_tables import format_mean_and_range, run_table_script
from recipe_runs import parse_variant, train_or_reuse

import halfsight as hs
from halfsight.metrics import RETURN, ROUTING_ACCURACY
from halfsight.networks.controllers.base import get_channel

SEEDS, EPISODE_COUNT, EVAL_SEED_OFFSET = (0, 1, 2), 500, 1000


class Scenario(NamedTuple):
    name: str
    agents: int
    variants: tuple[str, ...] = ("maddpg-m", "meta-agent")


SCENARIOS = {
    "scattered": Scenario(
        "scattered", 5, ("ddpg", "mappo", "maddpg-m+slots=1", "maddpg-m", "ddpg-oc")
    ),
    "6": Scenario("broadcast-alternating", 6),
    "10": Scenario("broadcast-alternating", 10),
}


def count_messages(run: hs.Run) -> int:
    """Return the observations sent per step. A broadcast counts once."""
    channel = get_channel(hs.load_policy(run.path).controller)
    spec = run.make_task().spec
    is_broadcast = run.config["method"].get("medium") == "broadcast"
    is_broadcast |= channel.count_messages(spec) == spec.agents
    return channel.count_messages(spec) * (1 if is_broadcast else spec.agents)


def measure_row(scenario: Scenario, variant: str, output_directory: Path) -> list[str]:
    method, overrides = parse_variant(variant)
    runs = train_or_reuse(
        method,
        f"spread/{scenario.name}",
        SEEDS,
        output_directory / f"{scenario.name}-{scenario.agents}" / variant,
        method=overrides,
        task={"agents": scenario.agents},
    )
    results = [
        hs.evaluate(
            run.path, episodes=EPISODE_COUNT, seed=EVAL_SEED_OFFSET + run.config["seed"]
        )
        for run in runs
    ]
    accuracies = [
        result[ROUTING_ACCURACY.key]
        for result in results
        if ROUTING_ACCURACY.key in result
    ]
    return [
        f"`{scenario.name}`, {scenario.agents} agents: `{variant}`",
        f"{runs[0].config['steps'] / 1e6:g}M",
        format_mean_and_range([result[RETURN.key] for result in results], 1),
        format_mean_and_range(accuracies, 3) if accuracies else "",
        str(count_messages(runs[0])),
    ]


if __name__ == "__main__":
    headers = ["run", "steps", "return", "routing accuracy", "messages a step"]
    run_table_script("senders", headers, SCENARIOS, measure_row, __doc__)
