"""File reading with clear errors, and atomic writes."""

import contextlib
import json
import os
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from halfsight.errors import UsageError
from halfsight.utils.parsing import parse_with_depth_limit

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: PathLike) -> dict[str, Any]:
    return _read_document(path, tomllib.loads, "TOML")


def read_json(path: PathLike) -> Any:
    return _read_document(path, json.loads, "JSON")


def _read_document(path: PathLike, parse: Callable[[str], Any], language: str) -> Any:
    text = read_text(path)
    try:
        return parse_with_depth_limit(parse, text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid {language}: {error}.") from None


@contextlib.contextmanager
def atomic_write(path: Path, previous: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path. On success, fsync it and rename it to `path`.

    On error it is deleted. If `previous` is given, an existing `path` is moved there.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with _attach_filename(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if previous and path.exists():
                path.replace(previous)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def append_line(path: Path, line: str) -> None:
    with _attach_filename(path), path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(line + "\n")
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def prepare_output_file(out: PathLike, suffix: str) -> Path:
    """Check that `out` ends in `suffix`, create its directory, and return its path."""
    path = Path(out).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise UsageError(f"--out must name a file that ends in {suffix}, not {out}.")
    make_directory(path.parent)
    return path


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create {path}: {error.strerror}. Choose another --out."
        ) from None


@contextlib.contextmanager
def _attach_filename(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError`: one raised by a write has no filename."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise
