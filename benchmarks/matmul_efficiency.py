"""Compares the FLOP rate of training with the CPU's peak matrix multiplication rate.

    python benchmarks/matmul_efficiency.py

It writes the table in docs/performance.md. Matrix products are counted in the compiled
program's HLO, and timed by XLA's profiler. It supports only CPUs.
"""

import argparse
import collections
import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from markdown_tables import write_table
from workloads import MATCHED_SETTINGS

import halfsight as hs
from halfsight.config.experiment import resolve_experiment
from halfsight.methods.registry import find_method
from halfsight.training import devices
from halfsight.training.trainer import Trainer

CASES = {
    "QMIX, as beside JaxMARL": ("qmix", "smax/2s3z", MATCHED_SETTINGS["qmix"]),
    "MAPPO, as beside JaxMARL": ("mappo", "smax/2s3z", MATCHED_SETTINGS["mappo"]),
    "ELP on `battle/3s5z`, not aiming": ("elp", "battle/3s5z", {"aim": False}),
}
MATRIX_SIZE, TIMED_SECONDS = 1024, 4
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*)$", re.MULTILINE)
_SHAPE = re.compile(r"f32\[([\d,]*)\]")


def measure_seconds(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def measure_peak_flops(mesh: Mesh) -> float:
    """Return FLOP per second when each device squares its own large matrix."""
    partition = P(devices.DEVICE_AXIS)
    square = jax.shard_map(
        lambda x: x @ x, mesh=mesh, in_specs=partition, out_specs=partition
    )
    x = np.ones((mesh.size * MATRIX_SIZE, MATRIX_SIZE), np.float32)
    x, square = jax.device_put(x, jax.NamedSharding(mesh, partition)), jax.jit(square)
    seconds = min(measure_seconds(lambda: square(x)) for _ in range(20))
    return 2 * mesh.size * MATRIX_SIZE**3 / seconds


def count_matmul_flops(program: str) -> dict[str, float]:
    """Return the FLOP count of each matrix product in the HLO text, by instruction."""
    lines = dict(_INSTRUCTION.findall(program))

    def get_shape(name: str) -> list[int]:
        match: Any = _SHAPE.match(lines[name])
        return [int(size) for size in match[1].split(",") if size]

    flop = {}
    for name, line in lines.items():
        if dot := re.search(r" dot\(%([^,]+),.*lhs_contracting_dims=\{(\d+)", line):
            flop[name] = 2 * math.prod(get_shape(name)) * get_shape(dot[1])[int(dot[2])]
    # A product that is delegated to a library is wrapped in a separate computation.
    for name, line in lines.items():
        if name.startswith("ynn_fusion"):
            callee = line.partition("calls=")[2].partition(",")[0]
            body = program.partition(f"\n{callee} ")[2].partition("\n}")[0]
            flop[name] = sum(flop.get(x, 0) for x, _ in _INSTRUCTION.findall(body))
    return flop


def collect_profile_events(function: Callable[[], Any]) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(function())
        file = next(Path(directory).rglob("*.xplane.pb"))
        for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
            for line in plane.lines:
                yield from line.events


def measure_row(
    title: str, method: str, task_name: str, settings: dict[str, Any]
) -> list[str]:
    method_settings = resolve_experiment(method, task_name, {"method": settings}).method
    task = hs.make_task(task_name)
    mesh = devices.select_mesh(method_settings, jax.local_devices())
    trainer = Trainer(
        task, find_method(method).learner(task, method_settings), method_settings, mesh
    )
    state, step_counts = trainer.init(0), []

    def train(steps: float) -> None:
        nonlocal state
        start_step = int(state.progress.steps)
        state = trainer.advance(state, start_step + math.ceil(steps))
        step_counts.append(int(state.progress.steps) - start_step)

    train(1)
    step_seconds = measure_seconds(lambda: train(1)) / step_counts[-1]
    step_seconds = (
        measure_seconds(lambda: train(TIMED_SECONDS / step_seconds)) / step_counts[-1]
    )
    flop = count_matmul_flops(trainer.start_compilation().result().as_text())
    # The profiler slows the many small kernels, so only large ones are timed by it.
    totals: collections.Counter[str] = collections.Counter()
    for event in collect_profile_events(lambda: train(0.5 / step_seconds)):
        if event.name in flop:
            totals.update(flop=flop[event.name], nanoseconds=event.duration_ns)
    flop_per_step = totals["flop"] / step_counts[-1]
    achieved_flops, peak_flops = flop_per_step / step_seconds, measure_peak_flops(mesh)
    matmul_seconds = totals["nanoseconds"] / 1e9 / mesh.size / step_counts[-1]
    return [
        title,
        f"{flop_per_step / 1e6:.1f}",
        f"{achieved_flops / 1e9:.0f}",
        f"{peak_flops / 1e9:.0f}",
        f"{achieved_flops / peak_flops:.0%}",
        f"{matmul_seconds / step_seconds:.0%}",
    ]


def main() -> None:
    argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0]).parse_args()
    devices.configure_devices()
    headers = ["run", "MFLOP a step", "GFLOP a second", "peak", "fraction of peak"]
    with devices.limit_lapack_threads():
        rows = (measure_row(title, *case) for title, case in CASES.items())
        write_table("limit", [*headers, "time in products"], rows)


if __name__ == "__main__":
    main()
