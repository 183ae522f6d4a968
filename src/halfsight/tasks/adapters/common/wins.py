"""Reads whether the team has won from an environment's infos."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

TEAM_WIN_KEYS = ("won", "battle_won")
"""These describe the team, so they are read only at the end of an episode."""
WIN_KEYS = (*TEAM_WIN_KEYS, "is_success")


def read_win(info: Any, keys: Sequence[str]) -> bool | None:
    """Return whether every agent that reports has succeeded, or None if none reports.

    `info` is a dictionary or a list of them. A value is a flag, or one for each agent.
    """
    if isinstance(info, list | tuple):
        return combine_wins(read_win(entry, keys) for entry in info)
    if isinstance(info, Mapping):
        for key in keys:
            if key in info:
                value = info[key]
                flags = list(value.values()) if isinstance(value, Mapping) else value
                return bool(np.all(flags))
    return None


def combine_wins(wins: Iterable[bool | None]) -> bool | None:
    """Return whether all reported results are wins, or None if none is reported."""
    reported = [win for win in wins if win is not None]
    return all(reported) if reported else None
