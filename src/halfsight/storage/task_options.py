"""Which of a run's recorded task options apply to a task that is given later."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfsight.storage.code_identity import unwrap_task
from halfsight.tasks.adapters.settings import FactorySettings
from halfsight.tasks.registry import (
    CUSTOM,
    FACTORY,
    get_full_name,
    get_settings_class,
    is_task_source,
)


def strip_directory(reference: str) -> str:
    """Return FILE or FILE.py:NAME without its directory, which may have moved."""
    is_file = ".py:" in reference or Path(reference).is_absolute()
    return Path(reference).name if is_file else reference


def is_same_task(recorded_name: str, source: Any) -> bool:
    """Return whether `source` has the recorded name, apart from its directory."""
    if not is_task_source(source):
        return False
    family, _, member = get_full_name(source).partition("/")
    recorded_family, _, recorded_member = recorded_name.partition("/")
    return family == recorded_family and (
        strip_directory(member) == strip_directory(recorded_member)
    )


def is_same_factory(recorded_name: str, source: Any) -> bool:
    """Return whether `source` is the recorded task, given by name or as an object."""
    if isinstance(source, str):
        name = source.rpartition(":")[2]
        is_same_object = recorded_name in (CUSTOM + name, FACTORY + name)
        return is_same_object or is_same_task(recorded_name, source)
    module, _, name = recorded_name.partition("/")[2].rpartition(":")
    definition = unwrap_task(source)[0]
    return (
        getattr(definition, "__name__", None) == name.rpartition("/")[2]
        or getattr(sys.modules.get(module), name, None) is definition
    )


def select_task_options(
    recorded_name: str, options: Mapping[str, Any], source: Any
) -> dict[str, Any]:
    """Return the recorded `options` that apply to `source`.

    Another external task takes only the adapter's options, which define the scores.
    """
    if not is_task_source(source):
        return {}
    if is_same_task(recorded_name, source):
        return dict(options)
    recorded_class = get_settings_class(recorded_name)
    settings_class = get_settings_class(get_full_name(source))
    if not all(
        issubclass(x, FactorySettings) for x in (recorded_class, settings_class)
    ):
        return {}
    names = recorded_class.model_fields.keys() & settings_class.model_fields.keys()
    if is_same_factory(recorded_name, source):
        names |= options.keys() - recorded_class.model_fields.keys()
    if options.get("team_reward") == "auto":
        names.discard("team_reward")
    return {name: value for name, value in options.items() if name in names}
