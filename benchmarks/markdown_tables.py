"""Prints Markdown tables, and merges their rows into the docs."""

import argparse
import csv
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

PERFORMANCE_PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
CSV_DIRECTORY = PERFORMANCE_PAGE.with_name("tables")


def format_median_and_range(values: Sequence[float], digits: int = 0) -> str:
    """Format as `median (min to max)`, with `digits` decimal places."""
    return _format_with_range(statistics.median(values), values, digits)


def format_mean_and_range(values: Iterable[float], digits: int) -> str:
    """Format as `mean (min to max)`, with `digits` decimal places."""
    values = list(values)
    return _format_with_range(statistics.fmean(values), values, digits)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(*_format_header(headers), sep="\n", flush=True)
    for cells in rows:
        print(_format_row(cells), flush=True)


def write_table(
    name: str, headers: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Print a table, and merge each row into the docs as soon as it is measured.

    The destination is docs/tables/NAME.csv if that exists, and otherwise the marker
    `name` in docs/performance.md. A row replaces the one with the same first cell, so
    a subset can be rerun.
    """
    csv_path = CSV_DIRECTORY / f"{name}.csv"

    def write_row(cells: Sequence[str]) -> Sequence[str]:
        if csv_path.exists():
            _merge_csv_row(csv_path, headers, cells)
        else:
            _merge_markdown_row(name, headers, cells)
        return cells

    print_table(headers, map(write_row, rows))


def replace_marked_section(
    path: Path, marker: str, transform: Callable[[str], str]
) -> None:
    """Apply `transform` to the text between `<!-- marker -->` and its end tag."""
    start_tag, end_tag = f"<!-- {marker} -->\n", f"<!-- /{marker} -->"
    prefix, separator, remainder = path.read_text(encoding="utf-8").partition(start_tag)
    if not separator:
        raise SystemExit(f"{path} does not contain the marker {start_tag}")
    old_text, _, suffix = remainder.partition(end_tag)
    new_text = transform(old_text.strip()).strip()
    text = f"{prefix}{start_tag}\n{new_text}\n\n{end_tag}{suffix}"
    path.write_text(text, encoding="utf-8")


def run_table_script(
    table_name: str,
    headers: Sequence[str],
    tasks: Mapping[str, Any],
    measure_row: Callable[[Any, str, Path], Sequence[str]],
    docstring: str | None,
) -> None:
    """Parse the command line, and write a row for each task and method variant.

    Args:
        table_name: The name of the table in the docs.
        headers: The column headers.
        tasks: By name, objects whose `variants` are input to `parse_variant`.
        measure_row: Maps a task, a variant and the output directory to a row.
        docstring: The script's docstring, whose first line describes it in the help.
    """
    variants = {variant: None for task in tasks.values() for variant in task.variants}
    parser = argparse.ArgumentParser(description=(docstring or "").splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=list(tasks), choices=tasks)
    parser.add_argument("--only", nargs="+", default=list(variants), choices=variants)
    options = parser.parse_args()
    rows = (
        measure_row(tasks[name], variant, options.out)
        for name in options.tasks
        for variant in tasks[name].variants
        if variant in options.only
    )
    write_table(table_name, headers, rows)


def _merge_csv_row(path: Path, headers: Sequence[str], cells: Sequence[str]) -> None:
    _, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
    rows.append(_strip_backticks(cells))
    rows_by_first_cell = {row[0]: row for row in rows}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([_strip_backticks(headers), *rows_by_first_cell.values()])


def _merge_markdown_row(
    marker: str, headers: Sequence[str], cells: Sequence[str]
) -> None:
    def merge_row(table: str) -> str:
        lines = [*table.splitlines()[2:], _format_row(cells)]
        lines_by_first_cell = {line.split("|")[1]: line for line in lines}
        return "\n".join([*_format_header(headers), *lines_by_first_cell.values()])

    replace_marked_section(PERFORMANCE_PAGE, marker, merge_row)


def _strip_backticks(cells: Sequence[str]) -> list[str]:
    return [cell.replace("`", "") for cell in cells]


def _format_with_range(centre: float, values: Sequence[float], digits: int) -> str:
    range_text = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
    return f"{centre:,.{digits}f}" + range_text * (len(values) > 1)


def _format_header(headers: Sequence[str]) -> list[str]:
    return [_format_row(headers), "|---" * len(headers) + "|"]


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
