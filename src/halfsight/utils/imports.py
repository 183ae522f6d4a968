"""Imports of a user's code and of optional packages. It loads without JAX."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from halfsight.errors import UsageError, make_unknown_name_error


def is_import_path(text: str) -> bool:
    """Return whether `text` is SOURCE:NAME, as opposed to a built-in name."""
    return ":" in text


def resolve_import_path(import_path: str) -> str:
    """Return SOURCE:NAME with SOURCE made absolute, if it is a file."""
    source, _, name = import_path.rpartition(":")
    if not source.endswith(".py"):
        return import_path
    return f"{Path(source).expanduser().resolve()}:{name}"


def import_object(import_path: str) -> Any:
    """Return the object NAME of SOURCE:NAME. SOURCE is a module or a `.py` file."""
    source, _, name = import_path.rpartition(":")
    imported = import_source(source)
    if not hasattr(imported, name):
        public_names = [key for key in vars(imported) if not key.startswith("_")]
        raise make_unknown_name_error(f"name in {source}:", name, public_names)
    return getattr(imported, name)


def import_source(source: str) -> ModuleType:
    """Import `source`, which is a module name or the path of a `.py` file."""
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"There is no file {path}.")
        return _execute_file(path, path.read_bytes())
    if not all(part.isidentifier() for part in source.split(".")):
        raise UsageError(f"{source!r} is neither a module's name nor a .py file.")
    _append_to_sys_path(Path.cwd())
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Cannot import {source}: {error}. A file's name must end in .py."
        ) from None


def import_extra(package: str, extra: str, purpose: str) -> ModuleType:
    """Import `package`, or raise an error that says `purpose` needs the `extra`."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise UsageError(
            f'{purpose} needs the extra {extra}: pip install "halfsight[{extra}]"'
        ) from None


@functools.cache
def _execute_file(path: Path, content: bytes) -> ModuleType:
    """Execute a file once for each distinct `content`."""
    _append_to_sys_path(path.parent)
    spec: Any = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    imported = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(content, path, "exec", dont_inherit=True), vars(imported))
    return imported


def _append_to_sys_path(directory: Path) -> None:
    # It goes last, so that a file there cannot shadow an installed package.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
