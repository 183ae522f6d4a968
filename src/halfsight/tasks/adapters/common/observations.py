"""Flattens one agent's observations, according to their Gymnasium space."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from halfsight.core.layout import ObservationField
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.arrangement import FlatField
from halfsight.tasks.adapters.common.base import ObservationEncoder
from halfsight.tasks.adapters.common.legacy import reject_legacy_space

ACTION_MASK_KEY = "action_mask"
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_KeyPath = tuple[Any, ...]


class SpaceEncoder(ObservationEncoder):
    """Flattens as `gymnasium.spaces.flatten` does, but omits any action mask.

    Args:
        agent_name: Used in error messages.
        space: The agent's observation space.

    Raises:
        UsageError: If a leaf of `space` has an unsupported type.
    """

    def __init__(self, agent_name: str, space: Any) -> None:
        self._agent_name = agent_name
        if isinstance(space, spaces.Dict) and ACTION_MASK_KEY in space.spaces:
            items = space.spaces.items()
            space = spaces.Dict([item for item in items if item[0] != ACTION_MASK_KEY])
        self._space = space
        for path, leaf in _iterate_leaves(space):
            description = self._describe_field(path, "observation space")
            reject_legacy_space(leaf, description)
            if not isinstance(leaf, _LEAF_SPACES):
                raise UsageError(
                    f"{description} is a {type(leaf).__name__}, which is not "
                    "supported. Use Box, Discrete, MultiDiscrete or MultiBinary, or "
                    "Dicts and Tuples of them."
                )
        self.size = int(spaces.flatdim(space))
        self._is_box = isinstance(space, spaces.Box)
        self.flat_shape = (self.size,) if self._is_box else None
        self.fields = tuple(
            ObservationField(
                _format_path(path),
                tuple(map(int, leaf.shape)),
                _describe_encoding(leaf),
            )
            for path, leaf in _iterate_leaves(space)
        )
        self.flat_fields = tuple(
            _make_flat_field(path, leaf) for path, leaf in _iterate_leaves(space)
        )
        self.is_dict = isinstance(space, spaces.Dict)

    def __str__(self) -> str:
        return str(self._space)

    def split_mask(self, observation: Any) -> tuple[Any, Any]:
        if not (isinstance(observation, dict) and ACTION_MASK_KEY in observation):
            return observation, None
        if isinstance(self._space, spaces.Dict):
            return observation, observation[ACTION_MASK_KEY]
        return observation.get("observation"), observation[ACTION_MASK_KEY]

    def flatten(self, observation: Any) -> Shaped[np.ndarray, " feature"]:
        is_array = self._is_box and isinstance(observation, np.ndarray)
        if is_array and observation.size == self.size:
            return observation.ravel()
        for path, leaf, value in self._iterate_values(observation):
            self._validate_value(path, leaf, value)
        return np.asarray(spaces.flatten(self._space, observation))

    def get_warnings(self, observation: Any) -> Iterator[str]:
        """Yield a warning for each Box whose bounds `observation` exceeds.

        Raises:
            UsageError: If a value is not finite.
        """
        for path, leaf, value in self._iterate_values(observation):
            values, description = np.asarray(value, float), self._describe_field(path)
            if not np.isfinite(values).all():
                raise UsageError(f"{description} contains a NaN or infinity.")
            if isinstance(leaf, spaces.Box):
                values, low, high = (
                    x.ravel().astype(np.float32) for x in (values, leaf.low, leaf.high)
                )
                if ((values < low) | (values > high)).any():
                    yield f"{description} is outside the bounds of its Box."

    def _iterate_values(self, observation: Any) -> Iterator[tuple[_KeyPath, Any, Any]]:
        """Yield the key path, the space and the value of each leaf."""
        for path, leaf in _iterate_leaves(self._space):
            value = observation
            for key in path:
                try:
                    value = value[key]
                except (LookupError, TypeError):
                    raise UsageError(
                        f"{self._describe_field(())} has no field "
                        f"{_format_path(path)}, which its space declares."
                    ) from None
            yield path, leaf, value

    def _validate_value(self, path: _KeyPath, leaf: Any, value: Any) -> None:
        description = self._describe_field(path)
        array = np.asarray(value if not isinstance(value, Mapping) else None)
        if array.dtype.kind not in "biuf":
            raise UsageError(f"{description} is a {type(value).__name__}, not numeric.")
        if array.size != np.prod(leaf.shape):
            raise UsageError(
                f"{description} has shape {array.shape}, but its space has shape "
                f"{leaf.shape}."
            )
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            count = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
            index = array - leaf.start
            if array.dtype.kind == "f" or ((index < 0) | (index >= count)).any():
                raise UsageError(f"{description} is {value!r}, which is not in {leaf}.")

    def _describe_field(self, path: _KeyPath, subject: str = "observation") -> str:
        location = f", in field {_format_path(path)}," if path else ""
        return f"The {subject} of {self._agent_name}{location}"


def _iterate_leaves(space: Any, path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        for key, child in space.spaces.items() if is_dict else enumerate(space.spaces):
            yield from _iterate_leaves(child, (*path, key))
    else:
        yield path, space


def _make_flat_field(path: _KeyPath, space: Any) -> FlatField:
    size = int(spaces.flatdim(space))
    is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    shape = (size,) if is_one_hot else tuple(map(int, space.shape))
    return FlatField(_format_path(path), size, shape, space.dtype == np.uint8)


def _describe_encoding(space: Any) -> str:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "values"
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    ranges = zip(np.ravel(space.start), np.ravel(counts), strict=True)
    return "one-hot of " + ", ".join(
        f"{start}..{int(start) + int(count) - 1}" for start, count in ranges
    )


def _format_path(path: _KeyPath) -> str:
    return ".".join(map(str, path))
