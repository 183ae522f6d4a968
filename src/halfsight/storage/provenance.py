"""Records what a run is trained on, and compares a later task or code with that."""

import itertools
import json
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from halfsight.core.layout import ObservationField, ObservationLayout
from halfsight.errors import UsageError
from halfsight.storage.code_identity import CodeIdentity
from halfsight.storage.run_directory import Run
from halfsight.utils.files import read_text, write_text

Identities = Mapping[str, CodeIdentity]
"""By role: "task", or that of a plug-in."""


def record_provenance(run: Run, task: Any, identities: Identities) -> None:
    """Record them in a run that has not begun. Otherwise, compare with its record."""
    if not run.has_started:
        write_text(run.layout_file, json.dumps(task.observation_layout) + "\n")
        tables = {role: x.to_table(run.path) for role, x in identities.items()}
    else:
        check_layout(run, task)
        tables = run.code
        for role in warn_of_changed_code(run, identities):
            # The run now matches neither version, so no report pools it with them.
            suffix = f"+{identities[role].hash}"
            tables[role]["hash"] = (
                str(tables[role].get("hash")).removesuffix(suffix) + suffix
            )
    if tables:
        run.amend_config({"code": tables})


def find_changed_code(run: Run, identities: Identities) -> list[str]:
    """Return the roles whose code is not what all of the run was trained with."""
    tables = run.code if run.has_started else {}
    return [
        role
        for role, identity in identities.items()
        if role in tables and not identity.matches(tables[role])
    ]


def warn_of_changed_code(run: Run, identities: Identities) -> list[str]:
    """Log a warning for each role that `find_changed_code` returns, and return them."""
    for role in (roles := find_changed_code(run, identities)):
        identity, table = identities[role], run.code[role]
        cause = f"{identity.file or identity.name} has changed"
        if identity.hash == table.get("hash"):
            cause = f"it had ({table.get('arguments', '')}), not ({identity.arguments})"
        logging.getLogger("halfsight").warning(
            "%s was trained with another version of its %s: %s.", run.path, role, cause
        )
    return roles


def read_layout(run: Run) -> ObservationLayout | None:
    if not run.layout_file.exists():
        return None
    try:
        return TypeAdapter(ObservationLayout).validate_json(read_text(run.layout_file))
    except ValueError:
        raise UsageError(f"{run.layout_file} is not an observation layout.") from None


def check_layout(run: Run, task: Any) -> None:
    """Refuse a task whose observation fields are not those that `run` recorded."""
    expected, actual = read_layout(run), task.observation_layout
    if expected is not None and (difference := _find_difference(expected, actual)):
        raise UsageError(
            f"{run.path} was trained on another observation layout: {difference}."
        )


def _find_difference(
    expected: ObservationLayout, actual: ObservationLayout
) -> str | None:
    """An agent may be renamed, but may not take another agent's index."""
    if len(expected) != len(actual):
        return f"it had {len(expected)} agents, and this task has {len(actual)}"
    for index, (expected_name, name) in enumerate(zip(expected, actual, strict=True)):
        if name != expected_name and name in expected:
            return f"agent {index} was {expected_name}, and in this task is {name}"
        for old, new in itertools.zip_longest(expected[expected_name], actual[name]):
            if old != new:
                return (
                    f"{name} had {_describe_field(old)} where this task has "
                    f"{_describe_field(new)}"
                )
    return None


def _describe_field(field: ObservationField | None) -> str:
    if field is None:
        return "no field"
    title = f"the field {field.name}" if field.name else "an observation"
    return f"{title} ({field.encoding}, shape {field.shape})"
