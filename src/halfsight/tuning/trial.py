"""Trials, whose state is derived from the files in their directories."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import tomli_w

from halfsight.storage.run_directory import Run
from halfsight.studies.job import is_divergence, read_error
from halfsight.tuning.objective import STAGE_COUNT, Objective, count_rows_by_stage
from halfsight.tuning.space import Values
from halfsight.utils.files import make_directory, read_toml, write_text
from halfsight.utils.settings import PositiveInt, Settings

TRIALS_DIRECTORY = "trials"

TrialState = Literal["complete", "pruned", "diverged", "unfinished"]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One set of values of the searched settings, and its outcome so far."""

    number: int
    values: Values
    """The value of each searched setting of the method."""
    state: TrialState
    score: float | None
    """The objective: the seeds' mean if complete, the first seed's if pruned."""
    runs: list[Run]
    """One for each seed."""
    steps: int
    """The environment steps that the first seed has logged."""
    seconds: float
    """The wall-clock time of the first seed, with compilation and evaluation."""
    stage_scores: list[float]
    """The first seed's objective at each twentieth of its budget, up to any pruning."""
    ranking_key: tuple[float, ...]
    """Higher for the better of two ended trials: complete, pruned, then diverged."""


class _TrialRecord(Settings):
    values: dict[str, Any]
    pruned_stage: PositiveInt | None = None


class TrialStore:
    """Reads and writes the trials of one output directory.

    Args:
        output_directory: The directory of the search.
        seeds: The seeds of each trial.
        objective: Determines the scores.
    """

    def __init__(
        self, output_directory: Path, seeds: Sequence[int], objective: Objective
    ) -> None:
        self._output_directory = output_directory
        self._seeds, self._objective = seeds, objective

    def read_all(self) -> list[Trial]:
        """Return every trial, in order of number."""
        numbers = itertools.takewhile(
            lambda number: self._get_record_file(number).exists(), itertools.count()
        )
        return list(map(self.read, numbers))

    def read(self, number: int) -> Trial:
        """Return the trial `number`, as its files now describe it."""
        file = self._get_record_file(number)
        record = _TrialRecord.parse(read_toml(file), str(file.with_suffix("")))
        runs = [Run(file.parent / f"seed-{seed}") for seed in self._seeds]
        logs = [run.metrics for run in runs]
        row_counts_by_run = [
            count_rows_by_stage(rows, run.config["steps"]) if rows else []
            for run, rows in zip(runs, logs, strict=True)
        ]
        row_counts = row_counts_by_run[0][: record.pruned_stage]
        objective = self._objective
        stage_scores = [objective.compute_score(logs[0][:n]) for n in row_counts]
        state, score, ranking_key = "unfinished", None, ()
        if record.pruned_stage and row_counts:
            state, score = "pruned", stage_scores[-1]
            rows = logs[0][: row_counts[-1]]
            ranking_key = (1, len(row_counts), *objective.compute_ranking_key([rows]))
        elif all(len(counts) == STAGE_COUNT for counts in row_counts_by_run):
            scores = objective.compute_ranking_key(logs)
            state, score = "complete", objective.orient(scores[0])
            ranking_key = (2, *scores)
        elif any(is_divergence(read_error(run)) for run in runs):
            state, ranking_key = "diverged", (0,)
        last_row = logs[0][-1] if logs[0] else {}
        return Trial(
            number=number,
            values=record.values,
            state=state,
            score=score,
            runs=runs,
            steps=int(last_row.get("step", 0)),
            seconds=float(last_row.get("seconds", 0)),
            stage_scores=stage_scores,
            ranking_key=ranking_key,
        )

    def write(
        self, number: int, values: Values, pruned_stage: int | None = None
    ) -> Trial:
        """Record a new trial, or that one was pruned at `pruned_stage`. Return it."""
        file = self._get_record_file(number)
        make_directory(file.parent)
        record = _TrialRecord(values=values, pruned_stage=pruned_stage)
        write_text(file, tomli_w.dumps(record.model_dump(exclude_defaults=True)))
        return self.read(number)

    def _get_record_file(self, number: int) -> Path:
        return self._output_directory / get_trial_directory(number) / "trial.toml"


def get_trial_directory(number: int) -> str:
    """Return the directory of a trial, relative to the output directory."""
    return f"{TRIALS_DIRECTORY}/trial-{number:03}"


def find_best_trial(trials: Sequence[Trial]) -> Trial | None:
    """Return the best complete trial, or the earliest of those that tie."""
    complete_trials = (trial for trial in trials if trial.state == "complete")
    return max(complete_trials, key=lambda trial: trial.ranking_key, default=None)
