"""Renders a report's self-contained HTML, and the figures that it embeds."""

import base64
import itertools
import re
from collections.abc import Iterable, Sequence
from importlib import metadata, resources
from typing import Any

import jinja2
import matplotlib as mpl

from halfsight.metrics import REPORT_COMPARISON_METRICS, REPORT_METRICS
from halfsight.reports import plotting, tables
from halfsight.reports.ablations import plot_ablations
from halfsight.reports.aggregate_figures import plot_aggregate
from halfsight.reports.aggregates import compute_aggregate
from halfsight.reports.curves import plot_learning_curves
from halfsight.reports.differences import Difference, tabulate_differences
from halfsight.reports.flags import MIN_SEED_COUNT
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.overlay_curves import plot_overlay_curves
from halfsight.reports.plotting import RenderedFigure
from halfsight.reports.records import ReadResult

# Keyed by the environment names in results, which include other libraries' names.
_ENVIRONMENT_DESCRIPTIONS = {
    "battle": "Halfsight's battle simulator. These are not StarCraft II scores.",
    "smax": "JaxMARL's SMAX simulator. These are not StarCraft II scores.",
    "smac": "StarCraft II. Scores are not comparable between versions of the game.",
}
_PIXELS_PER_INCH = 115


def render_html_report(
    results: ReadResult,
    groups: Sequence[Group],
    differences: Sequence[Difference],
    export_caveats: Sequence[str],
) -> tuple[str, dict[str, bytes]]:
    """Render report.html, with a section for each environment.

    Args:
        results: The runs that were read, and the messages for those that were skipped.
        groups: The groups of those runs.
        differences: The differences between those groups.
        export_caveats: The limitations of results.json.

    Returns:
        The HTML, and the content of each figure's PNG and PDF file, by file name.
    """
    figure_files: dict[str, bytes] = {}
    with mpl.rc_context(plotting.RC_PARAMS):  # pyright: ignore[reportArgumentType]
        sections = [
            _build_section(name, environment_groups, differences, figure_files)
            for name, environment_groups in partition_groups(
                groups, "environment"
            ).items()
        ]
    source = (resources.files("halfsight.reports") / "report.html").read_text("utf-8")
    template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined
    )
    html = template.render(
        sections=sections,
        run_count=len(results.records),
        skipped_messages=results.skipped_messages,
        unfinished=[record for record in results.records if not record.is_finished],
        failed=[record for record in results.records if record.failure],
        export_caveats=export_caveats,
        format_runs=tables.format_runs,
        min_seed_count=MIN_SEED_COUNT,
        version=metadata.version("halfsight"),
    )
    return html, figure_files


def _build_section(
    environment: str,
    groups: Sequence[Group],
    differences: Sequence[Difference],
    figure_files: dict[str, bytes],
) -> dict[str, Any]:
    """Return one environment's template data, and add its figures to `figure_files`."""
    styles = plotting.assign_styles(group.method for group in groups)
    tasks = {group.task for group in groups}

    def add_figures(figures: Iterable[RenderedFigure]) -> list[dict[str, Any]]:
        return [_add_figure(figure, environment, figure_files) for figure in figures]

    aggregates = (
        compute_aggregate(groups, metric) for metric in REPORT_COMPARISON_METRICS
    )
    curve_figures = [
        *plot_learning_curves(groups, styles),
        *plot_overlay_curves(groups),
    ]
    return {
        "name": environment,
        "description": _ENVIRONMENT_DESCRIPTIONS.get(environment, ""),
        "metrics": [
            metric
            for key, metric in REPORT_METRICS.items()
            if any(key in group.scores for group in groups)
        ],
        "rows": [(group, tables.summarise_group(group)) for group in groups],
        "differences": tabulate_differences(
            [x for x in differences if x.task in tasks]
        ),
        "curves": add_figures(curve_figures),
        "aggregates": [
            (aggregate, add_figures(plot_aggregate(aggregate, styles)))
            for aggregate in filter(None, aggregates)
        ],
        "ablations": add_figures(plot_ablations(groups)),
    }


def _add_figure(
    figure: RenderedFigure, environment: str, files: dict[str, bytes]
) -> dict[str, Any]:
    """Add `figure` to `files` under an unused name, and return its template data."""
    name = f"{environment[:40]} {figure.name[:80]}".lower()
    slug = re.sub(r"[^a-z0-9]+", "-", name).strip("-")
    stems = itertools.chain([slug], (f"{slug}-{i}" for i in itertools.count(2)))
    stem = next(stem for stem in stems if f"{stem}.png" not in files)
    files |= {f"{stem}.png": figure.png, f"{stem}.pdf": figure.pdf}
    return {
        "stem": stem,
        "caption": figure.caption,
        "data": base64.b64encode(figure.png).decode(),
        "width": round(_PIXELS_PER_INCH * figure.width_inches),
    }
