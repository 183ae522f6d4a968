"""Aggregates each method's scores across the tasks of one environment."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from halfsight.metrics import Metric
from halfsight.reports import statistics
from halfsight.reports.budgets import is_training_equal
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.statistics import Estimate, Scores

PROFILE_THRESHOLDS = np.linspace(0, 1, 51)
# With more methods than this, only the best is compared with each of the others.
_MAX_METHODS_FOR_ALL_PAIRS = 5


class Aggregate(NamedTuple):
    """The aggregate statistics of Agarwal et al. (2021), for one metric."""

    metric: Metric
    tasks: list[str]
    excluded_names: list[str]
    """The tasks and methods that were dropped to make the score table complete."""
    iqms: dict[str, Estimate]
    """Interquartile means by method, in descending order."""
    profiles: dict[str, Estimate]
    """Performance profiles by method, at `PROFILE_THRESHOLDS`."""
    improvements: dict[tuple[str, str], Estimate]
    """Probabilities of improvement, with no interval if training lengths differ."""
    groups: list[Group]
    """The groups that were aggregated."""

    @property
    def score_label(self) -> str:
        """The name of the aggregated quantity, such as "normalised return"."""
        return "normalised " * (not self.metric.is_fraction) + self.metric.label


def compute_aggregate(groups: Sequence[Group], metric: Metric) -> Aggregate | None:
    """Aggregate `metric` across tasks.

    A metric that is not a fraction is min-max normalised on each task. Groups with
    `stop_at` are ignored, because stopping biases their scores upwards.

    Args:
        groups: The groups of one environment.
        metric: A metric for which higher is better.

    Returns:
        The aggregate, or None if fewer than two groups remain.
    """
    groups = [g for g in groups if metric.key in g.scores and not g.has_goal]
    if not groups:
        return None
    score_table = {
        task: {group.method: group.scores[metric.key] for group in task_groups}
        for task, task_groups in partition_groups(groups, "task").items()
    }
    all_methods = list(dict.fromkeys(group.method for group in groups))
    tasks, methods = _find_largest_complete_table(score_table, all_methods)
    if len(tasks) * len(methods) < 2:
        return None
    scores: dict[str, list[Scores]] = {method: [] for method in methods}
    for task in tasks:
        task_scores = [score_table[task][method] for method in methods]
        if not metric.is_fraction:
            task_scores = _normalise_min_max(task_scores)
        for method, method_scores in zip(methods, task_scores, strict=True):
            scores[method].append(method_scores)
    iqms = {
        method: statistics.estimate_pooled_iqm(scores[method]) for method in methods
    }
    ranking = sorted(methods, key=lambda method: -iqms[method].value)
    pairs = list(itertools.combinations(ranking, 2))
    if len(ranking) > _MAX_METHODS_FOR_ALL_PAIRS:
        pairs = pairs[: len(ranking) - 1]
    included = [g for g in groups if g.task in tasks and g.method in methods]
    improvements = {}
    for pair in pairs:
        estimate = statistics.estimate_improvement(*(scores[method] for method in pair))
        is_comparable = _is_training_equal_per_task(
            [g for g in included if g.method in pair]
        )
        improvements[pair] = estimate if is_comparable else estimate.drop_interval()
    return Aggregate(
        metric=metric,
        tasks=tasks,
        excluded_names=[
            name
            for name in (*score_table, *all_methods)
            if name not in (*tasks, *methods)
        ],
        iqms={method: iqms[method] for method in ranking},
        profiles={
            method: statistics.estimate_profile(scores[method], PROFILE_THRESHOLDS)
            for method in methods
        },
        improvements=improvements,
        groups=included,
    )


def _is_training_equal_per_task(groups: Sequence[Group]) -> bool:
    return all(
        is_training_equal([record for group in task_groups for record in group.records])
        for task_groups in partition_groups(groups, "task").values()
    )


def _find_largest_complete_table(
    score_table: Mapping[str, Mapping[str, Scores]], methods: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return tasks and methods such that every method has scores on every task."""
    method_sets = [frozenset(task_scores) for task_scores in score_table.values()]
    method_sets.append(frozenset(methods).intersection(*method_sets))
    candidates = [
        (
            [task for task in score_table if method_set <= score_table[task].keys()],
            [method for method in methods if method in method_set],
        )
        for method_set in dict.fromkeys(method_sets)
    ]
    # A comparison needs two methods, so they outrank one method on any number of tasks.
    return max(candidates, key=lambda c: (len(c[1]) > 1, len(c[0]) * len(c[1])))


def _normalise_min_max(scores: list[Scores]) -> list[Scores]:
    """Map the lowest score of any method to 0 and the highest to 1. Ties all give 1."""
    low, high = min(map(np.min, scores)), max(map(np.max, scores))
    return [(x - low) / (high - low) if high > low else x * 0 + 1 for x in scores]
