"""Plots a run's learning curve, curve.png."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from halfsight.metrics import RUN_CURVE_METRICS, TEACHER
from halfsight.utils.files import atomic_write


def plot_learning_curve(
    rows: Sequence[Mapping[str, int | float]], title: str, path: Path
) -> None:
    """Write a PNG with one panel for each of `RUN_CURVE_METRICS` that was logged.

    Args:
        rows: The run's log, with at least one row.
        title: The figure's title.
        path: The file to replace atomically.
    """
    metrics = [metric for metric in RUN_CURVE_METRICS if metric.key in rows[0]]
    figure = Figure(figsize=(4.8 * len(metrics), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    steps = [row["step"] for row in rows]
    for index, metric in enumerate(metrics):
        axes = figure.add_subplot(1, len(metrics), index + 1)
        axes.plot(steps, [row[metric.key] for row in rows], ".-", label="policy")
        if (teacher_key := metric.for_reference(TEACHER).key) in rows[0]:
            scores = [row[teacher_key] for row in rows]
            axes.plot(steps, scores, "--", color="grey", label=TEACHER, zorder=1)
            axes.legend(frameon=False)
        if metric.is_fraction:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.set(xlabel="Environment steps", ylabel=metric.title)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=130)
