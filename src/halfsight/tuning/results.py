"""The outputs of a search: `best.toml`, and the table of trials."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from halfsight.reports.tables import format_csv
from halfsight.tuning.objective import Objective
from halfsight.tuning.problem import TuningProblem
from halfsight.tuning.trial import Trial, find_best_trial
from halfsight.utils.files import write_text

BEST_FILE = "best.toml"
TABLE_FILE = "trials.csv"
_MAX_PRINTED_TRIALS = 30


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """The outcome of `tune`. `str(result)` is the table that the command prints."""

    config_file: Path
    """The path of `best.toml`, for the `config` argument of `train`."""
    best_trial: Trial
    """The best complete trial."""
    trials: list[Trial]
    """All trials, in order of number."""
    objective: Objective
    """The metric, and how each trial's `score` is computed from it."""

    def __str__(self) -> str:
        trials = sorted(self.trials, key=lambda x: x.ranking_key, reverse=True)
        table = _tabulate_trials(trials[:_MAX_PRINTED_TRIALS], self.objective)
        rows = [list(map(format_value, row)) for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        if (omitted_count := len(trials) - _MAX_PRINTED_TRIALS) > 0:
            lines.append(f"and {omitted_count:,} more, in {TABLE_FILE}")
        best = self.best_trial
        summary = f"Trial {best.number} is the best. Its settings: {self.config_file}"
        return "\n".join([*lines, "", summary])


def write_results(
    directory: Path,
    trials: Sequence[Trial],
    problem: TuningProblem,
    objective: Objective,
) -> None:
    """Write the table of `trials` and, if one is complete, `best.toml`."""
    headers, *rows = _tabulate_trials(trials, objective)
    write_text(directory / TABLE_FILE, format_csv(headers, rows))
    if best := find_best_trial(trials):
        comment = (
            f"# Trial {best.number} of {len(trials)}: {objective} "
            f"{format_value(best.score)} after {best.steps:,} steps, on tuning seeds.\n"
        )
        config = tomli_w.dumps(problem.make_config(best.values))
        write_text(directory / BEST_FILE, f"{comment}\n{config}")


def format_value(value: Any) -> str:
    """Format a score or a setting for the terminal."""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)


def _tabulate_trials(trials: Sequence[Trial], objective: Objective) -> list[list[Any]]:
    """Return a row of headers, and then a row for each trial."""
    names = list(trials[0].values)
    score_header = str(objective).replace(" ", "_")
    return [
        ["trial", "state", score_header, "steps", "seconds", *names],
        *(
            [x.number, x.state, x.score, x.steps, x.seconds, *map(x.values.get, names)]
            for x in trials
        ),
    ]
