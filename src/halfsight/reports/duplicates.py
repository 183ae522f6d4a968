"""Detects runs that were found more than once, as copies or in a merged file."""

import json
from collections.abc import Hashable, Sequence

import numpy as np

from halfsight.reports.records import ReadResult, Record

# Independent runs do not agree on this many distinct values of more than six digits.
_MIN_UNIQUE_VALUE_COUNT = 10


def remove_duplicates(records: Sequence[Record]) -> ReadResult:
    """Keep the first record of each run, with a message for each later copy."""
    originals: dict[Hashable, Record] = {}
    messages = []
    for record in records:
        original = originals.setdefault(_get_fingerprint(record), record)
        if original is not record:
            messages.append(f"{record.name} is a duplicate of {original.name}.")
    return ReadResult(list(originals.values()), messages)


def _get_fingerprint(record: Record) -> Hashable:
    """Return a key that is equal for the same experiment, seed and measurements.

    On a small task, different seeds can have equal curves. But marl-eval's
    `concatenate_json_files` renumbers seeds, so the seed is ignored if the
    measurements alone identify the run.
    """
    experiment = (
        *(record.source, record.environment, record.task, record.method),
        *(record.task_settings, record.method_settings, record.budget, record.goal),
        record.label,
        {role: (x.name, x.hash, x.arguments) for role, x in record.codes.items()},
        *(record.version, record.absolute_scores, record.failure),
    )
    curves = {metric: np.stack(curve) for metric, curve in record.curves.items()}
    values = {x for curve in curves.values() for x in curve[1:].ravel().tolist()}
    precise_count = sum(abs(x - float(f"{x:.6g}")) > 1e-12 * abs(x) for x in values)
    seed = record.short_name if record.seed is None else str(record.seed)
    is_renumberable = bool(record.writer) and precise_count >= _MIN_UNIQUE_VALUE_COUNT
    return (
        json.dumps(experiment, sort_keys=True, default=str),
        *((metric, curve.tobytes()) for metric, curve in curves.items()),
        None if is_renumberable else seed,
    )
