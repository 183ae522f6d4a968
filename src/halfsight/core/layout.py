"""The fields that make up each agent's flattened observation."""

from typing import NamedTuple, TypeAlias


class ObservationField(NamedTuple):
    """One field of an observation, in the order in which fields are concatenated."""

    name: str
    """Its key path joined with dots, or "" for an observation that is one array."""
    shape: tuple[int, ...]
    """The shape of its values before they are flattened."""
    encoding: str = "values"
    """How they become features: "values", or a description of a one-hot encoding."""


ObservationLayout: TypeAlias = dict[str, tuple[ObservationField, ...]]
"""Each agent's fields by agent name, in agent order, without padding."""
