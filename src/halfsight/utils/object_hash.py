"""Hashes and short descriptions of the classes, functions and values of a user."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from halfsight.utils.file_hash import hash_bytes, is_installed

_MAX_DESCRIPTION_LENGTH = 60
# Other strings may be paths or credentials, so only their hash is recorded.
_PLAIN_STRING = re.compile(r"[\w.-]{0,12}")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_source_file(definition: Any) -> Path | None:
    with contextlib.suppress(TypeError, OSError):
        if (path := Path(inspect.getfile(definition)).resolve()).is_file():
            return path
    return None


def hash_definition(definition: Any) -> str:
    """Hash a class or function, with the user's definitions and globals that it uses.

    The rest of its file is left out: that is often the script that sets the seed.
    """
    return hash_bytes(_Describer().describe(definition).encode())


def describe_arguments(arguments: Mapping[str, Any]) -> str:
    """Return text such as `size=9, grid=#3f2a...`, which differs if a value does."""
    describer = _Describer()
    return ", ".join(f"{name}={describer.describe(x)}" for name, x in arguments.items())


class _Describer:
    """Gives equal text for equal values, in any process. Long text is hashed."""

    def __init__(self) -> None:
        # Holding each value keeps its id from being reused.
        self._descriptions: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        if id(value) not in self._descriptions:
            self._descriptions[id(value)] = value, "..."
            text = self._describe_in_full(value)
            if len(text) > _MAX_DESCRIPTION_LENGTH:
                text = f"#{hash_bytes(text.encode())}"
            self._descriptions[id(value)] = value, text
        return self._descriptions[id(value)][1]

    def _describe_in_full(self, value: Any) -> str:
        match value:
            case None | numbers.Number() | enum.Enum() | range():
                return str(value)
            case str() if _PLAIN_STRING.fullmatch(value):
                return value
            case str() | bytes() | PurePath():
                return f"#{hash_bytes(repr(value).encode())}"
            case Mapping():
                items = (map(self.describe, item) for item in value.items())
                return f"{{{', '.join(sorted(map(': '.join, items)))}}}"
            case set() | frozenset():
                return f"{{{', '.join(sorted(map(self.describe, value)))}}}"
            case list() | tuple():
                return f"[{', '.join(map(self.describe, value))}]"
            case types.ModuleType():
                return value.__name__
            case _ if hasattr(type(value), "__array__"):
                return self._describe_array(value)
        name = getattr(value, "__name__", type(value).__name__)
        parts = list(_get_parts(value))
        return f"{name}{self.describe(parts) if parts else ''}"

    def _describe_array(self, value: Any) -> str:
        import jax
        import numpy as np

        if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        if array.size <= _MAX_DESCRIPTION_LENGTH or array.dtype == object:
            return self.describe(array.tolist())
        return f"{array.shape}#{hash_bytes(array.tobytes())}"


def _get_parts(value: Any) -> Iterator[Any]:
    """Yield what decides how `value` behaves. Other objects count by type alone."""
    match value:
        case functools.partial():
            yield from (value.func, value.args, value.keywords)
        case property():
            yield value.fget
        case types.CodeType():
            yield from (value.co_code, value.co_names, value.co_consts)
        case type() if _is_user_code(value):
            yield value.__bases__
            yield {
                name: member
                for name, member in vars(value).items()
                if inspect.isfunction(member) or not name.startswith("__")
            }
        case type():
            return
        case _ if hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        case types.FunctionType() if _is_user_code(value):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield get_closure(value)
            names = _get_names(value.__code__) & value.__globals__.keys()
            yield {name: value.__globals__[name] for name in names}
        case argparse.Namespace() | types.SimpleNamespace():
            yield vars(value)
        case _ if dataclasses.is_dataclass(value):
            yield {
                x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)
            }
        case _ if hasattr(type(value), "model_dump"):
            yield value.model_dump()


def get_closure(function: Any) -> dict[str, Any]:
    """Return the variables that `function` takes from its enclosing functions."""
    variables = {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for name, cell in cells:
        # The cell of a variable that is not yet assigned is empty.
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def _get_names(code: types.CodeType) -> set[str]:
    nested = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_get_names, nested))


def _is_user_code(definition: Any) -> bool:
    path = get_source_file(definition)
    if path is None:
        return definition.__module__ == "__main__"
    return not (is_installed(path) or path.is_relative_to(_PACKAGE_DIRECTORY))
