"""Formats scores and differences as Markdown tables."""

import re
from collections.abc import Sequence

from halfsight.reports import tables
from halfsight.reports.differences import Difference, tabulate_differences
from halfsight.reports.groups import Group, partition_groups


def format_markdown(
    groups: Sequence[Group],
    differences: Sequence[Difference],
    skipped_messages: Sequence[str] = (),
) -> str:
    """Format summary.md: each environment's scores, then the differences."""
    parts = list(
        map(_format_score_table, partition_groups(groups, "environment").values())
    )
    if table := tabulate_differences(differences):
        headers = ["Task", "Method", "Less", *table.headers]
        rows = [
            [*map(_format_code_span, names), *cells]
            for names, cells in table.rows.items()
        ]
        parts.append(_format_table(headers, rows, [table.flags[x] for x in table.rows]))
    if skipped_messages:
        parts.append(
            "Left out:\n\n"
            + "".join(f"- {_format_code_span(x)}\n" for x in skipped_messages)
        )
    return "\n".join(parts)


def _format_score_table(groups: Sequence[Group]) -> str:
    metrics = tables.select_summary_metrics(groups)
    rows = []
    for group in groups:
        scores = tables.format_means(group, metrics)
        names = map(_format_code_span, (group.task, group.method))
        rows.append([*names, tables.format_runs(group), *scores])
    headers = ["Task", "Method", "Runs", *(metric.title for metric in metrics)]
    return _format_table(headers, rows, [tables.format_flags(x) for x in groups])


def _format_code_span(text: str) -> str:
    """Quote `text`, replacing the characters that would end the span or the cell."""
    return "`" + re.sub(r"[`|\\\s]+", " ", text) + "`"


def _format_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], flags: Sequence[str]
) -> str:
    """Format a table, with a last column of `flags` unless all are empty."""
    if any(flags):
        headers = [*headers, "Flags"]
        rows = [
            [*row, x and _format_code_span(x)]
            for row, x in zip(rows, flags, strict=True)
        ]
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
