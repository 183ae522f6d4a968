"""Formats scores and curves as CSV and LaTeX tables."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfsight.metrics import (
    REPORT_METRICS,
    REPORT_SUMMARY_METRICS,
    RETURN,
    STEPS_TO_GOAL,
    Metric,
)
from halfsight.reports import statistics
from halfsight.reports.budgets import format_steps
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.statistics import Estimate

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
)


class Summary(NamedTuple):
    """A row of summary.csv. The interval is the mean's."""

    task: str
    method: str
    runs: int
    metric: str
    mean: float
    iqm: float
    low: float
    high: float
    flags: str

    def format_mean(self) -> str:
        """Format the mean with its interval."""
        return self._format_estimate(Estimate(self.mean, self.low, self.high))

    def format_iqm(self) -> str:
        """Format the interquartile mean."""
        return self._format_estimate(Estimate(self.iqm, math.nan, math.nan))

    def _format_estimate(self, estimate: Estimate) -> str:
        return estimate.format(is_fraction=REPORT_METRICS[self.metric].is_fraction)


def summarise_group(group: Group) -> dict[str, Summary]:
    """Return the summary of each of the group's metrics, by key."""
    rows = {}
    for key, scores in group.scores.items():
        metric = REPORT_METRICS[key]
        mean, low, high = statistics.estimate_mean(
            scores, is_fraction=metric.is_fraction
        )
        if metric == STEPS_TO_GOAL:
            low = np.maximum(low, 0)
        rows[key] = Summary(
            task=group.task,
            method=group.method,
            runs=len(scores),
            metric=key,
            mean=float(mean),
            iqm=float(statistics.compute_iqm(scores)),
            low=float(low),
            high=float(high),
            flags=format_flags(group),
        )
    return rows


def format_means(group: Group, metrics: Sequence[Metric]) -> list[str]:
    """Format the group's mean of each metric, or an empty cell where it has none."""
    rows = summarise_group(group)
    return [rows[m.key].format_mean() if m.key in rows else "" for m in metrics]


def format_flags(group: Group) -> str:
    """Join the group's flags into one cell."""
    return "; ".join(group.flags)


def format_runs(group: Group) -> str:
    """Format the count and length of the scored runs, as in `5 x 4k`."""
    steps = [record.trained_steps for record in group.records if record.scores]
    return f"{len(steps)} x {format_steps(steps)}" if steps else "0"


def format_summary_csv(groups: Sequence[Group]) -> str:
    """Format summary.csv. A group with no score has one row, to show its flags."""
    rows = []
    for group in groups:
        empty = (
            group.task,
            group.method,
            0,
            RETURN.key,
            *[""] * 4,
            format_flags(group),
        )
        rows += summarise_group(group).values() or [empty]
    return format_csv(Summary._fields, rows)


def format_curves_csv(groups: Sequence[Group]) -> str:
    """Format curves.csv, with a row for each evaluation of each metric and run."""

    def iterate_rows() -> Iterator[tuple[Any, ...]]:
        for group in groups:
            for record in group.records:
                for metric, curve in record.curves.items():
                    names = (group.task, group.method, record.name, metric)
                    for step, value, seconds in np.stack(curve, 1).tolist():
                        yield *names, int(step), seconds, value

    columns = ("task", "method", "run", "metric", "step", "seconds", "value")
    return format_csv(columns, iterate_rows())


def select_summary_metrics(groups: Sequence[Group]) -> list[Metric]:
    """Return the `REPORT_SUMMARY_METRICS` for which some group has scores."""
    return [
        metric
        for metric in REPORT_SUMMARY_METRICS
        if any(metric.key in group.scores for group in groups)
    ]


def format_csv(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a CSV table whose text cells are safe to open in a spreadsheet."""
    writer = csv.writer(
        text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_MINIMAL
    )
    writer.writerow(headers)
    writer.writerows(map(_format_csv_cell, row) for row in rows)
    return text.getvalue()


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    if isinstance(value, str):
        # Some spreadsheets split cells at these characters, and all evaluate formulas.
        value = value.translate(str.maketrans(";\t\r\n", ",   "))
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value
    return value


def format_latex(groups: Sequence[Group], skipped_messages: Sequence[str] = ()) -> str:
    """Format summary.tex, with a booktabs table for each environment."""
    lines = ["% Means over runs, with 95% intervals. Needs \\usepackage{booktabs}."]
    lines += [
        f"% Left out: {' '.join(message.split())}" for message in skipped_messages
    ]
    for environment_groups in partition_groups(groups, "environment").values():
        metrics = select_summary_metrics(environment_groups)
        headers = ["Task", "Method", "Runs", *(m.title for m in metrics), "Note"]
        lines += [rf"\begin{{tabular}}{{llr{'l' * len(metrics)}l}}", r"\toprule"]
        lines += [_format_latex_row(headers), r"\midrule"]
        for group in environment_groups:
            scores = format_means(group, metrics)
            names = [group.task, group.method, format_runs(group)]
            lines.append(_format_latex_row([*names, *scores, format_flags(group)]))
        lines += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
