"""Makes JaxMARL's registered environments, with maps and layouts selected by name."""

import io
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any
from unittest import mock

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.utils.imports import import_extra


def import_jaxmarl() -> ModuleType:
    """Import JaxMARL, and suppress its output."""
    # Its import prints, and resets `sys.stdout` and `sys.stderr` to the originals.
    sink = io.StringIO()
    with mock.patch.multiple(sys, stdout=sink, __stdout__=sink, stderr=sys.stderr):
        return import_extra("jaxmarl", "jaxmarl", "A JaxMARL environment")


def make_registered_env(name: str, /, **options: Any) -> Any:
    """Call `jaxmarl.make`, with a SMAX map or an Overcooked layout given by name.

    Raises:
        UsageError: If a name is unknown, or JaxMARL rejects `options`.
    """
    library = import_jaxmarl()
    from jaxmarl.environments import overcooked_layouts, overcooked_v2_layouts
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

    if name not in library.registered_envs:
        raise make_unknown_name_error(
            "JaxMARL environment", name, library.registered_envs
        )
    if name == "LearnedPolicyEnemySMAX":
        raise UsageError(
            f"{name} needs the enemy's policy and params, which cannot be options. "
            "Make it in a factory, and select that as jaxmarl/FILE.py:FACTORY."
        )
    if name.endswith("SMAX") and "scenario" in options:
        scenario = options["scenario"]
        options["scenario"] = _resolve_name("SMAX map", scenario, MAP_NAME_TO_SCENARIO)
    if name.startswith("overcooked") and "layout" in options:
        layouts = overcooked_layouts if name == "overcooked" else overcooked_v2_layouts
        options["layout"] = _resolve_name(f"{name} layout", options["layout"], layouts)
    try:
        return library.make(name, **options)
    except (ImportError, ValueError, AssertionError) as error:
        raise UsageError(f"JaxMARL cannot make {name}: {error}") from error


def _resolve_name(category: str, name: Any, table: Mapping[str, Any]) -> Any:
    if str(name) not in table:
        raise make_unknown_name_error(category, str(name), table)
    return table[name]
