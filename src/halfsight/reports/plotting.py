"""Styles, panel layout, legends and rendering, for all of a report's figures."""

import io
import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from halfsight.metrics import Metric
from halfsight.reports.groups import Group

RC_PARAMS = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    # Journals reject Type 3 fonts, which are the default.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
}
_MAX_PANEL_COUNT = 12
_MAX_FLAG_COUNT = 12
_PANEL_SIZE = (3.2, 2.3)
# Based on Okabe and Ito's colour-blind-safe palette, and extended to ten colours.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#222222", "#7b5cb8", "#8c6d31", "#999999"),
)

Item = TypeVar("Item")


class LineStyle(TypedDict):
    """Keyword arguments of `Axes.plot`."""

    color: str
    linestyle: str


LineStyles = Mapping[str, LineStyle]


class RenderedFigure(NamedTuple):
    """A figure encoded as PNG and PDF."""

    name: str
    caption: str
    png: bytes
    pdf: bytes
    width_inches: float


def assign_styles(names: Iterable[str]) -> LineStyles:
    """Give each distinct name a line style, cycling through colours and then dashes."""
    styles = itertools.cycle(itertools.product(("-", "--", "-."), _COLOURS))
    return {
        name: {"color": colour, "linestyle": dashes}
        for name, (dashes, colour) in zip(dict.fromkeys(names), styles, strict=False)
    }


def split_into_figures(items: Sequence[Item]) -> list[list[Item]]:
    """Split `items`, one for each panel, into lists that fit in one figure."""
    starts = range(0, len(items), _MAX_PANEL_COUNT)
    return [list(items[start : start + _MAX_PANEL_COUNT]) for start in starts]


def create_panels(
    titles: list[str], height: float = _PANEL_SIZE[1]
) -> tuple[Figure, list[Axes]]:
    """Create a figure with one panel for each title, each `height` inches high."""
    column_count = 2 if len(titles) == 4 else min(len(titles), 3)
    row_count = math.ceil(len(titles) / column_count)
    size = (_PANEL_SIZE[0] * column_count + 0.4, height * row_count)
    figure = Figure(size, layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, index + 1, title=wrap_label(title))
        for index, title in enumerate(titles)
    ]


def make_tick_locator() -> MaxNLocator:
    """Return a locator of at most five round intervals."""
    return MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])


def configure_score_axis(axes: Axes, metric: Metric) -> None:
    """Set the y axis's label and ticks. A fraction is shown from 0% to 100%."""
    axes.set_ylabel(textwrap.fill(metric.title, 20))
    axes.yaxis.set_major_locator(make_tick_locator())
    if metric.is_fraction:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))


def add_legend(figure: Figure, styles: LineStyles) -> None:
    """Add a legend below the panels, and enlarge `figure` to fit it."""
    names = [wrap_label(name) for name in styles]
    max_length = max(len(line) for name in names for line in name.split("\n"))
    width, height = figure.get_size_inches()
    column_count = max(1, min(len(names), int(width / (0.6 + 0.07 * max_length))))
    row_count = math.ceil(len(names) / column_count)
    column_count = math.ceil(len(names) / row_count)
    line_count = row_count * max(name.count("\n") + 1 for name in names)
    figure.set_size_inches(width, height + 0.1 + 0.17 * line_count)
    handles = [Line2D([], [], **style) for style in styles.values()]  # pyright: ignore[reportArgumentType]
    # Matplotlib omits a label that begins with an underscore.
    names = [f" {name}" for name in names]
    figure.legend(handles, names, loc="outside lower center", ncols=column_count)


def wrap_label(text: str) -> str:
    """Wrap `text` to at most three lines."""
    return textwrap.fill(text, 44, max_lines=3, placeholder="…")


def _add_flags(figure: Figure, groups: Sequence[Group]) -> None:
    """Print the flags of `groups` above the panels, each with the rows it concerns."""
    has_several_tasks = len({group.task for group in groups}) > 1
    rows = defaultdict(list)
    for group in groups:
        for flag in group.flags:
            rows[flag].append(
                group.method + f" on {group.task_label}" * has_several_tasks
            )
    texts = [
        f"{'All rows' if len(names) == len(groups) else _join_names(names)}: {flag}"
        for flag, names in rows.items()
    ]
    if len(texts) > _MAX_FLAG_COUNT:
        texts[_MAX_FLAG_COUNT:] = ["More flags are in index.html."]
    width, height = figure.get_size_inches()
    if lines := [x for text in texts for x in textwrap.wrap(text, int(17 * width))]:
        figure.set_size_inches(width, height + 0.1 + 0.11 * len(lines))
        figure.suptitle("\n".join(lines), x=0.01, ha="left", size=6.5, color="#a03c00")


def _join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def render_figure(
    figure: Figure, name: str, caption: str, groups: Sequence[Group]
) -> RenderedFigure:
    """Add the flags of the `groups` that `figure` shows, and render it."""
    _add_flags(figure, groups)
    figure.savefig(png := io.BytesIO(), format="png", dpi=200)
    figure.set_layout_engine("none")
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(
        name, caption, png.getvalue(), pdf.getvalue(), float(figure.get_figwidth())
    )
