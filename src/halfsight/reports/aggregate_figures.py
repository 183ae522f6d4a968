"""Plots an aggregate: IQMs, performance profiles and probabilities of improvement."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from halfsight.reports import plotting
from halfsight.reports.aggregates import PROFILE_THRESHOLDS, Aggregate
from halfsight.reports.plotting import LineStyle, LineStyles, RenderedFigure
from halfsight.reports.statistics import Estimate


def plot_aggregate(
    aggregate: Aggregate, styles: LineStyles
) -> Iterator[RenderedFigure]:
    """Yield the figures of `aggregate`, given each method's line style."""
    label, task_count = aggregate.score_label, len(aggregate.tasks)
    caption_end = (
        f"over {task_count} task{'s' * (task_count > 1)}, "
        "with 95% stratified bootstrap intervals."
    )

    def render(figure: Figure, suffix: str, subject: str) -> RenderedFigure:
        name, caption = f"{aggregate.metric.key}-{suffix}", f"{subject} {caption_end}"
        return plotting.render_figure(figure, name, caption, aggregate.groups)

    row_styles = [styles[method] for method in aggregate.iqms]
    figure, _ = _plot_intervals(aggregate.iqms, row_styles, f"IQM {label}")
    yield render(figure, "iqm", f"The interquartile mean of the {label}")

    yield render(_plot_profiles(aggregate, styles), "profile", "Performance profiles")

    if aggregate.improvements:
        rows = {
            f"{x} > {y}": estimate
            for (x, y), estimate in aggregate.improvements.items()
        }
        row_styles = [styles[method] for method, _ in aggregate.improvements]
        figure, axes = _plot_intervals(rows, row_styles, "Probability of improvement")
        axes.axvline(0.5, color="grey", linewidth=0.8)
        axes.set_xlim(-0.02, 1.02)
        subject = f"The probability of a higher {label} in one run,"
        yield render(figure, "improvement", subject)


def _plot_profiles(aggregate: Aggregate, styles: LineStyles) -> Figure:
    figure, [axes] = plotting.create_panels([""])
    for method, (fractions, low, high) in aggregate.profiles.items():
        axes.plot(
            PROFILE_THRESHOLDS, fractions, drawstyle="steps-post", **styles[method]
        )
        colour = styles[method]["color"]
        axes.fill_between(
            PROFILE_THRESHOLDS,
            low,
            high,
            step="post",
            color=colour,
            alpha=0.15,
            linewidth=0,
        )
    axes.set_xlabel(f"{aggregate.score_label.capitalize()} τ")
    axes.set(ylabel="Fraction of runs above τ", xlim=(0, 1), ylim=(-0.02, 1.02))
    plotting.add_legend(
        figure, {method: styles[method] for method in aggregate.profiles}
    )
    return figure


def _plot_intervals(
    rows: Mapping[str, Estimate], styles: Sequence[LineStyle], x_label: str
) -> tuple[Figure, Axes]:
    """Plot each estimate's interval as a horizontal bar, with a tick at its value."""
    names = [plotting.wrap_label(name) for name in rows]
    height = 0.6 + 0.16 * sum(name.count("\n") + 1.5 for name in names)
    figure, [axes] = plotting.create_panels([""], height)
    figure.set_figwidth(2.9 + 0.07 * min(max(map(len, names)), 44))
    for index, (estimate, style) in enumerate(zip(rows.values(), styles, strict=True)):
        colour = style["color"]
        axes.plot(
            [estimate.low, estimate.high],
            [index] * 2,
            color=colour,
            linewidth=7,
            alpha=0.4,
            solid_capstyle="butt",
        )
        axes.plot(
            estimate.value, index, "|", color=colour, markersize=11, markeredgewidth=2
        )
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", visible=False)
    return figure, axes
