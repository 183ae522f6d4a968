"""Finds and reads the results under a list of paths."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from halfsight.errors import UsageError
from halfsight.reports.duplicates import remove_duplicates
from halfsight.reports.output_directory import RESULTS_FILE, find_report_files
from halfsight.reports.readers.json_values import PARSE_ERRORS, format_read_error
from halfsight.reports.readers.marl_eval import read_marl_eval
from halfsight.reports.readers.native import read_run
from halfsight.reports.readers.sacred import read_sacred
from halfsight.reports.readers.win_rates import normalise_win_rates
from halfsight.reports.records import ReadResult
from halfsight.utils.files import PathLike

Reader = Callable[[Path, str], ReadResult]
"""Takes a file or directory, and the name by which the report shows it."""
_SACRED_FILES = {"info.json", "metrics.json", "run.json"}
_IGNORED_FILES = {"slurm-jobs.json", "layout.json"}


def read_results(paths: Iterable[PathLike]) -> ReadResult:
    """Read the results under `paths`, without duplicates.

    Args:
        paths: Files, and directories to search recursively.

    Returns:
        The records, named relative to the common parent directory of `paths`.

    Raises:
        UsageError: If `paths` is empty, or a path is missing or has no readable result.
    """
    paths = [Path(path).expanduser() for path in paths]
    if not paths:
        raise UsageError("A report needs at least one path.")
    root = Path(os.path.commonpath([path.resolve().parent for path in paths]))
    results: dict[Path, ReadResult] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist.")
        sources = find_sources(path)
        for source, read in sources.items():
            if source.resolve() not in results:
                results[source.resolve()] = _read_source(read, source, root)
        path_results = [results[source.resolve()] for source in sources]
        if not any(result.records for result in path_results):
            messages = [
                line for result in path_results for line in result.skipped_messages
            ]
            raise UsageError(
                "\n".join(messages[:10])
                or f"{path} contains no runs, sacred directories or marl-eval JSON."
            )
    records = [record for result in results.values() for record in result.records]
    records, duplicate_messages = remove_duplicates(normalise_win_rates(records))
    skipped_messages = [
        line for result in results.values() for line in result.skipped_messages
    ]
    return ReadResult(records, skipped_messages + duplicate_messages)


def find_sources(path: Path) -> dict[Path, Reader]:
    """Return the reader of each result under `path`.

    An earlier report's results.json repeats its inputs, so it is included only if
    `path` is that file, or is its directory and has no other result.
    """
    path = path.resolve()
    if path.is_file():
        return {path: read_marl_eval}
    sources = dict(_walk_sources(path))
    if not sources and (path / RESULTS_FILE).is_file():
        return {path / RESULTS_FILE: read_marl_eval}
    return sources


def _read_source(read: Reader, source: Path, root: Path) -> ReadResult:
    name = source.relative_to(root).as_posix()
    try:
        return read(source, name)
    except PARSE_ERRORS as error:
        return ReadResult(
            [], [format_read_error(name, error).replace(str(source), name)]
        )


def _walk_sources(path: Path) -> Iterator[tuple[Path, Reader]]:
    visited = set()
    for name, subdirectories, files in os.walk(path, followlinks=True):
        directory = Path(name)
        subdirectories[:] = sorted(x for x in subdirectories if not x.startswith("."))
        if directory.resolve() in visited:
            subdirectories.clear()
        elif _is_native_run(directory, files):
            yield directory, read_run
        elif "config.json" in files and _SACRED_FILES.intersection(files):
            yield directory, read_sacred
        else:
            outputs = find_report_files(directory) if RESULTS_FILE in files else set()
            for file in sorted({*files} - _IGNORED_FILES - outputs):
                if file.lower().endswith(".json") and not file.startswith("."):
                    yield directory / file, read_marl_eval
        visited.add(directory.resolve())


def _is_native_run(directory: Path, files: list[str]) -> bool:
    has_run_files = "metrics.jsonl" in files or "layout.json" in files
    return "config.toml" in files and (
        has_run_files or directory.name.startswith("seed-")
    )
