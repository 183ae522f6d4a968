"""Errors that name the method of a plug-in, and what it should have returned."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from halfsight.errors import TrainingError, UsageError
from halfsight.utils.file_hash import is_installed

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_MESSAGE_LINES = 3


@contextlib.contextmanager
def attribute_errors(method_name: str) -> Iterator[None]:
    """Re-raise an exception as a `UsageError` with `method_name` and the line."""
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines()[:_MAX_MESSAGE_LINES]
        locations = [
            f"\n  {frame.filename}, line {frame.lineno}: {frame.line}"
            for frame in traceback.extract_tb(error.__traceback__)
            if _is_user_file(Path(frame.filename))
        ]
        raise UsageError(
            f"{method_name} raised {type(error).__name__}: {' '.join(lines)}"
            + "".join(locations[-1:])
        ) from error


def describe_arrays(tree: Any) -> str:
    """Return `tree` with each array as its dtype and shape, such as `float32[3, 8]`."""

    def describe_leaf(leaf: Any) -> str:
        if hasattr(leaf, "dtype"):
            return f"{leaf.dtype}{list(leaf.shape)}"
        return type(leaf).__name__

    return str(jax.tree.map(describe_leaf, tree)).replace("'", "")


def check_arrays(method_name: str, name: str, actual: Any, *expected: Any) -> None:
    """Check that `actual` has the structure, shapes and dtypes of one of `expected`.

    Raises:
        UsageError: If not. It says that `method_name` returned the wrong `name`.
    """
    options = [describe_arrays(option) for option in expected]
    if (description := describe_arrays(actual)) not in options:
        raise UsageError(
            f"{method_name} must return {name} as {' or '.join(options)}, not "
            f"{description}."
        )


def check_tuple(method_name: str, actual: Any, *names: str) -> None:
    """Raise `UsageError` unless `actual` is a tuple with one element for each name."""
    if not (isinstance(actual, tuple) and len(actual) == len(names)):
        raise UsageError(
            f"{method_name} must return ({', '.join(names)}), not "
            f"{describe_arrays(actual)}."
        )


def _is_user_file(path: Path) -> bool:
    is_library = is_installed(path) or path.is_relative_to(_PACKAGE_DIRECTORY)
    return not is_library and path.is_file()
