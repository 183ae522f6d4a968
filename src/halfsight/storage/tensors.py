"""Pytrees in safetensors files, which hold arrays and text but nothing executable.

Each tensor's key is its path in the pytree.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from halfsight.errors import TrainingError, UsageError
from halfsight.storage.formats import FORMAT, check_format
from halfsight.utils.files import atomic_write

Tree = TypeVar("Tree")
Arrays = dict[str, np.ndarray]


class CorruptFileError(UsageError):
    """A file whose bytes are not those that were written."""


class TensorFile(NamedTuple):
    """The contents of a file, as stored."""

    arrays: Arrays
    metadata: dict[str, str]
    format: int


def save(
    path: Path, tree: Any, metadata: Mapping[str, str], previous: Path | None = None
) -> None:
    """Write `tree` atomically. An existing file is moved to `previous`, if given."""
    # safetensors writes the raw buffer, which scrambles any other order than C's.
    arrays = {
        key: np.asarray(leaf, order="C") for key, leaf in flatten_by_key(tree).items()
    }
    checksum = _compute_checksum(arrays)
    metadata = {"format": str(FORMAT), "checksum": checksum, **metadata}
    with atomic_write(path, previous) as temporary_path:
        # safetensors makes files that only their owner can read, whatever the umask.
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            raise TrainingError(f"Cannot write {path}: {error}") from None
        temporary_path.chmod(mode)
        _sort_metadata(temporary_path)


def load(path: Path) -> TensorFile:
    """Read a file of any known format, and verify its checksum."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Has the run had an evaluation yet?")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            file_format = check_format(metadata.get("format"), path)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise CorruptFileError(f"{path} is corrupt or unreadable: {error}.") from None
    has_checksum = file_format > 1 or "checksum" in metadata
    if has_checksum and metadata.get("checksum") != _compute_checksum(arrays):
        raise CorruptFileError(f"{path} is corrupt: its checksum does not match.")
    return TensorFile(arrays, metadata, file_format)


def fill(shapes: Tree, arrays: Mapping[str, np.ndarray], source: Path) -> Tree:
    """Return a pytree like `shapes` whose leaves are the `arrays` of `source`."""
    expected_leaves = flatten_by_key(shapes)
    for key, leaf in expected_leaves.items():
        array = arrays.get(key)
        if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise UsageError(
                f"{source} is corrupt or does not fit its settings: "
                f"{key} should be {leaf.dtype} of shape {leaf.shape}."
            )
    if unused_keys := sorted(arrays.keys() - expected_leaves.keys()):
        raise UsageError(
            f"{source} is corrupt or does not fit its settings: the network does not "
            f"use {len(unused_keys):,} of its tensors, such as {unused_keys[0]!r}."
        )
    return jax.tree.structure(shapes).unflatten(arrays[key] for key in expected_leaves)


def flatten_by_key(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` by tensor key, in leaf order."""
    return {format_key(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def format_key(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for key in sorted(arrays):
        digest.update(key.encode())
        digest.update(arrays[key].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _sort_metadata(path: Path) -> None:
    """safetensors shuffles the metadata, but equal policies should be equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        file.seek(8)
        file.write(text.encode().ljust(size))
