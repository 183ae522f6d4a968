"""Measures learning and collection speed on third-party environments.

    python benchmarks/external_envs.py learn --out runs/outside
    python benchmarks/external_envs.py collect

It needs mpe2, lbforaging and rware. Every run uses its recipe's settings.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from markdown_tables import print_table
from recipe_runs import train_or_reuse

import halfsight as hs
from halfsight.metrics import RETURN
from halfsight.utils.processes import count_usable_cores

# The spawned workers import this module, and must not load JAX.
if TYPE_CHECKING:
    from halfsight.training.trainer import Trainer

MPE_SPREAD = "pettingzoo/mpe2.simple_spread_v4:parallel_env"
CASES = {
    "spread": ("vdn", MPE_SPREAD),
    "speaker-listener": (
        "qmix",
        "pettingzoo/mpe2.simple_speaker_listener_v4:parallel_env",
    ),
    "foraging": ("vdn", "gym/Foraging-8x8-2p-1f-v3"),
    "cartpole": ("iql", "gym/CartPole-v1"),
    "pendulum": ("ddpg", "gym/Pendulum-v1"),
}
STEP_COUNT, REPEAT_COUNT = 20_000, 3


def measure_learning(name: str, output_directory: Path) -> list[str]:
    method, task = CASES[name]
    [run] = train_or_reuse(method, task, [0], output_directory / name)
    results = [
        hs.evaluate(policy, task, episodes=200) for policy in ("random", run.path)
    ]
    last_row = run.metrics[-1]
    scores = (f"{result[RETURN.key]:.4g}" for result in results)
    return [
        task,
        method,
        f"{last_row['step']:,}",
        f"{last_row['seconds']:.0f}",
        *scores,
    ]


def measure_raw_step_rate(include_state: bool) -> float:
    env = importlib.import_module("mpe2.simple_spread_v4").parallel_env()
    env.reset(seed=0)
    steps = STEP_COUNT // count_usable_cores()
    actions = np.random.default_rng(0).integers(5, size=(steps, 3)).tolist()
    start_time = time.perf_counter()
    for joint_action in actions:
        env.step(dict(zip(env.agents, joint_action, strict=True)))
        if not env.agents:
            env.reset()
        if include_state:
            env.state()
    return steps / (time.perf_counter() - start_time)


def make_collecting_trainer() -> "Trainer":
    """Return a trainer with QMIX's recipe that never reaches its first update."""
    from halfsight.config.experiment import resolve_experiment
    from halfsight.methods.registry import find_method
    from halfsight.training import devices
    from halfsight.training.trainer import Trainer

    settings = resolve_experiment(
        "qmix", MPE_SPREAD, {"method": {"update_every": 1e9}}
    ).method
    mesh, task = (
        devices.select_mesh(settings, devices.configure_devices()),
        hs.make_task(MPE_SPREAD),
    )
    return Trainer(task, find_method("qmix").learner(task, settings), settings, mesh)


def measure_collection() -> None:
    trainer, core_count = make_collecting_trainer(), count_usable_cores()
    state = trainer.advance(trainer.init(0), 1000)
    rates: dict[str, list[float]] = {
        "step": [],
        "step and state()": [],
        "Halfsight": [],
    }
    with multiprocessing.get_context("spawn").Pool(core_count) as pool:
        for _ in range(REPEAT_COUNT):
            rates["step"].append(
                sum(pool.map(measure_raw_step_rate, [False] * core_count))
            )
            rates["step and state()"].append(
                sum(pool.map(measure_raw_step_rate, [True] * core_count))
            )
            start_step, start_time = int(state.progress.steps), time.perf_counter()
            state = trainer.advance(state, start_step + STEP_COUNT)
            steps = int(state.progress.steps) - start_step
            rates["Halfsight"].append(steps / (time.perf_counter() - start_time))
    raw_rate = statistics.median(rates["step"])
    print_table(
        [f"on {core_count} cores", "steps a second", "range", "fraction of the first"],
        (
            [
                name,
                f"{median:,.0f}",
                f"{min(x):,.0f} to {max(x):,.0f}",
                f"{median / raw_rate:.0%}",
            ]
            for name, x in rates.items()
            for median in [statistics.median(x)]
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("mode", choices=["learn", "collect"])
    parser.add_argument("--out", type=Path, default=Path("runs/outside"))
    parser.add_argument("--checks", nargs="+", default=CASES, choices=CASES)
    options = parser.parse_args()
    if options.mode == "collect":
        measure_collection()
        return
    headers = ["task", "method", "steps", "seconds", "random", "trained"]
    print_table(
        headers, (measure_learning(name, options.out) for name in options.checks)
    )


if __name__ == "__main__":
    main()
