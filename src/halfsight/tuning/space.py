"""Search spaces: their file format, and each family's default. It loads without JAX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import WrapValidator

from halfsight.config.experiment import Experiment
from halfsight.errors import UsageError
from halfsight.utils.files import PathLike, read_toml
from halfsight.utils.plugins import flatten_options
from halfsight.utils.settings import FiniteFloat, Settings, normalise_keys

_DEFAULTS_FILE = Path(__file__).with_name("spaces.toml")
_RANGE_EXAMPLE = "{ low = 1e-4, high = 1e-2, log = true }"

# An integer stays one: it determines the type of an option that has no annotation.
_Bound = Annotated[
    FiniteFloat,
    WrapValidator(lambda value, parse: value if type(value) is int else parse(value)),
]


class _RangeTable(Settings):
    low: _Bound
    high: _Bound
    log: bool = False
    log_complement: bool = False


class Range(NamedTuple):
    """The numbers from `low` to `high`, inclusive; integers if both bounds are."""

    low: int | float
    high: int | float
    log: bool
    """Whether the logarithm of the value is sampled uniformly."""
    log_complement: bool = False
    """Whether that of 1 - value is, which suits a discount."""


Domain = Range | list[Any]
"""A range, or a list of choices."""
Space = dict[str, Domain]
"""By the name of a method's setting, such as `clip` or `network_options.heads`."""
Values = dict[str, Any]
"""One value for each name of a space."""


def get_default_space(experiment: Experiment, *, has_time_budget: bool) -> Space:
    """Return the space of the method's family, without the settings that it lacks."""
    tables = read_toml(_DEFAULTS_FILE)
    entries = tables[experiment.method_entry.family]
    if has_time_budget:
        entries |= tables["equal_seconds"]
    fields = type(experiment.method).model_fields
    return read_space({"method": {k: x for k, x in entries.items() if k in fields}})


def read_space(source: PathLike | Mapping[str, Any]) -> Space:
    """Parse a space from a TOML file, or from a mapping in the same layout.

    The settings' names and values are checked by `TuningProblem.validate_space`.

    Raises:
        UsageError: If the file is unreadable, or an entry is malformed.
    """
    document = source if isinstance(source, Mapping) else read_toml(source)
    document = normalise_keys(document)
    for name in document.keys() - {"method"}:
        raise UsageError(
            f"A search space has only the table [method], got {name!r}. Put each "
            "setting to search under [method], and fix any other with a flag."
        )
    if not isinstance(table := document.get("method"), Mapping) or not (
        entries := normalise_keys(flatten_options(table))
    ):
        raise UsageError(
            "The search space is empty. Under [method], write a line such as "
            f"learning_rate = {_RANGE_EXAMPLE}."
        )
    return {name: _parse_domain(f"method.{name}", x) for name, x in entries.items()}


def contains(domain: Domain, value: Any) -> bool:
    """Return whether `value` could be sampled from `domain`."""
    if isinstance(domain, Range):
        return isinstance(value, int | float) and domain.low <= value <= domain.high
    return value in domain


def format_domain(domain: Domain) -> str:
    """Describe `domain`, as in `0.001 to 0.1, log` or `one of 32, 64`."""
    if isinstance(domain, Range):
        scale = ", log" * domain.log + ", log(1 - x)" * domain.log_complement
        return f"{domain.low} to {domain.high}{scale}"
    return f"one of {', '.join(map(str, domain))}"


def _parse_domain(name: str, entry: object) -> Domain:
    if isinstance(entry, list | tuple) and entry:
        return list(entry)
    if not isinstance(entry, Mapping):
        raise UsageError(
            f"In the search space, {name} must be a range such as {_RANGE_EXAMPLE} or "
            f"a list of choices, got {entry!r}. To fix it, leave it out and use a flag."
        )
    table = _RangeTable.parse(normalise_keys(entry), name)
    if table.low >= table.high:
        raise UsageError(
            f"{name}.low must be less than high, got {table.low} and {table.high}."
        )
    if table.log and table.low <= 0:
        raise UsageError(f"{name}.low must be positive if log is true: {table.low}.")
    if table.log_complement and (table.log or table.high >= 1):
        raise UsageError(
            f"{name}.log_complement needs high below 1 and log false, got high = "
            f"{table.high} and log = {str(table.log).lower()}."
        )
    return Range(table.low, table.high, table.log, table.log_complement)
