"""The registry of evaluation metrics. It loads without JAX."""

from collections.abc import Mapping
from typing import NamedTuple


class Metric(NamedTuple):
    """A score in a log row, in `evaluate`'s result or in a report."""

    key: str
    label: str
    """In lower case, for use within a sentence."""
    title: str
    """For an axis or a table column."""
    is_fraction: bool = False
    """Whether it lies between 0 and 1."""
    is_percentage: bool = False
    """Whether it is displayed as a percentage."""
    higher_is_better: bool = True

    def for_reference(self, name: str) -> "Metric":
        """Return this metric as logged for the reference controller `name`."""
        label = f"{name}'s {self.label}"
        return self._replace(
            key=f"{name}_{self.key}", label=label, title=label.capitalize()
        )

    def orient(self, value: int | float) -> int | float:
        """Return `value`, negated if lower is better."""
        return value if self.higher_is_better else -value


TEACHER = "teacher"
"""The name of the privileged reference controller."""

WIN_RATE = Metric(
    "win_rate", "win rate", "Test win rate", is_fraction=True, is_percentage=True
)
RETURN = Metric("return", "return", "Test return")
EXACT_RETURN = Metric("exact_return", "exact return", "Exact return")
ROUTING_ACCURACY = Metric(
    "routing_accuracy", "routing accuracy", "Routing accuracy", is_fraction=True
)
INTRINSIC_RETURN = Metric("intrinsic_return", "intrinsic return", "Intrinsic return")
TEACHER_WIN_RATE = WIN_RATE.for_reference(TEACHER)
TEACHER_RETURN = RETURN.for_reference(TEACHER)
TEACHER_GAP = Metric(
    "teacher_gap",
    "teacher's return gap",
    "Teacher's return minus the policy's",
    higher_is_better=False,
)
EPISODE_LENGTH = Metric("episode_length", "episode length", "Episode length")
STEPS_TO_GOAL = Metric(
    "steps_to_goal", "steps to the goal", "Steps to the goal", higher_is_better=False
)

METRICS = {
    metric.key: metric
    for metric in (
        WIN_RATE,
        RETURN,
        EXACT_RETURN,
        ROUTING_ACCURACY,
        INTRINSIC_RETURN,
        TEACHER_WIN_RATE,
        TEACHER_RETURN,
        TEACHER_GAP,
        EPISODE_LENGTH,
        STEPS_TO_GOAL,
    )
}
"""Every metric by key, in display order."""

PRIMARY_METRICS = (WIN_RATE, RETURN)
"""Those that rank policies, in order of priority. A teacher logs them too."""

RUN_CURVE_METRICS = (WIN_RATE, RETURN, ROUTING_ACCURACY)
"""The panels of a run's curve.png."""

REPORT_METRICS = {
    metric.key: metric
    for metric in (
        RETURN,
        WIN_RATE,
        TEACHER_RETURN,
        TEACHER_WIN_RATE,
        TEACHER_GAP,
        ROUTING_ACCURACY,
        INTRINSIC_RETURN,
        STEPS_TO_GOAL,
    )
}
"""Those that a report reads, by key, in column order."""

REPORT_COMPARISON_METRICS = (RETURN, WIN_RATE)
"""Those by which a report compares methods, in order of priority."""

REPORT_SUMMARY_METRICS = (RETURN, WIN_RATE, ROUTING_ACCURACY, STEPS_TO_GOAL)
"""The columns of summary.md and summary.tex."""

REPORT_CURVE_METRICS = (
    *PRIMARY_METRICS,
    TEACHER_GAP,
    ROUTING_ACCURACY,
    INTRINSIC_RETURN,
)
"""Those whose learning curves a report plots, in figure order."""

REPORT_OVERLAY_METRICS = (INTRINSIC_RETURN, ROUTING_ACCURACY, RETURN)
"""Those that a report normalises and overlays, for a method that logs them all."""


def get_ranking_key(scores: Mapping[str, int | float]) -> tuple[int | float, ...]:
    """Return a key by which the better of two evaluations compares higher."""
    return tuple(
        metric.orient(scores.get(metric.key, 0.0)) for metric in PRIMARY_METRICS
    )
