"""Plots mean learning curves, with a panel for each task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from halfsight.metrics import PRIMARY_METRICS, REPORT_CURVE_METRICS, TEACHER_GAP, Metric
from halfsight.reports import plotting, statistics
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.plotting import LineStyle, LineStyles, RenderedFigure
from halfsight.reports.records import Curve, Series
from halfsight.reports.statistics import Estimate

XAxis = Literal["steps", "seconds"]
"""The field of `Curve` that is plotted horizontally."""

X_LABELS: dict[XAxis, str] = {
    "steps": "Environment steps",
    "seconds": "Seconds since the first evaluation",
}
_MAX_POINT_COUNT = 200
_OVERSHOOT_TOLERANCE = 0.01


class MeanCurve(NamedTuple):
    """The mean of several runs' curves."""

    x: Series
    estimate: Estimate
    """The mean and its 95% interval, at each `x`."""
    common_count: int
    """The number of leading points that every run reaches."""


def plot_learning_curves(
    groups: Sequence[Group], styles: LineStyles
) -> Iterator[RenderedFigure]:
    """Yield each metric's curves against steps and, if it is primary, against time."""
    for metric in REPORT_CURVE_METRICS:
        for x_axis in X_LABELS:
            if x_axis == "seconds" and metric not in PRIMARY_METRICS:
                continue
            plotted = [group for group in groups if _get_curves(group, metric, x_axis)]
            panels = list(partition_groups(plotted, "task").items())
            for figure_panels in plotting.split_into_figures(panels):
                yield _plot_figure(dict(figure_panels), metric, x_axis, styles)


def compute_mean_curve(
    curves: Sequence[Curve], x_axis: XAxis, *, is_fraction: bool = False
) -> MeanCurve:
    """Interpolate `curves` at common steps, without extrapolation, and average them.

    Args:
        curves: One for each run.
        x_axis: Runs are always aligned by step. With "seconds", `x` is their mean time.
        is_fraction: Whether to clip the interval to [0, 1].
    """
    run_steps = [curve.steps for curve in curves]
    start, common_end = max(x[0] for x in run_steps), min(x[-1] for x in run_steps)
    longest = max(run_steps, key=lambda x: x[-1])
    # Runs with the same budget overshoot it by different fractions of a rollout.
    end = (
        longest[-1]
        if longest[-1] > common_end * (1 + _OVERSHOOT_TOLERANCE)
        else common_end
    )
    steps = longest[:: -(-len(longest) // _MAX_POINT_COUNT)]
    interior_steps = steps[(steps > start) & (steps < end)]
    steps = np.union1d(interior_steps, [start, max(common_end, start), max(end, start)])
    values = np.array(
        [np.interp(steps, c.steps, c.values, np.nan, np.nan) for c in curves]
    )
    return MeanCurve(
        steps if x_axis == "steps" else _get_mean_seconds(curves, steps),
        statistics.estimate_mean(values, is_fraction=is_fraction),
        int((steps <= common_end).sum()),
    )


def _get_mean_seconds(curves: Sequence[Curve], steps: Series) -> Series:
    """Return the mean time from a run's first evaluation to each of `steps`.

    The origin excludes compilation, which only some seeds pay. Durations are averaged
    per interval, so the result does not decrease where a run ends.
    """
    seconds = np.array(
        [
            np.interp(steps, c.steps, c.seconds - c.seconds[0], right=np.nan)
            for c in curves
        ]
    )
    return np.nanmean(np.diff(seconds, prepend=0), axis=0).cumsum()


def _get_curves(group: Group, metric: Metric, x_axis: XAxis) -> list[Curve]:
    curves = [record.curves.get(metric.key) for record in group.records]
    return [
        c for c in curves if c is not None and np.isfinite(getattr(c, x_axis)).all()
    ]


def _plot_figure(
    groups_by_task: Mapping[str, Sequence[Group]],
    metric: Metric,
    x_axis: XAxis,
    styles: LineStyles,
) -> RenderedFigure:
    figure, all_axes = plotting.create_panels(list(groups_by_task))
    for axes, groups in zip(all_axes, groups_by_task.values(), strict=True):
        for group in groups:
            curves = _get_curves(group, metric, x_axis)
            _plot_mean_curve(axes, curves, metric, x_axis, styles[group.method])
        if metric == TEACHER_GAP:
            axes.axhline(0, color="grey", linewidth=0.8)
        plotting.configure_score_axis(axes, metric)
        axes.set_xlabel(X_LABELS[x_axis])
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(plotting.make_tick_locator())
        if x_axis == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    plotted = [group for groups in groups_by_task.values() for group in groups]
    methods = {group.method for group in plotted}
    plotting.add_legend(
        figure, {name: styles[name] for name in styles if name in methods}
    )
    caption = (
        f"{metric.title} against {X_LABELS[x_axis].lower()}: the mean over runs, with "
        "its 95% interval. The line is dotted after the shortest run has ended."
    )
    if x_axis == "seconds":
        caption += (
            " Runs are aligned by step, and plotted at their mean wall-clock time."
        )
    return plotting.render_figure(figure, f"{metric.key}-{x_axis}", caption, plotted)


def _plot_mean_curve(
    axes: Axes, curves: Sequence[Curve], metric: Metric, x_axis: XAxis, style: LineStyle
) -> None:
    x, (mean, low, high), common_count = compute_mean_curve(
        curves, x_axis, is_fraction=metric.is_fraction
    )
    marker = "." if common_count == 1 else ""
    axes.plot(x[:common_count], mean[:common_count], marker=marker, **style)
    if common_count < len(x):
        tail = slice(max(common_count - 1, 0), None)
        axes.plot(x[tail], mean[tail], color=style["color"], linestyle=":")
    if len(curves) > 1:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
