"""Times calls of the Python API for resource_usage.py, and prints JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import halfsight as hs
from halfsight.storage.run_directory import TrainingStatus

ACT_CALL_COUNT = 2000


def sample_training(
    method: str, task: str, seconds: float, options: dict[str, Any]
) -> None:
    """Train for `seconds` after compilation. Print (seed, time, steps, RSS) samples."""
    process, samples = psutil.Process(), []

    def record_sample(status: TrainingStatus) -> None:
        if status.steps:
            elapsed, rss_bytes = time.time() - LAUNCH_TIME, process.memory_info().rss
            samples.append((status.seed, elapsed, status.steps, rss_bytes))
            if elapsed - samples[0][1] >= seconds:
                print(json.dumps(samples), flush=True)
                os._exit(0)

    hs.train_seeds(method, task, progress=record_sample, **options)


def time_api_calls(
    path: str, task: str | None, directory_name: str
) -> dict[str, list[float]]:
    """Return the seconds that each function takes on its first and second call."""
    run, directory = hs.Run.open(path), Path(directory_name)
    calls: dict[str, Callable[[], Any]] = {
        "eval": lambda: hs.evaluate(path, task),
        "watch": lambda: hs.watch(path, task, out=directory / "episode.gif"),
        "export": lambda: hs.export(path, out=directory / "policy.onnx"),
        "report": lambda: hs.report(path, out=directory / "report"),
        "resume": lambda: hs.resume(path, task, steps=run.metrics[-1]["step"] + 1),
    }
    times = {name: [_time_call(call), _time_call(call)] for name, call in calls.items()}
    return times | {"act": _time_policy(path)}


def _time_policy(path: str) -> list[float]:
    import numpy as np

    start_time = time.perf_counter()
    policy = hs.load_policy(path)
    memory = policy.reset()
    obs = np.ones((policy.spec.agents, policy.spec.obs_size), np.float32)

    def act(call_count: int) -> None:
        nonlocal memory
        for _ in range(call_count):
            actions, memory = policy.act(obs, None, memory)
            np.asarray(actions)

    act(1)
    return [
        time.perf_counter() - start_time,
        _time_call(lambda: act(ACT_CALL_COUNT)) / ACT_CALL_COUNT,
    ]


def _time_call(call: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    LAUNCH_TIME, name, *arguments = json.loads(sys.argv[1])
    print(
        json.dumps({"train": sample_training, "api": time_api_calls}[name](*arguments))
    )
