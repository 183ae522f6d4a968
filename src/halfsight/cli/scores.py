"""Formats scores for the terminal."""

from collections.abc import Mapping, Sequence

from halfsight.metrics import METRICS, Metric
from halfsight.storage.run_directory import Run
from halfsight.utils.formatting import format_number


def format_scores(
    scores: Mapping[str, int | float], max_count: int | None = None
) -> str:
    """Format the first `max_count` metrics, as in `win rate 50%, return 12.00`."""
    parts = [
        f"{metric.label} {_format_value(metric, scores[key])}"
        for key, metric in METRICS.items()
        if key in scores
    ]
    return ", ".join(parts[:max_count])


def format_final_scores(runs: Sequence[Run]) -> str:
    """Format each run's step count, duration, last scores and curve file."""
    return "\n".join(
        f"\n{run.path}: finished {row['step']:,} steps in {row['seconds']:.1f} s\n"
        f"  score: {format_scores(row)}\n  curve: {run.curve_file}"
        for run in runs
        for row in run.metrics[-1:]
    )


def _format_value(metric: Metric, value: float) -> str:
    if not metric.is_percentage:
        return format_number(value)
    return f"{value:.1%}" if value in (0, 1) else f"{100 * value:.4g}%"
