"""The content hash of a user's file, with the local modules that it imports."""

import ast
import contextlib
import hashlib
import itertools
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_HASH_LENGTH = 16


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]


def is_installed(path: Path) -> bool:
    """Return whether `path` is in the standard library or in site-packages."""
    roots = (sysconfig.get_path("stdlib"), site.getusersitepackages())
    return any(map(path.is_relative_to, (*roots, *site.getsitepackages())))


def hash_file(path: Path) -> str:
    """Hash a file and the local modules that it imports, ignoring line endings."""
    contents: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (file := pending.pop(0)) not in contents:
            contents[file] = b"\n".join(file.read_bytes().splitlines())
            if file.suffix == ".py" and not is_installed(file):
                pending += _find_local_imports(file, contents[file])
    return hash_bytes(b"\0".join(contents.values()))


def _find_local_imports(file: Path, source: bytes) -> Iterator[Path]:
    """Yield the imported modules that are beside `file` or its top-level package."""
    packages = itertools.takewhile(lambda d: (d / "__init__.py").exists(), file.parents)
    top_level = file.parents[len(list(packages))]
    nodes = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(source))
    for node in nodes:
        roots = [file.parent, top_level]
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            roots = file.parents[node.level - 1 : node.level] if node.level else roots
            module = node.module or ""
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        else:
            continue
        for root, name in itertools.product(roots, filter(None, names)):
            stem = root.joinpath(*name.split("."))
            candidates = (stem.parent / f"{stem.name}.py", stem / "__init__.py")
            yield from filter(Path.is_file, candidates)
