"""Trains the runs that a benchmark needs, and reuses those that exist."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import halfsight as hs


def train_or_reuse(
    method: str,
    task: str,
    seeds: Sequence[int],
    output_directory: Path,
    /,
    steps: int | None = None,
    **settings: Any,
) -> list[hs.Run]:
    """Return a finished run for each seed, training those that do not exist yet."""
    runs = [hs.Run(output_directory / f"seed-{seed}") for seed in seeds]
    missing_seeds = [
        s for s, run in zip(seeds, runs, strict=True) if not run.path.exists()
    ]
    if missing_seeds:
        hs.train_seeds(
            method,
            task,
            seeds=missing_seeds,
            steps=steps,
            out=output_directory,
            settings=settings,
        )
    for run in runs:
        if run.metrics[-1]["step"] < run.config["steps"]:
            raise SystemExit(f"{run.path} is unfinished. Delete it and run again.")
    return runs


def parse_variant(variant: str) -> tuple[str, dict[str, Any]]:
    """Split a variant such as `commnet+silent=true` into its method and settings."""
    method, *overrides = variant.split("+")
    return method, dict(override.split("=") for override in overrides)
