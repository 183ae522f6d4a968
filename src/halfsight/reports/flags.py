"""Warnings about a row's runs, which every output format shows."""

from collections import Counter
from collections.abc import Iterator, Sequence

from halfsight.metrics import REPORT_COMPARISON_METRICS
from halfsight.reports.budgets import are_steps_equal, format_goal, format_steps
from halfsight.reports.records import Record

MIN_SEED_COUNT = 5
"""With fewer runs than this, a group is flagged."""


def get_flags(records: Sequence[Record], task_records: Sequence[Record]) -> list[str]:
    """Return the flags of a row's `records`, given all the runs on the same task."""
    flags = list(_iterate_run_flags(records))
    if any(record.scores for record in records):
        task_mismatches = find_mismatches(task_records)
        row_mismatches = find_mismatches(records)
        flags += row_mismatches.values()
        flags += (
            f"across rows, {text}"
            for category, text in task_mismatches.items()
            if category not in row_mismatches
        )
    return flags


def find_mismatches(records: Sequence[Record]) -> dict[str, str]:
    """Return, by category, each reason why the scores of `records` are incomparable."""
    scored = [record for record in records if record.scores]
    mismatches = {}
    if not are_steps_equal(budgets := [record.planned_steps for record in scored]):
        mismatches["budget"] = f"budgets differ ({format_steps(budgets)} steps)"
    versions = sorted({str(record.version) for record in scored if record.version})
    if len(versions) > 1:
        mismatches["version"] = f"Halfsight versions differ ({', '.join(versions)})"
    if len({bool(record.absolute_scores) for record in scored}) > 1:
        mismatches["absolute"] = "only some have an absolute metric"
    return mismatches


def _iterate_run_flags(records: Sequence[Record]) -> Iterator[str]:
    scored = [record for record in records if record.scores]
    failed_names = [record.short_name for record in records if record.failure]
    if goal := format_goal(records[0].goal):
        steps = [record.last_step for record in scored if record.is_goal_reached]
        step_text = f" at {format_steps(steps)} steps" if steps else ""
        yield f"stop_at {goal}: {len(steps)} of {len(records)} reached it{step_text}"
    if len(scored) < MIN_SEED_COUNT:
        yield f"too few seeds ({len(scored)})"
    if failed_names:
        yield f"{len(failed_names)} failed ({', '.join(failed_names)})"
    if unfinished_count := sum(not record.is_finished for record in records):
        yield f"{unfinished_count} unfinished"
    if unscored_count := len(records) - len(scored) - len(failed_names):
        yield f"{unscored_count} with no evaluation"
    for metric in REPORT_COMPARISON_METRICS:
        if 0 < (count := sum(metric.key in r.scores for r in scored)) < len(scored):
            yield f"only {count} with {metric.key}"
    seeds = Counter(str(record.seed) for record in scored if record.seed is not None)
    if max(seeds.values(), default=0) > 1:
        yield "a seed is repeated"
    unrecorded_counts = Counter(
        role for r in scored for role, code in r.codes.items() if not code.is_recorded
    )
    for count in dict.fromkeys(unrecorded_counts.values()):
        if count < len(scored):
            yield f"{count} with no record of their code"
    yield from dict.fromkeys(text for record in records for text in record.warnings)
