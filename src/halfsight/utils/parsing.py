"""Parsing with a limit on nesting, since later code walks the result recursively."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any

_MAX_DEPTH = 32


def parse_with_depth_limit(parse: Callable[[str], Any], text: str) -> Any:
    """Return `parse(text)`. Raise ValueError if its containers nest too deeply."""
    error = ValueError(f"lists and tables are nested more than {_MAX_DEPTH} deep")
    try:
        document = parse(text)
    except RecursionError:
        raise error from None
    containers = [[document]]
    for _ in range(_MAX_DEPTH + 1):
        containers = [
            child.values() if isinstance(child, dict) else child
            for container in containers
            for child in container
            if isinstance(child, dict | list | tuple)
        ]
    if containers:
        raise error
    return document


def parse_literal(text: str) -> Any:
    """Parse a command-line value as a Python literal, or else keep it as a string."""
    literal = text.title() if text.lower() in ("true", "false", "none") else text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return parse_with_depth_limit(ast.literal_eval, literal)
    return str(text)
