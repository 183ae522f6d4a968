"""Groups the seeds of each experiment, and labels groups by the settings that vary."""

import dataclasses
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from halfsight.metrics import REPORT_METRICS
from halfsight.reports.budgets import format_goal, mask_derived_schedules
from halfsight.reports.code_labels import label_code, shorten_paths
from halfsight.reports.flags import get_flags
from halfsight.reports.records import Record, Series
from halfsight.utils.plugins import OPTIONS_SUFFIX

# Task settings, with their defaults, that change neither the dynamics nor the score.
# They go into the method's label, so that its row stays on the same task as the others.
_METHOD_LABEL_TASK_SETTINGS = {"discrete": "false", "intrinsic_credit": "team"}


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only in their seeds: one row of a report."""

    environment: str
    task_name: str
    method_name: str
    """The runs' label if they have one, and otherwise their method."""
    task_variant: Mapping[str, str]
    """The settings that differ between groups with this `task_name`."""
    method_variant: Mapping[str, str]
    """The settings that differ between groups with this `method_name`."""
    records: list[Record]
    flags: list[str] = dataclasses.field(default_factory=list)

    @property
    def task_label(self) -> str:
        """The task's label without its environment, as in `3m (sight_range=4)`."""
        return format_label(self.task_name, self.task_variant)

    @property
    def task(self) -> str:
        """The task's full label, as in `battle/3m (sight_range=4)`."""
        return f"{replace_unprintable(self.environment)}/{self.task_label}"

    @property
    def method(self) -> str:
        """The method's label, as in `qmix (td_lambda=0)`."""
        return format_label(self.method_name, self.method_variant)

    @functools.cached_property
    def scores(self) -> dict[str, Series]:
        """The runs' final scores, by metric key."""
        return _stack_scores([record.scores for record in self.records])

    @property
    def curve_means(self) -> dict[str, Series]:
        """The means of the runs' curves, by metric key."""
        return _stack_scores([record.curve_means for record in self.records])

    @property
    def run_count(self) -> int:
        """The number of runs that have a score."""
        return sum(bool(record.scores) for record in self.records)

    @property
    def has_goal(self) -> bool:
        """Whether the runs have `stop_at`."""
        return bool(self.records[0].goal)


def _stack_scores(runs: Sequence[Mapping[str, float]]) -> dict[str, Series]:
    scores = {key: [run[key] for run in runs if key in run] for key in REPORT_METRICS}
    return {key: np.array(values) for key, values in scores.items() if values}


def format_label(name: str, variant: Mapping[str, str]) -> str:
    """Format as `name (key=value ...)`."""
    settings = " ".join(f"{key}={value}" for key, value in variant.items())
    return replace_unprintable(f"{name} ({settings})" if settings else name)


def replace_unprintable(text: str) -> str:
    """Replace control characters and surrogates, which LaTeX and Matplotlib reject."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def group_records(records: Sequence[Record]) -> list[Group]:
    """Return the flagged groups of `records`, sorted by task and method."""

    def get_task_key(record: Record) -> tuple[str, ...]:
        return record.source, record.environment, record.task

    def get_method_key(record: Record) -> tuple[str, ...]:
        return *get_task_key(record), record.label, record.method

    records = mask_derived_schedules(_shorten_settings(label_code(records)))
    task_keys = _find_varying_keys(
        records, get_task_key, lambda record: record.task_settings
    )
    # Budgets usually differ between tasks, so each task is labelled separately.
    stop_keys = _find_varying_keys(records, get_method_key, _get_stop_settings)
    sources, methods = defaultdict(set), defaultdict(set)
    for record in records:
        sources[record.environment, record.label or record.method].add(record.source)
        methods[record.environment, record.label].add(record.method)

    rows_by_label = defaultdict(list)
    for record, method_keys in zip(records, _find_method_keys(records), strict=True):
        environment, name = record.environment, record.label or record.method
        variant = {}
        if record.label and len(methods[environment, record.label]) > 1:
            variant["method"] = record.method
        variant |= _format_settings(record.method_settings, method_keys)
        stop_settings = _get_stop_settings(record)
        variant |= _format_settings(
            stop_settings, stop_keys[get_method_key(record)] & stop_settings.keys()
        )
        # Different libraries' implementations of a method are separate methods.
        if len(sources[environment, name]) > 1:
            name = f"{name} [{record.source}]"
        task_variant = _format_settings(
            record.task_settings, task_keys[get_task_key(record)]
        )
        for key, default in _METHOD_LABEL_TASK_SETTINGS.items():
            if (value := task_variant.pop(key, default)) != default:
                variant[key] = value
        row = Group(environment, record.task, name, task_variant, variant, [record])
        rows_by_label[record.label].append(row)
    return _merge_rows(_separate_labels(rows_by_label))


def _find_method_keys(records: Sequence[Record]) -> list[set[str]]:
    """Return, for each record, the method settings that its row's label must show.

    A method has the same label on every task, so that it can be aggregated. A plug-in's
    options are compared only between the runs that use that plug-in.
    """

    def get_scope(record: Record, role: str) -> tuple[str, ...]:
        plugin = record.method_settings.get(role, "")
        return record.source, record.environment, record.label, record.method, plugin

    def get_settings(record: Record, role: str) -> dict[str, Any]:
        settings = record.method_settings.items()
        return {key: value for key, value in settings if _get_role(key) == role}

    record_keys: list[set[str]] = [set() for _ in records]
    for role in {_get_role(key) for r in records for key in r.method_settings}:
        keys_by_scope = defaultdict(set)
        for task_scope, keys in _find_varying_keys(
            records,
            lambda record, role=role: (record.task, *get_scope(record, role)),
            functools.partial(get_settings, role=role),
        ).items():
            keys_by_scope[task_scope[1:]] |= keys
        for record, keys in zip(records, record_keys, strict=True):
            keys |= keys_by_scope[get_scope(record, role)]
    return record_keys


def _get_role(key: str) -> str:
    """Return the ROLE of the setting `ROLE_options.NAME`, or "" for any other."""
    role, separator, _ = key.partition(f"{OPTIONS_SUFFIX}.")
    return role if separator else ""


def _separate_labels(rows_by_label: Mapping[str, Sequence[Group]]) -> list[Group]:
    """Add a suffix to each label that reads like another label's or method's row."""

    def get_names(rows: Sequence[Group]) -> set[tuple[str, str]]:
        return {
            (row.environment, name)
            for row in rows
            for name in (row.method, replace_unprintable(row.method_name))
        }

    all_rows, used_names = [], set()
    # Unlabelled runs come first, and keep their names.
    for _, rows in sorted(rows_by_label.items()):
        while used_names & get_names(rows):
            rows = [
                dataclasses.replace(row, method_name=f"{row.method_name} [label]")
                for row in rows
            ]
        used_names |= get_names(rows)
        all_rows += rows
    return all_rows


def _merge_rows(rows: Sequence[Group]) -> list[Group]:
    """Merge the rows that have equal names, and flag and sort the result."""
    groups: dict[tuple[str, str], Group] = {}
    task_records = defaultdict(list)
    for row in rows:
        empty_group = dataclasses.replace(row, records=[])
        groups.setdefault((row.task, row.method), empty_group).records.extend(
            row.records
        )
        task_records[row.task] += row.records
    for group in groups.values():
        flags = get_flags(group.records, task_records[group.task])
        group.flags.extend(map(replace_unprintable, flags))
    return [groups[key] for key in sorted(groups, key=get_natural_sort_key)]


def _get_stop_settings(record: Record) -> dict[str, Any]:
    """Return the settings that decide when a run ends."""
    # marl-eval JSON has no planned budget, only the steps that a run reached.
    stop_settings: dict[str, Any] = {"steps": None if record.writer else record.budget}
    stop_settings |= {"stop_at": format_goal(record.goal)}
    return {key: value for key, value in stop_settings.items() if value is not None}


def _shorten_settings(records: Sequence[Record]) -> list[Record]:
    """Convert settings to the text of their labels, which has no absolute paths."""
    texts = shorten_paths(
        _format_value(value)
        for record in records
        for settings in (record.task_settings, record.method_settings)
        for value in settings.values()
    )

    def shorten(settings: Mapping[str, Any]) -> dict[str, str]:
        return {key: texts[_format_value(value)] for key, value in settings.items()}

    return [
        dataclasses.replace(
            record,
            task_settings=shorten(record.task_settings),
            method_settings=shorten(record.method_settings),
        )
        for record in records
    ]


def get_natural_sort_key(text: Any) -> list[Any]:
    """Return a key that sorts 3m before 27m, and 0.05 before 0.3."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", str(text))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def partition_groups(
    groups: Sequence[Group], attribute: Literal["environment", "task", "task_label"]
) -> dict[str, list[Group]]:
    """Map each value of `attribute` to its groups, in order of first occurrence."""
    partitions = defaultdict(list)
    for group in groups:
        partitions[getattr(group, attribute)].append(group)
    return dict(partitions)


def _find_varying_keys(
    records: Sequence[Record],
    get_scope: Callable[[Record], tuple[str, ...]],
    get_settings: Callable[[Record], Mapping[str, Any]],
) -> dict[tuple[str, ...], set[str]]:
    """Return, by scope, the settings whose values differ between its records."""
    settings_by_scope = defaultdict(list)
    for record in records:
        settings_by_scope[get_scope(record)].append(get_settings(record))
    return {
        scope: {
            key
            for key in set().union(*all_settings)
            if len({_format_value(settings.get(key)) for settings in all_settings}) > 1
        }
        for scope, all_settings in settings_by_scope.items()
    }


def _format_settings(settings: Mapping[str, Any], keys: set[str]) -> dict[str, str]:
    return {key: _format_value(settings.get(key)) for key in sorted(keys)}


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str):
        return "unset" if value is None else value
    return json.dumps(value, sort_keys=True, default=str)
