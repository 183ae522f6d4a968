"""Compares and formats step budgets, goals and the schedules derived from budgets."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from matplotlib.ticker import EngFormatter

from halfsight.reports.records import Record

# Libraries round a budget to whole rollouts, and PyMARL's 2M is 2,050,000 steps.
_RELATIVE_TOLERANCE = 0.05
_FORMATTER = EngFormatter(sep="")


def are_steps_equal(step_counts: Collection[int]) -> bool:
    """Return whether the largest count is within 5% of the smallest."""
    limit = min(step_counts, default=0) * (1 + _RELATIVE_TOLERANCE)
    return max(step_counts, default=0) <= limit


def is_training_equal(records: Sequence[Record]) -> bool:
    """Return whether all scored runs trained equally long, none under `stop_at`."""
    scored = [record for record in records if record.scores]
    has_goal = any(record.goal for record in scored)
    return not has_goal and are_steps_equal([r.trained_steps for r in scored])


def format_steps(step_counts: Collection[int]) -> str:
    """Format as `4k`, or as `4k to 4M` if the counts differ."""
    low, high = (
        _FORMATTER(float(f"{reduce(step_counts, default=0):.3g}"))
        for reduce in (min, max)
    )
    return high if are_steps_equal(step_counts) else f"{low} to {high}"


def format_goal(goal: Mapping[str, float]) -> str | None:
    """Format `stop_at` as in `win_rate>=0.9`, or return None if it is empty."""
    return "&".join(f"{key}>={x:.10g}" for key, x in sorted(goal.items())) or None


def mask_derived_schedules(records: Sequence[Record]) -> list[Record]:
    """Replace each schedule that equals its budget's derived value by `auto`.

    Runs with different budgets are then labelled by `steps` alone.
    """

    def get_scope(record: Record, key: str) -> tuple[object, ...]:
        return record.environment, record.task, record.method, record.budget, key

    derived_values = defaultdict(set)
    for record in records:
        for key in record.budget_schedules & record.method_settings.keys():
            derived_values[get_scope(record, key)].add(str(record.method_settings[key]))
    return [
        dataclasses.replace(
            record,
            method_settings={
                key: "auto"
                if derived_values.get(get_scope(record, key)) == {str(value)}
                else value
                for key, value in record.method_settings.items()
            },
        )
        for record in records
    ]
