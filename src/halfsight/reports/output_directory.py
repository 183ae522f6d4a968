"""Writes a report's files, replacing only those that an earlier report wrote."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from halfsight.errors import UsageError
from halfsight.reports.readers.json_values import PARSE_ERRORS, read_json
from halfsight.reports.readers.marl_eval import iterate_runs
from halfsight.utils.files import atomic_write, make_directory, read_text, write_text

HTML_FILE = "index.html"
RESULTS_FILE = "results.json"
MANIFEST_FILE = ".halfsight-report"
"""One line for each file that was written: its SHA-256, two spaces and its name."""
_HTML_SIGNATURE = b"<footer><p>Made by Halfsight "
_TABLE_PREFIXES = {
    "summary.csv": b"task,method,runs,metric,mean,iqm,low,high",
    "differences.csv": b"task,method,against,metric,over,difference,low,high",
    "curves.csv": b"task,method,run,metric,step,seconds,value",
    "summary.md": b"| Task | Method | Runs |",
    "summary.tex": b"% Means over runs, with 95% intervals.",
}


def write_report_files(
    directory: Path, files: Mapping[str, bytes], inputs: Collection[Path]
) -> None:
    """Write `files`, and delete the stale outputs of an earlier report.

    Args:
        directory: The output directory, which is created if necessary.
        files: The content of each file, by name.
        inputs: The report's sources, which are never replaced or deleted.

    Raises:
        UsageError: If a file exists and is not an earlier report's unmodified output.
            Nothing is changed in that case.
    """
    input_paths = {path.resolve() for path in inputs}
    replaceable = {
        name
        for name in find_report_files(directory)
        if (directory / name).resolve() not in input_paths
    }
    conflicts = [
        name for name in files.keys() - replaceable if os.path.lexists(directory / name)
    ]
    if conflicts:
        raise UsageError(
            f"The report would replace {', '.join(sorted(conflicts))} in {directory}. "
            "It replaces only an earlier report's unmodified output, and never its own "
            "input. Nothing was written: choose another --out, or move the files."
        )
    make_directory(directory)
    entries = [_format_entry(name, content) for name, content in files.items()]
    # List both versions first, so that an interrupted report can be rerun.
    old_entries = [_format_entry(x, (directory / x).read_bytes()) for x in replaceable]
    write_text(directory / MANIFEST_FILE, "\n".join([*old_entries, *entries, ""]))
    for name, content in files.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    for name in replaceable - files.keys():
        (directory / name).unlink()
    write_text(directory / MANIFEST_FILE, "\n".join([*entries, ""]))


def find_report_files(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that a report wrote."""
    files = {path.name: path for path in directory.glob("*") if path.is_file()}
    if MANIFEST_FILE not in files:
        return _find_by_signature(files)
    entries = set(read_text(files[MANIFEST_FILE]).splitlines())
    names = {entry.partition("  ")[2] for entry in entries} & files.keys()
    return {x for x in names if _format_entry(x, files[x].read_bytes()) in entries}


def _format_entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def _find_by_signature(files: Mapping[str, Path]) -> set[str]:
    """Recognise a report that has no manifest, such as one from Halfsight 0.1.0."""
    html = files[HTML_FILE].read_bytes() if HTML_FILE in files else b""
    if _HTML_SIGNATURE not in html:
        return set()
    names = {HTML_FILE}
    for stem in re.findall(rb'<span class="file">([a-z0-9-]+)\.pdf</span>', html):
        names |= {f"{stem.decode()}.pdf", f"{stem.decode()}.png"}
    for name, prefix in _TABLE_PREFIXES.items():
        if name in files and files[name].read_bytes().startswith(prefix):
            names.add(name)
    if RESULTS_FILE in files and _is_exported_json(files[RESULTS_FILE]):
        names.add(RESULTS_FILE)
    return names & files.keys()


def _is_exported_json(path: Path) -> bool:
    """A report's export is a single line, and names its runs `run_N`."""
    try:
        run_names = [keys[-1] for keys, _ in iterate_runs(read_json(path))]
    except PARSE_ERRORS:
        return False
    is_numbered = all(re.fullmatch(r"run_\d+", name) for name in run_names)
    return is_numbered and b"\n" not in path.read_bytes()
