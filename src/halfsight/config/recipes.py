"""Tuned settings for each method and task, read from the package's TOML files."""

import functools
import tomllib
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from halfsight.methods.registry import find_method
from halfsight.utils.plugin_options import get_option_fields
from halfsight.utils.plugins import Plugin

_SELECTORS = ("methods", "families", "tasks", "min_agents")


@functools.cache
def _load_entries() -> list[dict[str, Any]]:
    files = resources.files("halfsight").joinpath("recipes").iterdir()
    return [
        entry
        for file in sorted(files, key=lambda file: file.name)
        for entry in tomllib.loads(file.read_text(encoding="utf-8"))["recipe"]
    ]


def list_recipe_layers(method: str, task: str, agents: int = 0) -> list[dict[str, Any]]:
    """Return the entries for `method` on `task`, from general to specific.

    `agents` is the task's setting of that name, if it has one.
    """
    entry = find_method(method)
    layers = [
        {name: value for name, value in recipe.items() if name not in _SELECTORS}
        for recipe in _load_entries()
        if method in recipe.get("methods", [method])
        and entry.family in recipe.get("families", [entry.family])
        and agents >= recipe.get("min_agents", 0)
        and any(fnmatchcase(task, pattern) for pattern in recipe["tasks"])
    ]
    if not isinstance(method, Plugin):
        return layers
    # A custom method takes its family's values of the settings common to all methods.
    names = entry.settings.model_fields.keys() - get_option_fields(method.cls).keys()
    return [
        layer
        | {"method": {k: x for k, x in layer.get("method", {}).items() if k in names}}
        for layer in layers
    ]
