"""Parses a study's TOML file and expands its grids into cells. It loads without JAX."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from halfsight.api.plugins import import_plugins
from halfsight.config.experiment import (
    GROUPS,
    Experiment,
    TrainSettings,
    read_config,
    resolve_experiment,
)
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.studies.budgets import Budget, select_budget
from halfsight.studies.cells import (
    Cell,
    SettingKey,
    attach_cell_directory,
    filter_cells,
    format_cell_directory,
)
from halfsight.studies.registry import find_study_file
from halfsight.studies.slurm_settings import SlurmSettings
from halfsight.tasks.registry import CUSTOM
from halfsight.utils.files import PathLike, read_toml
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugins import flatten_options
from halfsight.utils.settings import normalise_key, normalise_keys

MAX_RUNS = 100_000
# `seeds_per_device` does not apply, since a study's process trains one run at a time.
_TRAIN_KEYS = [key for key in TrainSettings.model_fields if key != "seeds_per_device"]
_GRID_KEYS = ("methods", "tasks", "config", *_TRAIN_KEYS, *GROUPS)


class Study(NamedTuple):
    """The validated contents of a study's file."""

    cells: list[Cell]
    slurm: SlurmSettings


class _Grid(NamedTuple):
    """One `[[grid]]` table, merged with the top level of the file."""

    methods: list[str]
    tasks: list[str]
    train_settings: dict[str, Any]
    axes: dict[SettingKey, list[Any]]
    directory_keys: set[SettingKey]
    """The settings that appear in a cell's directory name."""
    budget: Budget

    def count_runs(self) -> int:
        seeds = self.train_settings.get("seeds", [0])
        axes = (self.methods, self.tasks, seeds, *self.axes.values())
        return math.prod(map(len, axes))


def read_study(
    study: PathLike, budget: str | None = None, only: Iterable[str] = ()
) -> Study:
    """Read a study and validate every cell.

    Args:
        study: A built-in study's name or a TOML file. Paths in the file are relative
            to its directory.
        budget: The name of a budget; by default, the first.
        only: The method and task names to select; by default, all.

    Raises:
        UsageError: If the file or any cell is invalid.
    """
    document = normalise_keys(read_toml(file := find_study_file(study)))
    document.pop("about", None)
    budget_tables = _require_table(document.pop("budget", {}), "budget")
    selected_budget = select_budget(budget_tables, budget)
    slurm_table = _require_table(document.pop("slurm", {}), "slurm")
    slurm = SlurmSettings.parse(normalise_keys(slurm_table), "slurm")
    grid_tables = document.pop("grid", [{}])
    if not isinstance(grid_tables, list):
        raise UsageError(
            "grid must be an array of tables. Write each header as [[grid]], with two "
            "brackets."
        )
    grids = [
        _parse_grid(
            document, normalise_keys(_require_table(table, "grid")), selected_budget
        )
        for table in grid_tables
    ]
    selected_budget.check_tasks({task: None for grid in grids for task in grid.tasks})
    if (run_count := sum(grid.count_runs() for grid in grids)) > MAX_RUNS:
        raise UsageError(
            f"The study has {run_count:,} runs, and the maximum is {MAX_RUNS:,}."
        )
    cells: dict[str, Cell] = {}
    with contextlib.chdir(file.parent):
        for cell in itertools.chain.from_iterable(map(_expand_grid, grids)):
            # Some file systems are case-insensitive.
            if cells.setdefault(cell.directory.casefold(), cell) != cell:
                raise UsageError(
                    f"Two different cells map to the directory {cell.directory}. Make "
                    "their grids differ in a method, a task name or a setting."
                )
    return Study(filter_cells(list(cells.values()), only), slurm)


def _parse_grid(
    defaults: Mapping[str, Any], overrides: Mapping[str, Any], budget: Budget
) -> _Grid:
    """Merge a `[[grid]]` table, `overrides`, into the file's top level, `defaults`."""
    axes, directory_keys = {}, set()
    for layer, group in itertools.product((defaults, overrides), GROUPS):
        table = _require_table(layer.get(group, {}), group)
        for name, value in (
            flatten_options(table) if group == "method" else table
        ).items():
            # Task options keep their letter case: they may go to the user's factory.
            key = (
                group,
                name.replace("-", "_") if group == "task" else normalise_key(name),
            )
            axes[key] = value if isinstance(value, list) else [value]
            if layer is overrides or isinstance(value, list):
                directory_keys.add(key)
    merged = {**defaults, **overrides}
    settings = {name: value for name, value in merged.items() if name not in GROUPS}
    for name in settings.keys() - _GRID_KEYS:
        raise make_unknown_name_error(
            "key in a study", name, [*_GRID_KEYS, "grid", "budget", "slurm"]
        )
    for name in settings.keys() & {"config", "label"}:
        if not isinstance(value := settings.pop(name), str):
            raise UsageError(
                f"{name} must be a string, got {value!r}. For several values, write a "
                "[[grid]] for each."
            )
        axes["", name] = [value]
        if value and (name == "label" or name in overrides):
            directory_keys.add(("", name))
    for name in settings.keys() & budget.model_fields_set:
        raise UsageError(f"The study sets {name} twice. Set it only in the budgets.")
    settings |= budget.get_seed_layer()
    if not isinstance(seeds := settings.get("seeds", []), list):
        raise UsageError(
            f"A study's seeds must be a list, such as seeds = [0, 1, 2], got {seeds!r}."
        )
    methods, tasks = (
        _parse_names(settings.pop(key, []), key) for key in ("methods", "tasks")
    )
    for (group, name), values in axes.items():
        if not values:
            raise UsageError(f"{group}.{name} lists no values.")
    methods = [name if is_import_path(name) else name.lower() for name in methods]
    return _Grid(methods, tasks, settings, axes, directory_keys, budget)


def _expand_grid(grid: _Grid) -> Iterator[Cell]:
    for task, method, *values in itertools.product(
        grid.tasks, grid.methods, *grid.axes.values()
    ):
        settings = dict(zip(grid.axes, values, strict=True))
        directory = format_cell_directory(
            method, task, {key: settings[key] for key in sorted(grid.directory_keys)}
        )
        with attach_cell_directory(directory):
            experiment = _resolve_cell(grid, method, task, settings)
        yield Cell(directory, experiment)


def _resolve_cell(
    grid: _Grid, method: str, task: str, settings: Mapping[SettingKey, Any]
) -> Experiment:
    if task.startswith(CUSTOM):
        raise UsageError(
            f"A study cannot build the task {task!r}. Give its import path, such as "
            "jax/FILE.py:CLASS."
        )
    layer: dict[str, Any] = {group: {} for group in GROUPS}
    for (group, name), value in settings.items():
        (layer[group] if group else layer)[name] = value
    config_file = layer.pop("config", "")
    plugins = import_plugins(method, layer)
    experiment = resolve_experiment(
        method,
        task,
        read_config(config_file, method) if config_file else {},
        grid.budget.get_steps_layer(task),
        grid.train_settings,
        layer,
        plugins=plugins,
    )
    for role, reference in experiment.plugin_references.items():
        if role not in plugins:
            raise UsageError(
                f"{config_file} names user code, and a config never causes an import. "
                f"If you trust that code, add to the study: method.{role} = "
                f"{json.dumps(reference, ensure_ascii=False)}"
            )
    return experiment


def _require_table(value: object, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        has_list_form = name in ("method", "task")
        hint = f" A study lists its {name}s as {name}s = [...]." * has_list_form
        raise UsageError(f"{name} must be a table of settings, got {value!r}.{hint}")
    return value


def _parse_names(value: Any, key: str) -> list[str]:
    names = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        example = '["elp", "qmix"]' if key == "methods" else '["battle/3m"]'
        raise UsageError(f"A study needs a list of {key}, such as {key} = {example}.")
    return [name.strip() for name in names]
