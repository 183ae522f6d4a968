"""Reads marl-eval JSON, as written by marl-eval's logger, Mava and BenchMARL."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from halfsight.metrics import REPORT_METRICS, RETURN, WIN_RATE
from halfsight.reports.readers.json_values import (
    PARSE_ERRORS,
    format_read_error,
    parse_mean,
    parse_numbers,
    read_json,
)
from halfsight.reports.records import ReadResult, Record, create_record

SOURCE = "marl-eval"
MAVA = "Mava"
TRAINED_STEPS_KEY = "trained_steps"
"""The key under which results.json stores the length of a truncated run."""
_MAVA_RETURN_KEY = "mean_episode_return"
_BENCHMARL_RETURN_KEY = "return"
_RETURN_KEYS = (_BENCHMARL_RETURN_KEY, _MAVA_RETURN_KEY, "episode_return")

Entry = Mapping[str, Any]


def read_marl_eval(file: Path, name: str) -> ReadResult:
    """Read each run separately, so that a malformed one does not discard the rest."""
    result = ReadResult([], [])
    for keys, run in iterate_runs(read_json(file)):
        try:
            result.records.append(_parse_run(run, keys, name))
        except PARSE_ERRORS as error:
            result.skipped_messages.append(
                format_read_error(f"{name}: {'/'.join(keys)}", error)
            )
    if not result.records and not result.skipped_messages:
        raise ValueError("it contains no runs")
    return result


def iterate_runs(tree: Any, depth: int = 4) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each run with its keys: environment, task, algorithm and run."""
    if depth == 0:
        yield (), tree
        return
    if not isinstance(tree, dict):
        raise ValueError("it is not nested as environment, task, algorithm, run, step")
    for key, branch in tree.items():
        for keys, run in iterate_runs(branch, depth - 1):
            yield (key, *keys), run


def _parse_run(run: Any, keys: Sequence[str], file_name: str) -> Record:
    environment, task, method, run_name = keys
    run = _lowercase_keys(run, "the run")
    steps = [
        _lowercase_keys(x, key) for key, x in run.items() if key.startswith("step")
    ]
    # marl-eval accepts any key that contains "absolute".
    absolute = next(
        (_lowercase_keys(x, key) for key, x in run.items() if "absolute" in key), {}
    )
    if not steps and not absolute:
        raise ValueError("it has no step_N, and no absolute_metrics")
    rows = [
        {
            "step": parse_mean(entry["step_count"]),
            "seconds": parse_mean(entry.get("elapsed_time")),
            **_parse_scores(entry),
        }
        for entry in steps
    ]
    is_mava = any({_MAVA_RETURN_KEY, "elapsed_time"} <= x.keys() for x in steps)
    seed = re.fullmatch(r"(?:seed[_-]?)?(\d+)", run_name, re.IGNORECASE)
    trained_steps = absolute.get(TRAINED_STEPS_KEY)
    return create_record(
        rows,
        {} if _is_best_episode(absolute, steps) else _parse_scores(absolute),
        name=f"{file_name}: {'/'.join(keys)}",
        short_name=run_name,
        source=SOURCE,
        writer=MAVA if is_mava else file_name,
        environment=environment,
        task=task,
        method=method,
        seed=int(seed[1]) if seed else None,
        budget=None if trained_steps is None else int(parse_mean(trained_steps)),
        # Mava fills absolute_metrics when a run ends. BenchMARL fills it at every
        # evaluation, so only the step count can show that its run was interrupted.
        is_finished=bool(absolute),
    )


def _is_best_episode(absolute: Entry, steps: Sequence[Entry]) -> bool:
    """Detect BenchMARL's `absolute_metrics`: the maximum over all single episodes.

    BenchMARL logs one value per episode, and a `<group>_return` per agent group. With
    only one of these, the value must also equal the maximum. A file with neither may
    hold a true absolute metric that equals its curve's peak.
    """
    evaluations = [
        parse_numbers(x[_BENCHMARL_RETURN_KEY])
        for x in steps
        if _BENCHMARL_RETURN_KEY in x
    ]
    absolute_returns = parse_numbers(absolute.get(_BENCHMARL_RETURN_KEY, []))
    if len(absolute_returns) != 1 or not any(evaluations):
        return False
    other_keys = absolute.keys() - {*REPORT_METRICS, *_RETURN_KEYS}
    has_groups = any(key.endswith("_return") for key in other_keys)
    has_episodes = max(map(len, evaluations)) > 1
    if has_groups and has_episodes:
        return True
    maximum = max(x for returns in evaluations for x in returns)
    return (has_groups or has_episodes) and absolute_returns == [maximum]


def _parse_scores(entry: Entry) -> dict[str, float]:
    """Return each metric's mean. `win_rate` stays in the file's unit."""
    scores = {key: parse_mean(entry[key]) for key in REPORT_METRICS if key in entry}
    if key := next((key for key in _RETURN_KEYS if key in entry), None):
        scores[RETURN.key] = parse_mean(entry[key])
    win_rate = scores.get(WIN_RATE.key, 0)
    if win_rate < 0 or win_rate > 100:
        raise ValueError(f"{WIN_RATE.key} must be between 0 and 100, got {win_rate:g}")
    return scores


def _lowercase_keys(entry: Any, name: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise TypeError(f"{name} must be a JSON object, got {entry!r:.40}")
    return {key.lower(): value for key, value in entry.items()}
