"""A study's cells and their directory names. It loads without JAX."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from halfsight.config.experiment import Experiment
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.utils.plugins import get_class_name

_MAX_FILE_NAME_LENGTH = 100

SettingKey = tuple[str, str]
"""A setting's group, which is empty at the top level, and its name."""


class Cell(NamedTuple):
    """One point of a study's grid: an experiment, with all of its seeds."""

    directory: str
    """The path `TASK/METHOD`, relative to the study's output directory."""
    experiment: Experiment


def format_cell_directory(
    method: str, task: str, settings: Mapping[SettingKey, object]
) -> str:
    """Return `TASK/METHOD`, with each of `settings` appended to one part as `,k=v`."""
    family, _, member = task.partition("/")
    task_parts, method_parts = [f"{family}-{Path(member).name}"], [Path(method).name]
    for (group, name), value in settings.items():
        (task_parts if group == "task" else method_parts).append(f"{name}={value}")
    return "/".join(
        _sanitise_file_name(",".join(parts)) for parts in (task_parts, method_parts)
    )


def filter_cells(cells: list[Cell], only: Iterable[str]) -> list[Cell]:
    """Select cells by method and by task.

    Args:
        cells: All of a study's cells.
        only: Methods' names or labels, and task names, in any letter case. A custom
            method's name is its class's. If it names no method, every method is
            selected, and likewise for tasks.

    Raises:
        UsageError: If a name is not in the study, or no cell is selected.
    """
    names = {name.lower(): name for name in ([only] if isinstance(only, str) else only)}
    experiments = [cell.experiment for cell in cells]
    methods = {name.lower(): name for x in experiments for name in _list_names(x)}
    tasks = {x.task_name.lower(): x.task_name for x in experiments}
    for name in names.keys() - {*methods, *tasks}:
        choices = [*methods.values(), *tasks.values()]
        raise make_unknown_name_error(
            "method or task in this study", names[name], choices
        )
    selected_methods = names.keys() & methods or methods
    selected_tasks = names.keys() & tasks or tasks
    selected_cells = [
        cell
        for cell in cells
        if any(
            name.lower() in selected_methods for name in _list_names(cell.experiment)
        )
        and cell.experiment.task_name.lower() in selected_tasks
    ]
    if not selected_cells:
        raise UsageError(
            f"No cell of the study matches --only {' '.join(names.values())}: it runs "
            "none of those methods on those tasks."
        )
    return selected_cells


@contextlib.contextmanager
def attach_cell_directory(directory: str) -> Iterator[None]:
    """Prefix the message of any `UsageError` with the cell's `directory`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the cell {directory}: {error}") from None


def _list_names(experiment: Experiment) -> list[str]:
    """Return the names by which `only` selects the method of `experiment`."""
    method, label = experiment.method_name, experiment.train_settings.label
    names = (get_class_name(method), Path(method).name, label)
    return [name for name in names if name]


def _sanitise_file_name(text: str) -> str:
    name = re.sub(r"[^\w.,=+-]+", "-", text).strip(".")
    if len(name) <= _MAX_FILE_NAME_LENGTH:
        return name
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{name[:_MAX_FILE_NAME_LENGTH]}-{digest[:8]}"
