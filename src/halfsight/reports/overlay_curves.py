"""Overlays normalised curves of intrinsic return, routing accuracy and return.

They show how the two levels of a hierarchical method, such as MADDPG-M, learn together.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import EngFormatter, PercentFormatter

from halfsight.metrics import REPORT_OVERLAY_METRICS, RETURN, Metric
from halfsight.reports import plotting
from halfsight.reports.curves import X_LABELS, compute_mean_curve
from halfsight.reports.groups import Group
from halfsight.reports.plotting import RenderedFigure
from halfsight.reports.records import Series

_CAPTION = (
    "The learning of both levels: each mean curve, scaled from its minimum (0) to its "
    "maximum (100%), against steps on a logarithmic scale."
)


def compute_normalised_curves(group: Group) -> dict[Metric, tuple[Series, Series]]:
    """Return the steps and the min-max normalised mean of each overlaid metric.

    The result is empty if any of them is missing or constant, as the routing accuracy
    of an oracle route is.
    """
    normalised_curves = {}
    for metric in REPORT_OVERLAY_METRICS:
        curves = [r.curves[metric.key] for r in group.records if metric.key in r.curves]
        if not curves:
            return {}
        steps, estimate, common_count = compute_mean_curve(curves, "steps")
        steps, mean = steps[:common_count], estimate.value[:common_count]
        if common_count < 2 or not (value_range := np.ptp(mean)):
            return {}
        normalised_curves[metric] = steps, (mean - mean.min()) / value_range
    return normalised_curves


def plot_overlay_curves(groups: Sequence[Group]) -> Iterator[RenderedFigure]:
    """Yield figures with a panel for each group that has normalised curves."""
    panels = [(g, curves) for g in groups if (curves := compute_normalised_curves(g))]
    styles = plotting.assign_styles(metric.title for metric in REPORT_OVERLAY_METRICS)
    for figure_panels in plotting.split_into_figures(panels):
        plotted = [group for group, _ in figure_panels]
        titles = [f"{group.task_label}: {group.method}" for group in plotted]
        figure, all_axes = plotting.create_panels(titles)
        for axes, (_, curves) in zip(all_axes, figure_panels, strict=True):
            for metric, curve in curves.items():
                axes.plot(*curve, **styles[metric.title])
            steps, _ = curves[RETURN]
            # A tick inside the linear region would overlap the tick at 0.
            linear_threshold = 10 ** np.floor(np.log10(steps[1]))
            axes.set_xscale("symlog", linthresh=linear_threshold, linscale=0.4)
            axes.set(xlabel=X_LABELS["steps"], ylabel="Fraction of its range")
            axes.set_xlim(steps[0], steps[-1])
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
        plotting.add_legend(figure, styles)
        yield plotting.render_figure(figure, "levels", _CAPTION, plotted)
