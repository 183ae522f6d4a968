"""Builds results.json, under the constraints of marl-eval's loader.

The loader lower-cases keys. In an environment, it takes the algorithms, runs, steps and
metrics from the first task, algorithm and run, and looks each up in all the others.
It pairs evaluations by key, and ignores their `step_count`.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from halfsight.metrics import REPORT_METRICS
from halfsight.reports.budgets import are_steps_equal, format_steps
from halfsight.reports.groups import Group, partition_groups
from halfsight.reports.readers.marl_eval import TRAINED_STEPS_KEY
from halfsight.reports.records import Record, Series


class MarlEvalExport(NamedTuple):
    """The content of results.json."""

    tree: dict[str, Any]
    """Nested by environment, task, algorithm, run and step."""
    caveats: list[str]
    """What the file omits, and what marl-eval will ignore in it."""


def export_marl_eval(groups: Sequence[Group]) -> MarlEvalExport:
    """Convert the scored runs of `groups` to a tree that marl-eval can load."""
    export = MarlEvalExport({}, [])
    scored = [group for group in groups if group.scores]
    for environment, environment_groups in partition_groups(
        scored, "environment"
    ).items():
        blocks = defaultdict(list)
        for task, task_groups in partition_groups(environment_groups, "task").items():
            records = _get_records(task_groups)
            if len(_get_common_steps(records)):
                methods = frozenset(group.method for group in task_groups)
                blocks[methods, *_get_common_metrics(records)] += task_groups
            else:
                export.caveats.append(f"{task} is omitted: its curves do not overlap.")
        for block in sorted(blocks.values(), key=len, reverse=True):
            key = _get_unique_key(environment, export.tree)
            if key != environment:
                tasks = ", ".join(dict.fromkeys(group.task for group in block))
                export.caveats.append(
                    f"{tasks}: exported under '{key}', because marl-eval needs the "
                    "same methods and metrics on every task of an environment."
                )
            export.tree[key] = _export_block(block, export.caveats)
    return export


def _export_block(groups: Sequence[Group], caveats: list[str]) -> dict[str, Any]:
    """Export tasks that have the same methods, and append to `caveats`."""
    method_keys: dict[str, str] = {}
    for method in dict.fromkeys(group.method for group in groups):
        key = _get_unique_key(method.replace(",", ";"), method_keys.values())
        method_keys[method] = key
    # With the fewest runs first, every run key that the loader looks up exists.
    groups = sorted(groups, key=lambda group: group.run_count)
    if groups[0].run_count < groups[-1].run_count:
        caveats.append(
            f"{groups[0].environment}: run counts differ, so marl-eval aggregates only "
            f"the first {groups[0].run_count} of each method."
        )
    tasks = partition_groups(groups, "task_label")
    grids = _get_step_grids({task: _get_records(x) for task, x in tasks.items()})
    if not are_steps_equal([int(grid[-1]) for grid in grids.values()]):
        caveats.append(
            f"{groups[0].environment}: tasks end at different steps, so marl-eval's "
            "curves across tasks pair equal fractions of training."
        )
    records = _get_records(groups)
    metrics = _get_common_metrics(records)
    has_seconds = all(np.isfinite(r.curves[metrics[0]].seconds).all() for r in records)
    truncated_tasks = [
        task
        for task, task_groups in tasks.items()
        if not are_steps_equal([r.trained_steps for r in _get_records(task_groups)])
    ]
    caveats += (
        f"{tasks[task][0].task}: curves are cut to the shortest run, "
        f"{format_steps([int(grids[task][-1])])} steps. Scores are not."
        for task in truncated_tasks
    )
    tree: dict[str, Any] = {}
    for task, task_groups in tasks.items():
        tree[_get_unique_key(task, tree)] = {
            method_keys[group.method]: {
                f"run_{index}": _export_run(
                    record, grids[task], metrics, has_seconds, bool(truncated_tasks)
                )
                for index, record in enumerate(_get_records([group]))
            }
            for group in task_groups
        }
    return tree


def _export_run(
    record: Record,
    steps: Series,
    metrics: Sequence[str],
    has_seconds: bool,
    include_trained_steps: bool,
) -> dict[str, Any]:
    """Interpolate the curves at `steps`. `absolute_metrics` holds the run's scores."""
    entries: list[dict[str, Any]] = [{"step_count": int(step)} for step in steps]
    scores = record.scores
    absolute: dict[str, Any] = {metric: [scores[metric]] for metric in metrics}
    for metric in metrics:
        curve = record.curves[metric]
        values = np.interp(steps, curve.steps, curve.values).tolist()
        for entry, value in zip(entries, values, strict=True):
            entry[metric] = [value]
    if has_seconds:
        curve = record.curves[metrics[0]]
        times = np.interp([*steps, curve.steps[-1]], curve.steps, curve.seconds)
        for entry, seconds in zip([*entries, absolute], times.tolist(), strict=True):
            entry["elapsed_time"] = seconds
    if include_trained_steps:
        for entry in (*entries, absolute):
            entry[TRAINED_STEPS_KEY] = [record.trained_steps]
    run = {f"step_{index}": entry for index, entry in enumerate(entries)}
    return run | {"absolute_metrics": absolute}


def _get_records(groups: Sequence[Group]) -> list[Record]:
    return [record for group in groups for record in group.records if record.scores]


def _get_common_metrics(records: Sequence[Record]) -> list[str]:
    return [m for m in REPORT_METRICS if all(m in record.curves for record in records)]


def _get_common_steps(records: Sequence[Record]) -> Series:
    """Return the shortest curve's steps, limited to the range that all curves span."""
    metrics = _get_common_metrics(records)
    steps = [record.curves[metric].steps for record in records for metric in metrics]
    if not steps:
        return np.empty(0)
    shortest = min(steps, key=lambda x: (x[-1], len(x)))
    start = max(x[0] for x in steps)
    if start > shortest[-1]:
        return np.empty(0)
    return np.unique(shortest.clip(min=start))


def _get_step_grids(tasks: Mapping[str, Sequence[Record]]) -> dict[str, Series]:
    """Return each task's steps, evenly spaced if the tasks' own steps differ."""
    grids = {task: _get_common_steps(records) for task, records in tasks.items()}
    if len({tuple(grid) for grid in grids.values()}) == 1:
        return grids
    point_count = max(map(len, grids.values()))
    return {
        task: np.linspace(grid[0], grid[-1], point_count).round()
        for task, grid in grids.items()
    }


def _get_unique_key(name: str, keys: Collection[str]) -> str:
    """Number `name` if it equals one of `keys` once both are lower-cased."""
    used_keys = {key.lower() for key in keys}
    candidates = itertools.chain([name], (f"{name} ({i})" for i in itertools.count(2)))
    return next(key for key in candidates if key.lower() not in used_keys)
