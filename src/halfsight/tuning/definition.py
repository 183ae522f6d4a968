"""`tuning.toml`, which ties an output directory to one search."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from halfsight.errors import UsageError
from halfsight.storage.code_identity import identify_code
from halfsight.storage.formats import FORMAT, check_format
from halfsight.studies.compatibility import (
    check_same_names,
    check_same_settings,
    make_conflict_error,
)
from halfsight.tuning.objective import Objective
from halfsight.tuning.problem import TuningProblem
from halfsight.tuning.results import BEST_FILE, TABLE_FILE
from halfsight.tuning.space import Range, Space
from halfsight.tuning.trial import TRIALS_DIRECTORY, Trial
from halfsight.utils.files import read_toml, write_text

DEFINITION_FILE = "tuning.toml"


def describe_search(
    problem: TuningProblem, space: Space, objective: Objective, seconds: float | None
) -> dict[str, Any]:
    """Return what makes trials comparable, apart from the settings of their runs."""
    settings = problem.base.train_settings
    identities = identify_code(problem.task_source, problem.base.plugins)
    return {
        **({"steps": settings.steps} if seconds is None else {"seconds": seconds}),
        "seeds": list(settings.seeds),
        "metric": objective.metric,
        "objective": objective.kind,
        "minimise": objective.minimise,
        "space": {
            name: domain._asdict() if isinstance(domain, Range) else domain
            for name, domain in space.items()
        },
        "code": {role: x.hash + x.arguments for role, x in identities.items()},
    }


def record_definition(directory: Path, definition: Mapping[str, Any]) -> None:
    """Write `definition` to a new `directory`, or compare it with the stored one.

    Raises:
        UsageError: If they differ, or the search would overwrite other files.
    """
    if (file := directory / DEFINITION_FILE).exists():
        stored = read_toml(file)
        check_format(stored.pop("format", None), file)
        _check_same_definition(directory, stored, definition)
        return
    for name in (BEST_FILE, TABLE_FILE, TRIALS_DIRECTORY):
        if (directory / name).exists():
            raise UsageError(
                f"{directory / name} exists, and no {DEFINITION_FILE} is beside it. "
                "Choose another --out."
            )
    write_text(file, tomli_w.dumps({"format": FORMAT, **definition}))


def check_first_trial(trial: Trial, problem: TuningProblem, space: Space) -> None:
    """Check that the first trial, which has the given settings, still matches them.

    Raises:
        UsageError: If the method, the task or a setting differs.
    """
    if (run := trial.runs[0]).config_file.exists():
        check_same_names(run, problem.base)
        # The definition has the budget. A label changes nothing that is measured.
        recorded = {name: run.config[name] for name in ("steps", "label")}
        values = problem.get_initial_values(space)
        check_same_settings(run, problem.resolve(values, **recorded))


def _check_same_definition(
    directory: Path, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    old, new = map(_flatten_tables, (stored, given))
    for name in old | new:
        if old.get(name) == new.get(name):
            continue
        if name.startswith("code."):
            raise UsageError(
                f"{directory} was tuned with other code for its "
                f"{name.removeprefix('code.')}, so new trials would not be comparable. "
                "Restore that code, or choose another --out."
            )
        raise make_conflict_error(directory, name, old.get(name), new.get(name))


def _flatten_tables(definition: Mapping[str, Any]) -> dict[str, Any]:
    flattened = {}
    for name, value in definition.items():
        if isinstance(value, Mapping):
            flattened |= {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            flattened[name] = value
    return flattened
