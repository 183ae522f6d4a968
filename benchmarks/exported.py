"""Compares exported ONNX policies with `load_policy`, in actions and in latency.

    python benchmarks/exported.py --out runs/exported --python PATH/TO/python

That interpreter needs onnxruntime and NumPy, and must not have JAX.
"""

import argparse
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

# The other interpreter runs this file too, so Halfsight is imported inside functions.
if TYPE_CHECKING:
    from halfsight import Run

CASES = (
    ("elp", "battle/8m", 800_000),
    ("mappo", "battle/3m", 400_000),
    ("maddpg-m", "spread/broadcast-alternating", 1_400_000),
)
EPISODE_COUNT = 100


def measure_microseconds(function: Callable[[], object]) -> float:
    return 1e6 * float(np.median(timeit.repeat(function, number=500, repeat=9))) / 500


def record_episodes(run: "Run") -> tuple[dict[str, np.ndarray], float]:
    """Return the steps of complete episodes, and the microseconds per `act` call."""
    import jax

    import halfsight as hs

    policy, task, rows = hs.load_policy(run.path), run.make_task(), []
    reset, step_env = jax.jit(task.reset), jax.jit(task.step)
    for episode in range(EPISODE_COUNT):
        key = jax.random.key(episode)
        (env_state, step), memory, is_first = reset(key), policy.reset(), True
        while not (step.terminated or step.truncated):
            actions, memory = policy.act(step.obs, step.legal, memory)
            rows.append(jax.device_get((is_first, step.obs, step.legal, actions)))
            (env_state, step), is_first = step_env(env_state, actions, key), False
    _, obs, legal, _ = rows[5]
    microseconds = measure_microseconds(
        lambda: np.asarray(policy.act(obs, legal, memory)[0])
    )
    columns = map(np.array, zip(*rows, strict=True))
    names = ("is_first", "obs", "legal", "actions")
    return dict(zip(names, columns, strict=True)), microseconds


def replay_with_onnxruntime(directory: Path) -> None:
    """Replay the recorded steps in the interpreter without JAX, and print JSON."""
    import importlib.util

    import onnxruntime

    if importlib.util.find_spec("jax"):
        sys.exit("--python must be an interpreter without JAX.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "policy.onnx", options)
    initial_memory, errors = np.zeros(session.get_inputs()[2].shape, np.float32), []
    memory = initial_memory
    for is_first, obs, legal, expected in zip(
        *np.load(directory / "steps.npz").values(), strict=True
    ):
        feed = {
            "obs": obs,
            "legal": legal,
            "memory": initial_memory if is_first else memory,
        }
        actions, memory = session.run(None, feed)
        errors.append(float(np.abs(actions - expected).max()))
    microseconds = measure_microseconds(lambda: session.run(None, feed))
    print(json.dumps([len(errors), max(errors), microseconds]))


def measure_row(
    method: str, task: str, steps: int, output_directory: Path, python: str
) -> list[str]:
    from recipe_runs import train_or_reuse

    import halfsight as hs

    [run] = train_or_reuse(method, task, [0], output_directory / method, steps=steps)
    file = hs.export(run.path, out=output_directory / method / "policy.onnx")
    recorded_steps, jax_microseconds = record_episodes(run)
    np.savez(output_directory / method / "steps.npz", **recorded_steps)
    command = [python, "-P", __file__, "--replay", "--out", output_directory / method]
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": ""}
    step_count, max_error, microseconds = json.loads(
        subprocess.check_output(command, env=variables)
    )
    kilobytes = f"{file.stat().st_size / 1000:.0f}"
    return [
        method,
        task,
        kilobytes,
        f"{step_count:,}",
        f"{max_error:.1g}",
        f"{jax_microseconds:.0f}",
        f"{microseconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument(
        "--replay", dest="should_replay", action="store_true", help=argparse.SUPPRESS
    )
    options = parser.parse_args()
    if options.should_replay:
        replay_with_onnxruntime(options.out)
        return
    from markdown_tables import print_table

    headers = [
        "method",
        "task",
        "kB",
        "steps",
        "max action difference",
        "`act`, µs",
        "ONNX, µs",
    ]
    print_table(
        headers, (measure_row(*case, options.out, options.python) for case in CASES)
    )


if __name__ == "__main__":
    main()
