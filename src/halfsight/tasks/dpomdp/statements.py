"""Splits the text of a `.dpomdp` file into statements, and parses their tokens."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float

from halfsight.errors import UsageError, make_unknown_name_error


class ParseError(UsageError):
    """An error on the 1-based `line` of a `.dpomdp` file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclasses.dataclass
class Statement:
    """`keyword: field : field : values`, where the values may span several lines."""

    line: int
    keyword: str
    fields: list[list[str]]
    rows: list[list[str]]
    """The tokens after the last colon, grouped by line."""

    @property
    def tokens(self) -> list[str]:
        """All tokens after the last colon."""
        return [token for row in self.rows for token in row]

    def make_error(self, cause: str) -> ParseError:
        """Return an error that reports `cause` at this statement's line."""
        return ParseError(self.line, cause)

    def parse_numbers(self, *shape: int) -> Float[np.ndarray, "..."]:
        """Return the tokens as an array of `shape`, or raise `ParseError`."""
        tokens, expected_count = self.tokens, math.prod(shape)
        numbers = [self._parse_number(token) for token in tokens]
        if len(tokens) != expected_count:
            layout = f" ({shape[0]} rows of {shape[1]})" if len(shape) > 1 else ""
            raise self.make_error(
                f"expected {expected_count} number{'s' * (expected_count > 1)}{layout} "
                f"after the last colon, got {len(tokens)}."
            )
        return np.reshape(numbers, shape)

    def _parse_number(self, token: str) -> float:
        if not _NUMBER_PATTERN.fullmatch(token) or not abs(float(token)) < 1e30:
            hint = " Separate numbers by spaces, and write 0.5 for 0,5." * (
                "," in token
            )
            raise self.make_error(
                f"{token!r} is not a number of magnitude below 1e30.{hint}"
            )
        return float(token)


_NUMBER_PATTERN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def split_statements(lines: Iterable[str]) -> Iterator[Statement]:
    """Yield the statements in `lines`, without comments and blank lines."""
    current = None
    for line_number, line in enumerate(lines, 1):
        keyword, *fields = (part.split() for part in line.partition("#")[0].split(":"))
        if fields:
            if current:
                yield current
            *fields, values = fields
            rows = [values] if values else []
            current = Statement(line_number, " ".join(keyword).lower(), fields, rows)
        elif keyword and current:
            current.rows.append(keyword)
        elif keyword:
            raise ParseError(
                line_number, "expected a keyword and a colon, such as `agents: 2`."
            )
    if current:
        yield current


def is_integer(token: str) -> bool:
    """Return whether `token` is a non-negative integer of at most 18 digits."""
    return token.isascii() and token.isdigit() and len(token) < 19


class NameTable:
    """The declared states, or one agent's declared actions or observations.

    Args:
        label: "state", "action", "observation" or "agent", for error messages.
        tokens: Either one integer, which is the count, or a list of names.
        statement: The declaration, for error messages.
    """

    def __init__(self, label: str, tokens: list[str], statement: Statement) -> None:
        self._label = label
        is_count = len(tokens) == 1 and is_integer(tokens[0])
        self._indices = {} if is_count else {token: i for i, token in enumerate(tokens)}
        self.count = int(tokens[0]) if is_count else len(tokens)
        for token in self._indices:
            if not token[0].isalpha() or "," in token:
                raise statement.make_error(
                    f"{token!r} is not a name. The {label}s are a count, or names that "
                    "start with a letter and are separated by spaces."
                )
        if not is_count and len(self._indices) < len(tokens):
            raise statement.make_error(f"the same {label} is named twice.")
        if self.count < 1:
            raise statement.make_error(f"there must be at least one {label}.")

    def __contains__(self, token: str) -> bool:
        return token in self._indices or (is_integer(token) and int(token) < self.count)

    def get_name(self, index: int) -> str:
        """Return the name at `index`, or the index itself if there are no names."""
        return list(self._indices)[index] if self._indices else str(index)

    def find_indices(self, token: str, statement: Statement) -> slice:
        """Return the indices that `token` selects: a name, an index or `*`."""
        if token == "*":
            return slice(None)
        if token in self:
            index = int(token) if is_integer(token) else self._indices[token]
            return slice(index, index + 1)
        if is_integer(token) or not self._indices:
            raise statement.make_error(
                f"there is no {self._label} {token}: expected an index from 0 to "
                f"{self.count - 1}."
            )
        error = make_unknown_name_error(self._label, token, self._indices)
        raise statement.make_error(str(error).partition("\n")[0])
