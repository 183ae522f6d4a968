"""The base class and the field types of all settings. It loads without JAX."""

import contextlib
from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_origin

import pydantic
from pydantic import BeforeValidator, Field

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.utils.standard_names import find_setting_by_standard_name

# Counters are int32 on the device, and a run may overshoot its budget.
MAX_COUNT = 2_000_000_000


def _parse_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        # Counts are often written as 2e6, which is not an integer literal.
        with contextlib.suppress(ValueError):
            return float(value)
    return value


_NUMBER = BeforeValidator(_parse_number)
FiniteFloat = Annotated[float, _NUMBER]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), _NUMBER]
PositiveInt = Annotated[int, Field(ge=1, le=MAX_COUNT), _NUMBER]
PositiveFloat = Annotated[float, Field(gt=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]


TRACED = object()
"""Marks a numeric setting as an argument of the compiled program, not a constant."""
TracedFloat = Annotated[FiniteFloat, TRACED]
"""Annotates a keyword argument of a `Learner` that is passed as a JAX scalar.

Runs that differ only in such arguments share one compiled program. A value of 0 is
still passed as a Python number.
"""


def is_zero(value: object) -> bool:
    """Return whether a setting is 0. A traced setting never is."""
    return isinstance(value, int | float) and value == 0


class CommandLineValue(str):
    """A value from the command line, where numbers and lists are strings too."""


def normalise_key(name: str) -> str:
    return name.lower().replace("-", "_")


def normalise_keys(
    values: Mapping[str, Any], only: Container[str] | None = None
) -> dict[str, Any]:
    """Return `values` with keys such as `TD-lambda` rewritten as `td_lambda`.

    If `only` is given, keys that are not in it keep their letter case.
    """
    result = {}
    for name, value in values.items():
        key = normalise_key(name)
        if only is not None and key not in only:
            key = name.replace("-", "_")
        if key in result:
            raise UsageError(f"The setting {key!r} is given twice. Keep one.")
        result[key] = value
    return result


Model = TypeVar("Model", bound=pydantic.BaseModel)


class Settings(pydantic.BaseModel):
    """Frozen, validated settings. A field's docstring is its help text."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def normalise_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return normalise_keys(values)

    @classmethod
    def parse(cls: type[Model], values: Mapping[str, Any], group: str = "") -> Model:
        """Validate `values`, or raise a `UsageError` that names `group.setting`."""
        prefix = f"{group}." if group else ""
        values = dict(values)
        for name, value in values.items():
            if name not in cls.model_fields:
                if cls.model_config.get("extra") == "allow":
                    continue
                known = [prefix + field for field in cls.model_fields]
                match = find_setting_by_standard_name(name, cls.model_fields)
                suggestion = match and prefix + match
                raise make_unknown_name_error(
                    "setting", prefix + name, known, suggestion
                )
            is_literal = get_origin(cls.model_fields[name].annotation) is Literal
            if is_literal and isinstance(value, str):
                values[name] = value.lower()
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            lines = [_format_error(detail, values, prefix) for detail in error.errors()]
            raise UsageError("\n".join(lines)) from None


def _format_error(
    detail: Mapping[str, Any], values: Mapping[str, Any], prefix: str
) -> str:
    cause = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if not detail["loc"]:
        return f"{cause}."
    name = str(detail["loc"][0])
    value = f"{values[name]!r}" if name in values else "missing"
    return f"{prefix}{name} cannot be {value}: {cause[0].lower()}{cause[1:]}."
