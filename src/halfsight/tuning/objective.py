"""Reduces the log of a run to the score that a search optimises."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from halfsight.metrics import RETURN
from halfsight.storage.run_directory import Row

STAGE_COUNT = 20
"""Trials are compared for pruning at each multiple of their budget divided by this."""


class Objective(NamedTuple):
    """What a search optimises."""

    metric: str
    kind: Literal["final", "auc"]
    minimise: bool

    def __str__(self) -> str:
        return f"{self.kind} {self.metric}"

    def compute_score(self, rows: Sequence[Row]) -> float:
        """Return the metric's last value, or its mean over steps. `rows` has one."""
        values = [row[self.metric] for row in rows]
        if self.kind == "final" or len(rows) == 1:
            return float(values[-1])
        steps = [row["step"] for row in rows]
        return float(np.trapezoid(values, steps) / np.ptp(steps))

    def orient(self, score: float) -> float:
        """Return `score`, negated if lower is better."""
        return -score if self.minimise else score

    def compute_ranking_key(self, logs: Sequence[Sequence[Row]]) -> tuple[float, ...]:
        """Return a key that is higher for the better trial, given each seed's log.

        A win rate is often 0 or 1 in many trials, so ties are broken by the area under
        its curve, and then by the return.
        """
        criteria = (
            self,
            self._replace(kind="auc"),
            Objective(RETURN.key, "auc", False),
        )
        return tuple(
            criterion.orient(float(np.mean(list(map(criterion.compute_score, logs)))))
            for criterion in criteria
        )


def count_rows_by_stage(rows: Sequence[Row], budget: int) -> list[int]:
    """Return, for each stage reached from 1, the number of rows that first reach it.

    Stages are fractions of `budget`, because the steps of evaluations differ between
    trials that differ in their rollout size or, under a time budget, in their speed.
    """
    row_counts: list[int] = []
    for row_count, row in enumerate(rows, 1):
        stage = min(int(row["step"]) * STAGE_COUNT // budget, STAGE_COUNT)
        row_counts += [row_count] * (stage - len(row_counts))
    return row_counts
