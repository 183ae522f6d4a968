"""Turns a plug-in's keyword arguments into settings. It loads without JAX."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Annotated, Any

import pydantic
from pydantic import Field, PlainSerializer, WrapValidator

from halfsight.errors import UsageError
from halfsight.utils.parsing import parse_literal
from halfsight.utils.settings import Settings, normalise_key

_SCALAR_TYPES = (bool, int, float, str)


class _Options(Settings):
    model_config = pydantic.ConfigDict(protected_namespaces=())


@functools.cache
def get_option_fields(plugin_class: Any) -> dict[str, Any]:
    """Return the keyword arguments of `plugin_class`, as pydantic fields.

    They follow the arguments that its base class lists in `positional_parameters`. One
    whose default no run could record, such as a function, is not a setting.

    Raises:
        UsageError: If the constructor cannot take the positional arguments.
    """
    constructor, names = plugin_class.__init__, plugin_class.positional_parameters
    signature = inspect.signature(constructor)
    try:
        bound_names = signature.bind_partial(None, *names).arguments
    except TypeError:
        raise UsageError(
            f"{plugin_class.__name__}.__init__ must take ({', '.join(names)}) as "
            f"positional arguments, but its signature is {signature}."
        ) from None
    descriptions = _parse_argument_descriptions(plugin_class)
    fields = {}
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is parameter.empty
        is_variadic = parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        )
        if name in bound_names or is_variadic or name.startswith("_"):
            continue
        if is_required or _is_recordable(parameter.default):
            annotation = Annotated[
                _get_annotation(constructor, parameter),
                WrapValidator(_validate_option),
                PlainSerializer(_serialise_option),
            ]
            if name in descriptions:
                annotation = Annotated[
                    annotation, Field(description=descriptions[name])
                ]
            fields[name] = annotation, ... if is_required else parameter.default
    return fields


@functools.cache
def get_options_class(plugin_class: type) -> type[Settings]:
    """Return the settings class of `plugin_class`'s keyword arguments."""
    return create_settings_class(plugin_class, _Options)


def create_settings_class(plugin_class: type, base: Any) -> Any:
    """Return a subclass of `base` with a field for each option of `plugin_class`."""
    name, fields = plugin_class.__name__, get_option_fields(plugin_class)
    try:
        settings_class = pydantic.create_model(name, __base__=base, **fields)
        settings_class.model_rebuild()
    except (pydantic.PydanticUserError, NameError) as error:
        raise UsageError(
            f"The keyword arguments of {name} must be numbers, strings, booleans or "
            f"lists of them: {str(error).splitlines()[0]}"
        ) from None
    return settings_class


def parse_options(
    plugin_class: type, values: Mapping[str, Any], group: str
) -> Settings:
    """Validate the options `values`, or raise a `UsageError` that names `group`."""
    values = match_option_names(plugin_class, values)
    return get_options_class(plugin_class).parse(values, group)


def match_option_names(plugin_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with keys in the letter case of the constructor's arguments."""
    names = {normalise_key(name): name for name in get_option_fields(plugin_class)}
    return {names.get(normalise_key(key), key): x for key, x in values.items()}


def _get_annotation(constructor: Any, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        default_type = type(parameter.default)
        return default_type if default_type in (*_SCALAR_TYPES, tuple, list) else Any
    # Only this annotation is evaluated: others may name imports for type checkers.
    holder = SimpleNamespace(__annotations__={"option": parameter.annotation})
    namespace = inspect.unwrap(constructor).__globals__
    return typing.get_type_hints(holder, namespace, include_extras=True)["option"]


def _is_recordable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_recordable, value))
    return value is None or isinstance(value, _SCALAR_TYPES)


def _validate_option(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Accept a literal in a string, as the command line gives it, such as `64,64`."""
    if isinstance(value, str) and not isinstance(literal := parse_literal(value), str):
        try:
            return validate(literal)
        except pydantic.ValidationError:
            return validate(str(value))
    if not _is_recordable(result := validate(value)):
        raise ValueError("expected a number, a string, a boolean or a list of them")
    return result


def _serialise_option(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_serialise_option, value))
    # TOML has no null.
    return "none" if value is None else value


def _parse_argument_descriptions(plugin_class: type) -> dict[str, str]:
    """Return the entries under `Args:` in the class's or constructor's docstring."""
    docstrings = (vars(plugin_class).get("__doc__"), plugin_class.__init__.__doc__)
    text = "\n\n".join(inspect.cleandoc(docstring or "") for docstring in docstrings)
    entries = re.findall(r"^( +)(\w+): (.+(?:\n\1 +.+)*)", text, re.MULTILINE)
    return {name: " ".join(description.split()) for _, name, description in entries}
