"""The format number that every config.toml and tensor file carries."""

from pathlib import Path
from typing import Any

from halfsight.errors import UsageError

FORMAT = 2


def check_format(value: Any, source: Path) -> int:
    """Return the format number `value` of the file `source`, if it can be read."""
    if str(value) not in map(str, range(1, FORMAT + 1)):
        raise UsageError(
            f"{source} has format {value}, and this Halfsight reads formats 1 to "
            f"{FORMAT}. If a later release wrote it, upgrade Halfsight."
        )
    return int(value)
