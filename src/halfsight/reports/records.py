"""The results of one run, independent of the library that wrote them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from halfsight.metrics import REPORT_COMPARISON_METRICS, REPORT_METRICS, STEPS_TO_GOAL

Series = Float[np.ndarray, " _evaluation"]
TASK_ROLE = "task"


class Curve(NamedTuple):
    """One metric's evaluations in one run, in order of step."""

    steps: Series
    values: Series
    seconds: Series
    """NaN where the source records no times."""


class CodeInfo(NamedTuple):
    """What a run recorded about the code of a task or plug-in. Absent text is ""."""

    reference: str
    """As in the config, where a file's path is absolute."""
    short_name: str
    """A plug-in's class name, or a task's `reference` without its directories."""
    file: str
    experiment_directory: str
    """The parent of the run's directory, which it shares with its other seeds."""
    is_recorded: bool
    """Whether the config has a `[code]` sub-table, which gives the fields below."""
    name: str
    hash: str
    arguments: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """The identity, settings and evaluations of one run."""

    name: str
    """Its path relative to the report's inputs, with its keys in a JSON file."""
    short_name: str = ""
    """The name of its directory, or its key in a file of several runs."""
    source: str
    """The format that it was read from: "Halfsight", "PyMARL" or "marl-eval"."""
    writer: str = ""
    """For marl-eval JSON: the library if it is recognised, and otherwise the file."""
    version: str | None = None
    environment: str
    """Scores are never pooled across these."""
    task: str
    method: str
    label: str = ""
    """The user's name for the method, or "" if there is none."""
    seed: Any
    curves: Mapping[str, Curve]
    absolute_scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The absolute metric: the best policy, evaluated again."""
    task_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    method_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    budget_schedules: frozenset[str] = frozenset()
    """The keys of the settings whose values were derived from `budget`."""
    task_code: CodeInfo | None = None
    plugin_codes: Mapping[str, CodeInfo] = dataclasses.field(default_factory=dict)
    """By role: "method", or the key of one of `method_settings`."""
    budget: int | None = None
    """None if the source does not record it."""
    is_finished: bool = True
    goal: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The `stop_at` thresholds, by metric."""
    is_goal_reached: bool = False
    failure: str | None = None
    """The cause, if the run ended with a non-finite score. It then has no scores."""
    warnings: tuple[str, ...] = ()

    @property
    def codes(self) -> dict[str, CodeInfo]:
        """The code of the task and of each plug-in, by role."""
        task_codes = {TASK_ROLE: self.task_code} if self.task_code else {}
        return {**task_codes, **self.plugin_codes}

    @property
    def last_step(self) -> int:
        """The step of the last evaluation, or 0 if there is none."""
        return int(max([0, *(curve.steps[-1] for curve in self.curves.values())]))

    @property
    def planned_steps(self) -> int:
        """The budget if it is recorded, and otherwise the last step."""
        return self.last_step if self.budget is None else self.budget

    @property
    def trained_steps(self) -> int:
        """The budget if all of it was used, and otherwise the last step."""
        is_complete = self.is_finished and not self.is_goal_reached
        return self.planned_steps if is_complete else self.last_step

    @property
    def evaluation_count(self) -> int:
        """The length of the longest curve."""
        return max([0, *(len(curve.steps) for curve in self.curves.values())])

    @property
    def scores(self) -> dict[str, float]:
        """The absolute metric where there is one, else the last evaluation."""
        scores = {name: float(curve.values[-1]) for name, curve in self.curves.items()}
        if scores and self.is_goal_reached:
            scores[STEPS_TO_GOAL.key] = float(self.last_step)
        return scores | dict(self.absolute_scores)

    @property
    def curve_means(self) -> dict[str, float]:
        """The area under each curve, divided by the number of steps that it spans."""
        return {
            name: float(np.trapezoid(values, steps) / np.ptp(steps))
            for name, (steps, values, _) in self.curves.items()
            if len(steps) > 1
        }


class ReadResult(NamedTuple):
    """The runs that were read from one or more sources."""

    records: list[Record]
    skipped_messages: list[str]
    """One message for each file or run that was skipped, with the cause."""


def create_record(
    rows: Sequence[Mapping[str, float]],
    absolute_scores: Mapping[str, float],
    **fields: Any,
) -> Record:
    """Build a record, marked as failed if a compared metric ends non-finite.

    Args:
        rows: Evaluations in any order, with `step`, optionally `seconds`, and metrics.
        absolute_scores: The absolute metric by key, or an empty mapping.
        **fields: The other fields of `Record`.

    Raises:
        ValueError: If a step is negative or not finite.
    """
    curves = build_curves(rows)
    final_scores = {}
    for row in sorted(rows, key=lambda row: row["step"]):
        final_scores |= row
    for metric in REPORT_COMPARISON_METRICS:
        for scores in (final_scores, absolute_scores):
            if not math.isfinite(value := scores.get(metric.key, 0)):
                fields |= {"is_finished": True, "failure": f"{metric.key} is {value}"}
                return Record(curves={}, **fields)
    has_non_finite = any(
        not math.isfinite(row[key])
        for row in (*rows, absolute_scores)
        for key in REPORT_METRICS.keys() & row.keys()
    )
    return Record(
        curves=curves,
        absolute_scores={
            key: x for key, x in absolute_scores.items() if math.isfinite(x)
        },
        warnings=("non-finite evaluations skipped",) * has_non_finite,
        **fields,
    )


def build_curves(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """Build curves from unordered rows, keeping each step's last finite value."""
    points: dict[str, dict[float, tuple[float, ...]]] = {}
    for row in rows:
        step, seconds = float(row["step"]), float(row.get("seconds", np.nan))
        if not 0 <= step < math.inf:
            raise ValueError(f"a step count must be finite and at least 0, got {step}")
        for name in REPORT_METRICS.keys() & row.keys():
            if math.isfinite(value := float(row[name])):
                points.setdefault(name, {})[step] = (step, value, seconds)
    return {
        name: Curve(*np.array(sorted(points[name].values())).T)
        for name in REPORT_METRICS
        if name in points
    }
