"""The base class of the configs that a policy file stores for its components."""

from collections.abc import Iterable
from typing import TypeVar

from halfsight.utils.settings import Settings


class ComponentConfig(Settings):
    """The validated constructor arguments of a controller or a channel."""

    name: str
    """The component's identifier in a file. Each subclass gives it a unique default."""


Config = TypeVar("Config", bound=ComponentConfig)


def parse_component_config(values: object, classes: Iterable[type[Config]]) -> Config:
    """Validate `values` with the config class that `values["name"]` selects.

    The name is only compared with those of `classes`. It is never imported.

    Args:
        values: A decoded JSON value.
        classes: The config classes that are accepted.

    Raises:
        ValueError: If `values` is not a dict, names none of `classes`, or has an
            invalid field.
    """
    by_name = {cls.model_fields["name"].default: cls for cls in classes}
    name = values.get("name") if isinstance(values, dict) else None
    if not isinstance(name, str) or name not in by_name:
        raise ValueError(f"Expected a name among {sorted(by_name)}, got {name!r}.")
    return by_name[name].model_validate(values)
