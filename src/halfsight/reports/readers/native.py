"""Reads a Halfsight run directory."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from halfsight.config.experiment import TrainSettings
from halfsight.errors import UsageError
from halfsight.methods.registry import find_method
from halfsight.metrics import REPORT_METRICS, RETURN, TEACHER_GAP, TEACHER_RETURN
from halfsight.reports.readers.json_values import parse_mean, read_json
from halfsight.reports.records import (
    TASK_ROLE,
    CodeInfo,
    ReadResult,
    create_record,
)
from halfsight.storage.formats import check_format
from halfsight.storage.run_directory import Row, Run
from halfsight.tasks.registry import get_settings_class
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugins import METHOD_ROLE, flatten_options, get_class_name


class _Completion(NamedTuple):
    is_finished: bool
    is_goal_reached: bool


def read_run(directory: Path, name: str) -> ReadResult:
    """Read the run in `directory`, which the report shows as `name`."""
    run = Run(directory)
    config, rows = run.config, run.metrics
    check_format(config.get("format"), run.config_file)
    method, task = run.get_method_and_task(config)
    train_settings = TrainSettings.parse(
        {key: config[key] for key in {"steps", "stop_at"} & config.keys()}
    )
    completion = _get_completion(train_settings, rows)
    absolute = read_json(run.absolute_file) if run.absolute_file.exists() else {}
    # An absolute metric from before `resume --steps` is stale.
    is_current = bool(rows) and parse_mean(absolute.get("step")) == rows[-1]["step"]
    environment, _, task_name = task.partition("/")
    settings = _get_settings(config, method, task)
    code_tables = dict(config.get("code", {}))
    task_code = _parse_code(task_name, code_tables.pop(TASK_ROLE, None), directory)
    choices = settings["method"] | {METHOD_ROLE: method}
    if not isinstance(label := config.get("label", ""), str):
        raise TypeError(f"label must be a string, got {label!r:.40}")
    record = create_record(
        [{**row, **_get_scores(row)} for row in rows],
        _get_scores(absolute) if is_current else {},
        name=name,
        short_name=directory.name,
        source="Halfsight",
        version=config.get("versions", {}).get("halfsight"),
        environment=environment,
        task=task_name,
        method=method,
        label=label.strip(),
        seed=config.get("seed"),
        task_settings={k: x for k, x in settings["task"].items() if k != "workers"},
        method_settings=flatten_options(settings["method"]),
        budget_schedules=frozenset(
            key.rpartition(".")[2] for key in config["run"].get("budget_schedules", ())
        ),
        task_code=task_code,
        plugin_codes=_parse_plugin_codes(choices, code_tables, directory),
        budget=train_settings.steps,
        is_finished=completion.is_finished,
        goal=train_settings.stop_at,
        is_goal_reached=completion.is_goal_reached,
    )
    return ReadResult([record], [])


def _get_completion(train_settings: TrainSettings, rows: Sequence[Row]) -> _Completion:
    """Decide from the last row whether a run has finished, and whether at its goal."""
    if not rows:
        return _Completion(False, False)
    row = rows[-1]
    is_goal_reached = (
        bool(train_settings.stop_at)
        and row["step"] > 0
        and all(
            row.get(key, -math.inf) >= x for key, x in train_settings.stop_at.items()
        )
    )
    return _Completion(
        is_goal_reached or row["step"] >= train_settings.steps, is_goal_reached
    )


def _get_scores(row: Mapping[str, Any]) -> dict[str, float]:
    scores = {
        metric: parse_mean(row[metric]) for metric in REPORT_METRICS if metric in row
    }
    if TEACHER_RETURN.key in scores:
        scores[TEACHER_GAP.key] = scores[TEACHER_RETURN.key] - scores[RETURN.key]
    return scores


def _get_settings(
    config: Mapping[str, Any], method: str, task: str
) -> dict[str, dict[str, Any]]:
    """Return the method's and task's settings, with defaults for any newer ones."""
    defaults = {}
    # A plug-in, or a method or task that this version lacks, has no defaults.
    with contextlib.suppress(UsageError):
        entry = find_method(method)
        defaults["method"] = dict(entry.settings.model_construct()) | dict(
            entry.defaults
        )
    with contextlib.suppress(UsageError):
        defaults["task"] = dict(get_settings_class(task).model_construct())
    return {key: defaults.get(key, {}) | config[key] for key in ("method", "task")}


def _parse_plugin_codes(
    choices: Mapping[str, Any], tables: Mapping[str, Any], directory: Path
) -> dict[str, CodeInfo]:
    """Return the code of each role that has a `[code]` sub-table or an import path."""
    references = {
        role: choice
        for role, choice in choices.items()
        if isinstance(choice, str) and is_import_path(choice)
    }
    codes = {}
    for role in sorted(references.keys() | tables.keys()):
        reference = references.get(role) or str(tables[role].get("name", role))
        code = _parse_code(reference, tables.get(role), directory)
        # Any other string with a colon may be an ordinary setting's value.
        if code.is_recorded or ".py:" in reference:
            code = code._replace(short_name=get_class_name(reference))
        codes[role] = code
    return codes


def _parse_code(
    reference: str, table: Mapping[str, str] | None, directory: Path
) -> CodeInfo:
    """Combine a task's or plug-in's `reference` with its `[code]` sub-table, if any."""
    fields = {key: str(value) for key, value in (table or {}).items()}
    file = ""
    short_name = reference
    if Path(reference).is_absolute():
        short_name = Path(reference).name
        file = reference.rpartition(":")[0] if ".py:" in short_name else reference
    elif "path" in fields:
        file = os.path.normpath(directory.resolve() / fields["path"])
    return CodeInfo(
        reference=reference,
        short_name=short_name,
        file=file,
        experiment_directory=str(directory.resolve().parent),
        is_recorded=bool(table),
        name=fields.get("name", ""),
        hash=fields.get("hash", ""),
        arguments=fields.get("arguments", ""),
    )
