"""Parses JSON files and the numbers in them."""

import functools
import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfsight.utils.files import read_text
from halfsight.utils.parsing import parse_with_depth_limit

PARSE_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    KeyError,
    OverflowError,
    RecursionError,
)
"""The exceptions that a malformed result raises in a reader."""


def format_read_error(name: str, error: Exception) -> str:
    """Format the message for the source `name`, which raised one of `PARSE_ERRORS`."""
    cause = f"missing key {error}" if isinstance(error, KeyError) else str(error)
    return f"{name} was not read: {cause.rstrip('.')}."


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. Raise ValueError if it is malformed or repeats a key."""
    parse = functools.partial(json.loads, object_pairs_hook=_reject_duplicate_keys)
    try:
        content = parse_with_depth_limit(parse, read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must contain a JSON object")
    return content


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs {count} times in one object")
    return content


def parse_numbers(value: Any) -> list[float]:
    """Flatten a number, a list, or sacred's encoding of a NumPy value. Null is NaN."""
    if isinstance(value, Mapping):
        return parse_numbers(value["value"] if "value" in value else value["values"])
    if isinstance(value, list):
        return [number for item in value for number in parse_numbers(item)]
    return [math.nan if value is None else float(value)]


def parse_mean(value: Any) -> float:
    """Return the mean of `parse_numbers(value)`, or NaN if it is empty."""
    numbers = parse_numbers(value)
    return sum(numbers) / len(numbers) if numbers else math.nan
