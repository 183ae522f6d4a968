"""`halfsight.report`: reads results, and writes their HTML, figures and tables."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from halfsight.reports import tables
from halfsight.reports.differences import Difference, compute_differences
from halfsight.reports.discovery import find_sources, read_results
from halfsight.reports.groups import Group, group_records
from halfsight.reports.html_report import render_html_report
from halfsight.reports.markdown import format_markdown
from halfsight.reports.marl_eval_export import export_marl_eval
from halfsight.reports.output_directory import (
    HTML_FILE,
    RESULTS_FILE,
    write_report_files,
)
from halfsight.utils.files import PathLike

_logger = logging.getLogger("halfsight")


def report(
    paths: PathLike | Iterable[PathLike], *, out: PathLike, against: str | None = None
) -> Path:
    """Write an HTML report, figures and tables for all the results under `paths`.

    The statistics follow Agarwal et al. (2021) and Gorsane et al. (2022). Skipped,
    failed and flagged runs are logged as warnings.

    Args:
        paths: Directories, searched recursively for Halfsight runs, sacred results
            (PyMARL, pymarl2, EPyMARL) and marl-eval JSON; or marl-eval JSON files.
        out: The output directory. Only an earlier report's unmodified files are
            replaced in it.
        against: The baseline for differences: a method's name (its `label`, if its
            runs have one) or a row's label. None selects the best method on each task.

    Returns:
        The path of index.html.

    Raises:
        UsageError: If a path has no readable result, `against` matches no method, or
            the report would replace a file that no report wrote.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    results = read_results(paths)
    groups, output_directory = group_records(results.records), Path(out).expanduser()
    differences = compute_differences(groups, against)
    export = export_marl_eval(groups)
    html, files = render_html_report(results, groups, differences, export.caveats)
    texts = {
        "summary.csv": tables.format_summary_csv(groups),
        "differences.csv": tables.format_csv(Difference._fields, differences),
        "curves.csv": tables.format_curves_csv(groups),
        "summary.md": format_markdown(groups, differences, results.skipped_messages),
        "summary.tex": tables.format_latex(groups, results.skipped_messages),
        RESULTS_FILE: json.dumps(export.tree),
        HTML_FILE: html,
    }
    files |= {name: text.encode(errors="replace") for name, text in texts.items()}
    inputs = [x for path in paths for x in find_sources(Path(path).expanduser())]
    write_report_files(output_directory, files, inputs)
    _log_warnings(groups, results.skipped_messages)
    return output_directory / HTML_FILE


def _log_warnings(groups: Sequence[Group], skipped_messages: Sequence[str]) -> None:
    for message in skipped_messages:
        _logger.warning(message)
    for record in (record for group in groups for record in group.records):
        if record.failure:
            _logger.warning("%s failed: %s.", record.name, record.failure)
        for warning in record.warnings:
            _logger.warning("%s: %s.", record.name, warning)
    if flagged_count := sum(bool(group.flags) for group in groups):
        _logger.warning(
            "%d of %d rows are flagged: see %s.", flagged_count, len(groups), HTML_FILE
        )
