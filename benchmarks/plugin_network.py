"""Compares the training speed of the built-in network with plug-in copies of it.

    python benchmarks/plugin_network.py

It writes the table in docs/performance.md. The programs run in turn, on one device,
and each figure is the median of the ratios within a turn.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from markdown_tables import write_table

import halfsight as hs
from halfsight.api.train import resolve_arguments
from halfsight.training import devices
from halfsight.training.trainer import Trainer

CASES = [
    ("elp", "battle/3m"),
    ("qmix", "battle/3m"),
    ("qmix", "battle/3s5z"),
    ("mappo", "battle/3m"),
]
TURN_COUNT, STEPS_PER_TURN, WIDTH = 30, 4096, 64


class Copy(hs.AgentNetwork):
    """The built-in recurrent network, from Halfsight's layers or from Equinox's."""

    encoder: Any
    core: Any
    head: Any
    spec: hs.Spec = eqx.field(static=True)

    def __init__(
        self, spec: hs.Spec, output_size: int, key: jax.Array, *, layers: str
    ) -> None:
        keys, self.spec = jax.random.split(key, 3), spec
        linear = hs.Dense if layers == "halfsight" else eqx.nn.Linear
        self.encoder = linear(
            spec.obs_size + spec.actions + spec.agents, WIDTH, key=keys[0]
        )
        self.core = hs.Gru(WIDTH, key=keys[1])
        if layers != "halfsight":
            self.core = eqx.nn.GRUCell(WIDTH, WIDTH, key=keys[1])
        self.head = linear(WIDTH, output_size, key=keys[2])

    def initial_carry(self) -> jax.Array:
        return jnp.zeros(WIDTH)

    def __call__(
        self,
        obs: jax.Array,
        last_action: jax.Array,
        agent_index: jax.Array,
        carry: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        action = jax.nn.one_hot(last_action, self.spec.actions)
        agent = jax.nn.one_hot(agent_index, self.spec.agents)
        embedding = self.encoder(jnp.concatenate([obs, action, agent]))
        hidden = self.core(jax.nn.relu(jax.nn.standardize(embedding)), carry)
        return self.head(hidden), hidden, hidden


def make_timer(method: str, task_name: str, layers: str | None) -> Callable[[], float]:
    """Return a function that trains for one turn, and returns its steps a second."""
    settings: dict[str, Any] = {"width": WIDTH, "recurrent": True}
    if method != "mappo":
        settings["aim"] = False
    if layers:
        settings |= {"network": Copy, "network_options": {"layers": layers}}
    experiment, _ = resolve_arguments(method, task_name, None, {"method": settings})
    task, mesh = hs.make_task(task_name), devices.make_mesh(jax.local_devices()[:1])
    trainer = Trainer(task, experiment.make_learner(task), experiment.method, mesh)
    state = trainer.advance(trainer.init(0), STEPS_PER_TURN)

    def measure_rate() -> float:
        nonlocal state
        start_step, start_time = int(state.progress.steps), time.perf_counter()
        state = trainer.advance(state, start_step + STEPS_PER_TURN)
        return (int(state.progress.steps) - start_step) / (
            time.perf_counter() - start_time
        )

    return measure_rate


def measure_row(method: str, task_name: str) -> list[str]:
    timers = [make_timer(method, task_name, x) for x in (None, "halfsight", "equinox")]
    turns = [[measure_rate() for measure_rate in timers] for _ in range(TURN_COUNT)]
    ratios = [statistics.median(turn[i] / turn[0] for turn in turns) for i in (1, 2)]
    rate = statistics.median(turn[0] for turn in turns)
    return [
        f"`{method}` on `{task_name}`",
        f"{rate:,.0f}",
        *(f"{x:.0%}" for x in ratios),
    ]


def main() -> None:
    argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0]).parse_args()
    devices.configure_devices()
    headers = [
        "run",
        "built-in, steps a second",
        "Halfsight's layers",
        "Equinox's layers",
    ]
    with devices.limit_lapack_threads():
        write_table("plugin-network", headers, (measure_row(*case) for case in CASES))


if __name__ == "__main__":
    main()
