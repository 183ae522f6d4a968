"""Labels user-defined code. Labels are equal exactly when the code is the same."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from halfsight.reports.records import CodeInfo, Record
from halfsight.utils.plugins import METHOD_ROLE

_MIN_HASH_LENGTH = 7
# A whole value, a quoted string, or the value of `key=`.
_ABSOLUTE_PATH = re.compile(r"""^/.+|(?<=['"])/[^'"]+|(?<==)/[^\s,)]+""")


class _Identity(NamedTuple):
    short_name: str
    name: str
    hash: str
    arguments: str
    reference: str
    """Empty if there is a hash, which does not change when the project moves."""
    is_recorded: bool


def label_code(records: Sequence[Record]) -> list[Record]:
    """Replace each record's task name and plug-in references by the code's labels."""
    task_codes = defaultdict(list)
    for record in records:
        task_codes[record.environment] += filter(None, [record.task_code])
    task_labels = {key: _get_labels(codes) for key, codes in task_codes.items()}
    roles = {role for record in records for role in record.plugin_codes}
    plugin_labels = {role: _get_plugin_labels(records, role) for role in roles}
    labelled = []
    for record in records:
        task = record.task
        if record.task_code:
            task = task_labels[record.environment][record.task_code]
        labels = {
            role: plugin_labels[role][code]
            for role, code in record.plugin_codes.items()
        }
        method = labels.pop(METHOD_ROLE, record.method)
        settings = {**record.method_settings, **labels}
        labelled.append(
            dataclasses.replace(
                record, task=task, method=method, method_settings=settings
            )
        )
    return labelled


def _get_plugin_labels(records: Sequence[Record], role: str) -> dict[CodeInfo, str]:
    """Label the plug-ins of one role, apart from each other and from built-in names."""
    codes = [r.plugin_codes[role] for r in records if role in r.plugin_codes]
    builtin_names = [
        record.method if role == METHOD_ROLE else record.method_settings.get(role)
        for record in records
        if role not in record.plugin_codes
    ]
    return {
        code: label + "[plug-in]" * (label in builtin_names)
        for code, label in _get_labels(codes).items()
    }


def shorten_paths(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to a copy with its absolute paths cut to distinct suffixes."""
    texts = set(texts)
    suffixes = _get_suffixes({x for t in texts for x in _ABSOLUTE_PATH.findall(t)})
    return {t: _ABSOLUTE_PATH.sub(lambda x: suffixes[x[0]], t) for t in texts}


def _get_suffixes(paths: Collection[str]) -> dict[str, str]:
    """Map each absolute path to its shortest suffix that no other path has."""
    parts = {path: PurePosixPath(path).parts[1:] for path in paths}
    suffixes = {}
    for path, path_parts in parts.items():
        other_parts = set(parts.values()) - {path_parts}
        length = 1
        while length < len(path_parts) and any(
            x[-length:] == path_parts[-length:] for x in other_parts
        ):
            length += 1
        suffixes[path] = "/".join(path_parts[-length:])
    return suffixes


def _get_identity(code: CodeInfo) -> _Identity:
    reference = "" if code.hash else code.reference
    fields = (code.short_name, code.name, code.hash, code.arguments)
    return _Identity(*fields, reference, code.is_recorded)


def _resolve_identities(codes: Collection[CodeInfo]) -> dict[CodeInfo, _Identity]:
    """Give unrecorded code the identity of recorded code, if exactly one matches.

    A match has the same reference or, after a move, is a seed of the same experiment.
    """
    identities = {code: _get_identity(code) for code in codes}
    recorded = [code for code in identities if code.is_recorded]
    unrecorded = defaultdict(list)
    for code in identities.keys() - recorded:
        unrecorded[code.reference].append(code)
    for reference, unrecorded_codes in unrecorded.items():
        experiments = {(x.experiment_directory, x.short_name) for x in unrecorded_codes}
        matches = {
            identities[code]
            for code in recorded
            if code.reference == reference
            or (code.experiment_directory, code.short_name) in experiments
        }
        if len(matches) == 1:
            identities |= dict.fromkeys(unrecorded_codes, *matches)
    return identities


def _get_labels(codes: Collection[CodeInfo]) -> dict[CodeInfo, str]:
    identities = _resolve_identities(codes)
    files: dict[str, dict[_Identity, str]] = defaultdict(dict)
    for code in sorted(identities):
        files[code.short_name].setdefault(identities[code], code.file)
    labels = {}
    for same_name_files in files.values():
        labels |= _disambiguate_labels(same_name_files)
    return {code: labels[identity] for code, identity in identities.items()}


def _disambiguate_labels(files: Mapping[_Identity, str]) -> dict[_Identity, str]:
    """Label code of one short name by file, name, arguments and hash, as needed."""
    suffixes = _get_suffixes(set(files.values()) - {""})
    arguments = shorten_paths(identity.arguments for identity in files)
    references = shorten_paths(identity.reference for identity in files)
    hashes = {identity: identity.hash.rpartition(":")[2] for identity in files}
    digests, hash_length = set(hashes.values()), _MIN_HASH_LENGTH
    while len({digest[:hash_length] for digest in digests}) < len(digests):
        hash_length += 1
    labels, qualifiers = {}, {}
    for identity, file in files.items():
        label, suffix = identity.short_name, suffixes.get(file, "")
        file_name = PurePosixPath(file).name
        # A plug-in, or a task passed as an object, has no file name in its short name.
        if file_name and label.startswith(file_name):
            label, suffix = suffix + label.removeprefix(file_name), ""
        labels[identity] = label
        qualifiers[identity] = (
            arguments[identity.arguments] if identity.is_recorded else "unrecorded",
            suffix,
            identity.name,
            hashes[identity][:hash_length],
            references[identity.reference],
        )
    for column in zip(*qualifiers.values(), strict=True):
        values = dict(zip(files, column, strict=True))
        values_by_label = defaultdict(set)
        for identity, value in values.items():
            values_by_label[labels[identity]].add(value)
        for identity, value in values.items():
            if value and len(values_by_label[labels[identity]]) > 1:
                labels[identity] += f"[{value}]"
    return labels
