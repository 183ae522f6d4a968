"""Computes each method's difference from a baseline method, on each task."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from halfsight.errors import make_unknown_name_error
from halfsight.metrics import REPORT_COMPARISON_METRICS, REPORT_METRICS
from halfsight.reports import statistics
from halfsight.reports.budgets import is_training_equal
from halfsight.reports.flags import find_mismatches
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.statistics import Estimate

_HEADER_SUFFIXES = {"end": "", "run": " over the run"}


class Difference(NamedTuple):
    """A row of differences.csv: the mean of `method` minus that of `against`."""

    task: str
    method: str
    against: str
    metric: str
    over: str
    """`end` for the runs' final scores, or `run` for the means of their curves."""
    difference: float
    low: float
    high: float
    flags: str

    def format(self) -> str:
        """Format the signed difference with its interval."""
        estimate = Estimate(self.difference, self.low, self.high)
        is_fraction = REPORT_METRICS[self.metric].is_fraction
        return estimate.format(is_fraction=is_fraction, digits=3, sign="+")


class DifferenceTable(NamedTuple):
    """Formatted differences. A row's key is its task, method and baseline."""

    headers: list[str]
    rows: dict[tuple[str, str, str], list[str]]
    flags: dict[tuple[str, str, str], str]


def tabulate_differences(differences: Sequence[Difference]) -> DifferenceTable | None:
    """Pivot to a column for each `metric` and `over`, or return None if empty."""
    cells = {difference[:5]: difference.format() for difference in differences}
    columns = sorted({key[3:] for key in cells})
    headers = [
        REPORT_METRICS[key].title + _HEADER_SUFFIXES[over] for key, over in columns
    ]
    rows = {
        key[:3]: [cells.get((*key[:3], *column), "") for column in columns]
        for key in cells
    }
    flags = {difference[:3]: difference.flags for difference in differences}
    return DifferenceTable(headers, rows, flags) if rows else None


def compute_differences(
    groups: Sequence[Group], against: str | None
) -> list[Difference]:
    """Compare each scored group with the baselines on its task.

    Args:
        groups: The rows of the report.
        against: A row's label, or a method's name or `--label`, for each of its rows.
            None selects the row with the best mean return on each task.

    Raises:
        UsageError: If `against` matches no row.
    """
    baseline_labels = [] if against is None else _find_baseline_labels(groups, against)
    scored = [group for group in groups if group.scores]
    differences = []
    for task_groups in partition_groups(scored, "task").values():
        if against is None:
            baselines = [max(task_groups, key=_get_ranking_key)]
        else:
            baselines = [g for g in task_groups if g.method in baseline_labels]
        for baseline in baselines:
            for group in task_groups:
                if group is not baseline:
                    differences += _compare_groups(group, baseline)
    return differences


def _find_baseline_labels(groups: Sequence[Group], against: str) -> list[str]:
    # Labels can differ only in case, so an exact match takes precedence.
    for normalise in (str, str.casefold):
        expected = normalise(against)
        labels = [g.method for g in groups if normalise(g.method) == expected]
        labels = labels or [
            g.method for g in groups if normalise(g.method_name) == expected
        ]
        if labels:
            return labels
    choices = dict.fromkeys(group.method for group in groups)
    raise make_unknown_name_error("method in these results", against, choices)


def _get_ranking_key(group: Group) -> list[float]:
    means = [
        metric.orient(group.scores[metric.key].mean())
        for metric in REPORT_COMPARISON_METRICS
        if metric.key in group.scores
    ]
    # `stop_at` biases scores upwards, so such a group ranks last as a baseline.
    return [not group.has_goal, *means]


def _compare_groups(group: Group, baseline: Group) -> Iterator[Difference]:
    records = [*group.records, *baseline.records]
    flags = list(find_mismatches(records).values())
    score_pairs = {"end": (group.scores, baseline.scores)}
    if is_comparable := is_training_equal(records):
        score_pairs["run"] = (group.curve_means, baseline.curve_means)
    else:
        has_goal = group.has_goal or baseline.has_goal
        cause = "runs stop at a goal" if has_goal else "training lengths differ"
        flags.append(f"no interval: {cause}")
    for metric in REPORT_COMPARISON_METRICS:
        key = metric.key
        for over, (scores, baseline_scores) in score_pairs.items():
            if key in scores and key in baseline_scores:
                estimate = statistics.estimate_difference(
                    scores[key], baseline_scores[key], is_fraction=metric.is_fraction
                )
                value, low, high = map(
                    float, estimate if is_comparable else estimate.drop_interval()
                )
                names = (group.task, group.method, baseline.method, key, over)
                yield Difference(*names, value, low, high, "; ".join(flags))
