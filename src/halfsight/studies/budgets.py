"""A study's budgets: named sets of seeds and step counts. It loads without JAX."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.utils.settings import (
    PositiveInt,
    Settings,
    normalise_key,
    normalise_keys,
)

_WILDCARD = "*"


def _parse_steps(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {_WILDCARD: value}
    steps_by_task = {_normalise_task_name(task): steps for task, steps in value.items()}
    if len(steps_by_task) < len(value):
        raise ValueError("a task is listed twice")
    return steps_by_task


def _normalise_task_name(task: str) -> str:
    return task.strip().casefold()


class Budget(Settings):
    """One `[budget.NAME]` table of a study."""

    seeds: list[int] | None = None
    """The seeds of every cell."""
    steps: Annotated[dict[str, PositiveInt], BeforeValidator(_parse_steps)] | None = (
        None
    )
    """Environment steps by task name. The key "*" applies to every other task."""

    def get_seed_layer(self) -> dict[str, list[int]]:
        """Return the config layer that sets `seeds`. It is empty if there are none."""
        return {} if self.seeds is None else {"seeds": self.seeds}

    def get_steps_layer(self, task: str) -> dict[str, int]:
        """Return the config layer that sets `steps` for `task`.

        Raises:
            UsageError: If `steps` has an entry for neither `task` nor "*".
        """
        if self.steps is None:
            return {}
        steps = self.steps.get(_normalise_task_name(task), self.steps.get(_WILDCARD))
        if steps is None:
            raise UsageError(
                f'The budget sets no steps for "{task}". Add that task, or "*", to its '
                "steps table."
            )
        return {"steps": steps}

    def check_tasks(self, tasks: Collection[str]) -> None:
        """Raise `UsageError` if `steps` names a task that is not in `tasks`."""
        known_names = {*map(_normalise_task_name, tasks), _WILDCARD}
        for name in set(self.steps or ()) - known_names:
            raise make_unknown_name_error("task in a budget", name, tasks)


def select_budget(tables: Mapping[str, Any], name: str | None) -> Budget:
    """Validate all of a study's budgets, and return one.

    Args:
        tables: The study's `[budget.NAME]` tables, by name.
        name: The budget to return. None selects the first, or an empty budget if
            there is none.

    Raises:
        UsageError: If a table is invalid or `name` is unknown.
    """
    budgets = {}
    for key, table in normalise_keys(tables).items():
        if not isinstance(table, Mapping):
            raise UsageError(
                f"budget.{key} must be a table. Each budget needs a header with its "
                "name, such as [budget.quick]."
            )
        budgets[key] = Budget.parse(normalise_keys(table), f"budget.{key}")
    if name is None:
        return next(iter(budgets.values()), Budget())
    if (key := normalise_key(name)) not in budgets:
        raise make_unknown_name_error("budget", name, budgets)
    return budgets[key]
