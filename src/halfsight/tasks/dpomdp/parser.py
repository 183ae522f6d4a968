"""A parser for the `.dpomdp` format of the MADP toolbox."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.tasks.dpomdp.model import DecPomdpModel
from halfsight.tasks.dpomdp.statements import (
    NameTable,
    Statement,
    is_integer,
    split_statements,
)

MAX_TABLE_SIZE = 50_000_000
MAX_AGENTS = 10
MAX_FILE_BYTES = 200_000_000
# The allowed error in a distribution's sum. Published files write 1/3 as 0.333.
_TOLERANCE = 2e-3
_HEADER_KEYWORDS = (
    "agents",
    "discount",
    "values",
    "states",
    "start",
    "actions",
    "observations",
)
_TABLE_KEYWORDS = ("t", "o", "r")

Axis = Sequence[NameTable]
"""A state, or a joint action or observation, which has one table for each agent."""


def read_model(path: Path) -> DecPomdpModel:
    """Read the `.dpomdp` file at `path`.

    Raises:
        UsageError: If the file is unreadable, too large or malformed.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise UsageError(f"it must be a file of at most {MAX_FILE_BYTES:,} bytes.")
        return parse_model(path.read_text(encoding="utf-8-sig").split("\n"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except UsageError as error:
        raise UsageError(f"Cannot use {path}: {error}") from None


def parse_model(lines: Iterable[str]) -> DecPomdpModel:
    """Parse the `lines` of a `.dpomdp` file. Its discount is validated but not used.

    Raises:
        UsageError: If the text is malformed. The message gives the line number.
    """
    statements = split_statements(lines)
    header: dict[str, Statement] = {}
    for statement in statements:
        if statement.keyword in _TABLE_KEYWORDS:
            statements = itertools.chain([statement], statements)
            break
        _add_to_header(header, statement)
    for keyword in _HEADER_KEYWORDS:
        if keyword not in header:
            raise UsageError(
                f"it has no `{keyword}:` line before its T, O and R lines."
            )
    header["discount"].parse_numbers()
    sign = _parse_reward_sign(header["values"])
    agent_count = NameTable("agent", header["agents"].tokens, header["agents"]).count
    states = [NameTable("state", header["states"].tokens, header["states"])]
    actions = _parse_agent_names("action", header["actions"], agent_count)
    observations = _parse_agent_names(
        "observation", header["observations"], agent_count
    )
    tables = {
        "t": _ProbabilityTable("T", [actions, states, states], header["states"]),
        "o": _ProbabilityTable(
            "O", [actions, states, observations], header["observations"]
        ),
    }
    reward_statements = []
    for statement in statements:
        if statement.keyword == "r":
            reward_statements.append(statement)
        elif statement.keyword in tables:
            tables[statement.keyword].apply_statement(statement)
        else:
            raise statement.make_error(
                f"expected T, O or R, got {statement.keyword!r}."
            )
    transitions, emissions = (table.normalise_rows() for table in tables.values())
    reward_axes = [actions, states, states, observations]
    rewards = _compute_rewards(reward_statements, reward_axes, transitions, emissions)
    leading_shape = (_get_axis_size(actions), _get_axis_size(states))
    return DecPomdpModel(
        tuple(table.count for table in actions),
        tuple(table.count for table in observations),
        _parse_start(header["start"], states[0]),
        transitions.reshape(*leading_shape, -1),
        emissions.reshape(*leading_shape, -1),
        sign * rewards.reshape(leading_shape),
    )


def _add_to_header(header: dict[str, Statement], statement: Statement) -> None:
    keyword = statement.keyword
    if keyword in ("start include", "start exclude"):
        keyword = "start"
    if keyword not in _HEADER_KEYWORDS:
        error = make_unknown_name_error(
            "keyword", keyword, [*_HEADER_KEYWORDS, "T", "O", "R"]
        )
        raise statement.make_error(str(error).partition("\n")[0])
    if keyword in header:
        raise statement.make_error(
            f"{keyword} was given on line {header[keyword].line}."
        )
    if statement.fields:
        raise statement.make_error(f"`{keyword}:` takes no second colon.")
    header[keyword] = statement


def _parse_reward_sign(statement: Statement) -> int:
    match [token.lower() for token in statement.tokens]:
        case ["reward"]:
            return 1
        case ["cost"]:
            return -1
    raise statement.make_error("values must be `reward` or `cost`.")


def _parse_agent_names(
    label: str, statement: Statement, agent_count: int
) -> list[NameTable]:
    if agent_count > MAX_AGENTS:
        raise statement.make_error(
            f"expected at most {MAX_AGENTS} agents, got {agent_count}."
        )
    if len(statement.rows) != agent_count:
        raise statement.make_error(
            f"expected a line of {label}s for each of the {agent_count} agents, "
            f"got {len(statement.rows)}."
        )
    return [NameTable(label, tokens, statement) for tokens in statement.rows]


def _parse_start(
    statement: Statement, states: NameTable
) -> Float[np.ndarray, " state"]:
    tokens = statement.tokens
    if statement.keyword != "start" or (len(tokens) == 1 and tokens[0] in states):
        is_listed = np.zeros(states.count, bool)
        for token in tokens:
            is_listed[states.find_indices(token, statement)] = True
        is_possible = ~is_listed if statement.keyword == "start exclude" else is_listed
        if not is_possible.any():
            raise statement.make_error("every initial state is excluded.")
        return is_possible / is_possible.sum()
    if len(tokens) == 1 and tokens[0][0].isalpha() and tokens[0].lower() != "uniform":
        states.find_indices(tokens[0], statement)
    probabilities = _parse_probabilities(statement, [states.count])
    if abs(probabilities.sum() - 1) > _TOLERANCE:
        raise statement.make_error(
            f"the start probabilities sum to {probabilities.sum():g}, not 1."
        )
    return probabilities / probabilities.sum()


def _parse_probabilities(
    statement: Statement, shape: Sequence[int]
) -> Float[np.ndarray, "..."]:
    match [token.lower() for token in statement.tokens[:2]], shape:
        case ["uniform"], [*_, outcome_count]:
            return np.full(shape, 1 / outcome_count)
        case ["identity"], [rows, columns] if rows == columns:
            return np.eye(rows)
    probabilities = statement.parse_numbers(*shape)
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise statement.make_error("a probability must be from 0 to 1.")
    return probabilities


def _get_axis_size(axis: Axis) -> int:
    return math.prod(names.count for names in axis)


def _parse_indices(axis: Axis, tokens: list[str], statement: Statement) -> list[slice]:
    if len(tokens) == len(axis):
        return [
            names.find_indices(token, statement)
            for names, token in zip(axis, tokens, strict=True)
        ]
    if tokens == ["*"]:
        return [slice(None)] * len(axis)
    if (
        len(tokens) == 1
        and is_integer(tokens[0])
        and int(tokens[0]) < _get_axis_size(axis)
    ):
        parts = np.unravel_index(int(tokens[0]), [names.count for names in axis])
        return [slice(part, part + 1) for part in parts]
    expected = "one token"
    if len(axis) > 1:
        size = _get_axis_size(axis)
        expected = f"a token for each of {len(axis)} agents, or an index below {size}"
    raise statement.make_error(f"expected {expected}, got {' '.join(tokens)!r}.")


def _parse_field_indices(
    axes: Sequence[Axis], statement: Statement
) -> list[list[slice]]:
    """Return the indices selected on each axis. An omitted field selects them all."""
    field_count = len(statement.fields)
    if not len(axes) - 2 <= field_count <= len(axes):
        raise statement.make_error(
            f"{statement.keyword.upper()} takes {len(axes) - 2} to {len(axes)} fields, "
            f"each followed by a colon, got {field_count}."
        )
    fields = statement.fields + [["*"]] * (len(axes) - field_count)
    return [_parse_indices(*pair, statement) for pair in zip(axes, fields, strict=True)]


def _get_shape(axes: Sequence[Axis]) -> list[int]:
    """Return a table's shape, with each joint axis split into one axis per agent."""
    return [names.count for axis in axes for names in axis]


def _compute_rewards(
    reward_statements: Iterable[Statement],
    axes: Sequence[Axis],
    transitions: Float[np.ndarray, "*action state state"],
    emissions: Float[np.ndarray, "..."],
) -> Float[np.ndarray, "*action state"]:
    """Compute R(a, s) as MADP does.

    A scalar reward with wildcards for the next state and observation overwrites it. Any
    other statement adds its rewards, weighted by P(next state, observation | a, s).
    """
    rewards = np.zeros(transitions.shape[:-1])
    for statement in reward_statements:
        action, state, next_state, observation = _parse_field_indices(axes, statement)
        omitted_axes = axes[len(statement.fields) :]
        values = statement.parse_numbers(*map(_get_axis_size, omitted_axes))
        if not omitted_axes and all(x == slice(None) for x in next_state + observation):
            rewards[(*action, *state)] = values
            continue
        emitted = emissions[(*action, *next_state, *observation)]
        weighted = emitted * values.reshape(_get_shape(omitted_axes))
        rewards[(*action, *state)] += np.einsum(
            "...st,...t->...s",
            transitions[(*action, *state, *next_state)],
            weighted.sum(tuple(range(-len(observation), 0))),
        )
    return rewards


class _ProbabilityTable:
    """A distribution for each joint action and state. Later entries overwrite."""

    def __init__(self, name: str, axes: Sequence[Axis], declaration: Statement) -> None:
        self._name, self._axes = name, axes
        shape = _get_shape(axes)
        if math.prod(shape) > MAX_TABLE_SIZE:
            raise declaration.make_error(
                f"the {name} table would hold {math.prod(shape):,} numbers, "
                f"and the limit is {MAX_TABLE_SIZE:,}."
            )
        self._probabilities = np.zeros(shape)
        self._line_numbers = np.zeros(_get_shape(axes[:2]), int)

    def apply_statement(self, statement: Statement) -> None:
        index = tuple(itertools.chain(*_parse_field_indices(self._axes, statement)))
        omitted_axes = self._axes[len(statement.fields) :]
        values = _parse_probabilities(
            statement, [_get_axis_size(axis) for axis in omitted_axes]
        )
        self._probabilities[index] = values.reshape(_get_shape(omitted_axes))
        self._line_numbers[index[: self._line_numbers.ndim]] = statement.line

    def normalise_rows(self) -> Float[np.ndarray, "..."]:
        """Return the normalised table. Reject a row whose sum is not close to 1."""
        outcome_axes = tuple(range(self._line_numbers.ndim, self._probabilities.ndim))
        sums = self._probabilities.sum(outcome_axes)
        invalid = np.argwhere(abs(sums - 1) > _TOLERANCE)
        if not len(invalid):
            return self._probabilities / np.expand_dims(sums, outcome_axes)
        index = tuple(invalid[0].tolist())
        *actions, state = map(
            NameTable.get_name, [*self._axes[0], *self._axes[1]], index
        )
        row = f"{self._name}: {' '.join(actions)} : {state}"
        if not self._line_numbers[index]:
            raise UsageError(f"no line sets the probabilities of `{row}`.")
        raise UsageError(
            f"line {self._line_numbers[index]}: the probabilities of `{row}`, last set "
            f"on this line, sum to {sums[index]:g}, not 1."
        )
