"""The exceptions that Halfsight raises, and suggestions for misspelt names."""

import difflib
import re
from collections.abc import Iterable

_MIN_SUBSTRING_LENGTH = 4

DIVERGENCE_PREFIX = "Training stopped at step "
"""The start of the message of each error that reports a NaN or an infinity."""


class UsageError(ValueError):
    """An invalid argument, setting or input file. The command exits with status 2.

    The message names the cause and, where there is one, the remedy.
    """


class TrainingError(RuntimeError):
    """A failure after training or evaluation began. The command exits with status 1."""


class StallError(TrainingError):
    """An environment call that timed out after a request to stop."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM, raised after the run has been saved.

    Args:
        message: Says how to resume.
        signal: The signal number. The command exits with status 128 + `signal`.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def find_close_match(name: str, known: Iterable[str]) -> str | None:
    """Return the entry of `known` that `name` is probably a misspelling of, if any."""
    originals = {option.casefold(): option for option in known}
    candidates = difflib.get_close_matches(name.casefold(), originals, cutoff=0.5)
    matches = (text for text in candidates if _is_close(name.casefold(), text))
    return originals.get(next(matches, ""))


def _is_close(name: str, candidate: str) -> bool:
    """Judge by the last component, since a prefix such as `method.` always matches."""
    stem = re.split(r"[./]", name.lstrip("-"))[-1]
    edits = difflib.SequenceMatcher(None, name, candidate).get_opcodes()
    distance = sum(
        max(end - start, other_end - other_start)
        for tag, start, end, other_start, other_end in edits
        if tag != "equal"
    )
    if distance <= min(max(2, len(stem) // 3), len(stem) - 1):
        return True
    return len(stem) >= _MIN_SUBSTRING_LENGTH and stem in candidate


def make_unknown_name_error(
    kind: str, name: str, known: Iterable[str], nearest: str | None = None
) -> UsageError:
    """Return the error for an unknown `name`, which lists the `known` ones.

    It suggests `nearest` or, by default, a close match.
    """
    known = list(known)
    nearest = nearest or find_close_match(name, known)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    choices = ", ".join(known) or "none"
    return UsageError(f"Unknown {kind} {name!r}.{hint}\nChoices: {choices}.")
