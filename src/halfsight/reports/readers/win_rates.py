"""Converts win rates from marl-eval JSON, which records no unit, to fractions."""

import dataclasses
from collections.abc import Sequence

from halfsight.metrics import WIN_RATE
from halfsight.reports.readers.marl_eval import MAVA, SOURCE
from halfsight.reports.records import Record

_AMBIGUOUS_WARNING = (
    f"{WIN_RATE.key} omitted: no value exceeds 1, so it is a fraction or Mava's "
    "percentage (to have it read, rename mean_episode_return to return and give "
    "fractions)"
)


def normalise_win_rates(records: Sequence[Record]) -> list[Record]:
    """Convert percentages to fractions, and omit Mava's ambiguous win rates.

    A writer uses one unit for each algorithm: percent, if any value exceeds 1.
    """
    percent_scopes = {_get_scope(r) for r in records if _get_max_win_rate(r) > 1}
    normalised = []
    for record in records:
        if record.source == SOURCE and _get_max_win_rate(record) > 0:
            if _get_scope(record) in percent_scopes:
                record = _convert_percent(record)
            elif record.writer == MAVA:
                record = _omit_win_rate(record)
        normalised.append(record)
    return normalised


def _get_scope(record: Record) -> tuple[str, ...]:
    return record.writer, record.environment, record.method


def _get_max_win_rate(record: Record) -> float:
    curve = record.curves.get(WIN_RATE.key)
    return max(
        [record.absolute_scores.get(WIN_RATE.key, 0), *(curve.values if curve else ())]
    )


def _convert_percent(record: Record) -> Record:
    curves, absolute_scores = dict(record.curves), dict(record.absolute_scores)
    if curve := curves.get(WIN_RATE.key):
        curves[WIN_RATE.key] = curve._replace(values=curve.values / 100)
    if WIN_RATE.key in absolute_scores:
        absolute_scores[WIN_RATE.key] /= 100
    return dataclasses.replace(record, curves=curves, absolute_scores=absolute_scores)


def _omit_win_rate(record: Record) -> Record:
    return dataclasses.replace(
        record,
        curves={key: x for key, x in record.curves.items() if key != WIN_RATE.key},
        absolute_scores={
            key: x for key, x in record.absolute_scores.items() if key != WIN_RATE.key
        },
        warnings=(*record.warnings, _AMBIGUOUS_WARNING),
    )
