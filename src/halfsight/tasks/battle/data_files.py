"""Loads the TOML files of unit types, layouts and maps."""

import functools
import importlib.resources
import tomllib
from typing import Any

Number = int | float
"""A TOML number, which is an `int` if it is written without a decimal point."""


@functools.cache
def load_table(name: str) -> dict[str, dict[str, Any]]:
    """Return the entries of `data/{name}.toml`. The result is cached and shared."""
    file = importlib.resources.files("halfsight.tasks.battle") / "data" / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))
