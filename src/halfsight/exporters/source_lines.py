"""Finds the source line from which a jaxpr equation was traced."""

import contextlib
import linecache
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox
import jax
import jaxtyping

_EXPORTER, _STANDARD_LIBRARY = Path(__file__).parent, Path(contextlib.__file__).parent
_JAX, _EQUINOX, _JAXTYPING = (
    Path(module.__path__[0]) for module in (jax, equinox, jaxtyping)
)


def find_user_line(equation: Any) -> str:
    """Return `FILE:LINE: CODE` of the innermost caller in user code, if any."""
    libraries = (_EQUINOX, _JAXTYPING, _EXPORTER.parent)
    for path, number in _iterate_callers(equation):
        if not any(map(path.is_relative_to, libraries)):
            code = linecache.getline(str(path), number).strip()
            return f"{path}:{number}: {code}".removesuffix(": ")
    return ""


def is_called_by_equinox(equation: Any) -> bool:
    """Return whether the innermost caller outside JAX is Equinox."""
    caller = next(_iterate_callers(equation), None)
    return caller is not None and caller[0].is_relative_to(_EQUINOX)


def _iterate_callers(equation: Any) -> Iterator[tuple[Path, int]]:
    """Yield the file and line of each traced frame outside JAX, innermost first."""
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        path = Path(frame.file_name)
        if path.is_relative_to(_EXPORTER):
            return
        is_generated = frame.file_name.startswith(("<@", "<frozen"))
        is_internal = path.is_relative_to(_JAX) or path.parent == _STANDARD_LIBRARY
        if not is_generated and not is_internal:
            yield path, frame.line_num
