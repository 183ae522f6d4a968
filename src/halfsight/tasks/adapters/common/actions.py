"""The agents' action spaces, padded to one size. It loads without JAX."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Num

from halfsight.errors import UsageError

# Some environments use the largest float, not infinity, for an unbounded action.
_UNBOUNDED_THRESHOLD = 1e30


def get_space_type(space: Any) -> str:
    """Return the class name of `space`, or that of its standard base class.

    Gymnasium's and JaxMARL's spaces have the same names, but no common base class.
    """
    names = [cls.__name__ for cls in type(space).__mro__]
    standard = [name for name in names if name in ("Discrete", "Box", "Tuple", "Dict")]
    return standard[0] if standard else names[0]


class JointActionSpace:
    """Pads a smaller Discrete with masked actions, and a smaller Box with zeros.

    Args:
        agent_names: The agents, in index order.
        spaces: Each agent's action space.
        action_limit: The distance of a missing bound from the other bound, or from 0
            if both are missing.

    Raises:
        UsageError: Unless the spaces are all Discrete, or all Boxes of floats.
    """

    def __init__(
        self, agent_names: Sequence[str], spaces: Sequence[Any], action_limit: float
    ) -> None:
        self.spaces = list(spaces)
        for name, space in zip(agent_names, spaces, strict=True):
            _validate_space(name, space, agent_names[0], spaces[0])
        self.is_discrete = get_space_type(spaces[0]) == "Discrete"
        self.sizes = [
            int(space.n if self.is_discrete else np.prod(space.shape))
            for space in spaces
        ]
        self.max_size = max(self.sizes)
        self.mask = np.arange(self.max_size)[None] < np.array(self.sizes)[:, None]
        """Shape [agent, action]. False for padding."""
        self.warnings: list[str] = []
        self.bounds = (
            None if self.is_discrete else self._make_bounds(agent_names, action_limit)
        )
        self._starts = [int(getattr(space, "start", 0)) for space in spaces]

    def decode_joint_action(self, actions: Num[np.ndarray, " agent ..."]) -> list[Any]:
        """Return each agent's padded action as an element of its space."""
        if self.is_discrete:
            return list(map(operator.add, actions.tolist(), self._starts))
        return [self.decode_action(*pair) for pair in enumerate(actions)]

    def decode_action(self, agent_index: int, action: Any) -> Any:
        """Return one padded NumPy or JAX action as an element of the agent's space."""
        if self.is_discrete:
            return action + self._starts[agent_index]
        space, size = self.spaces[agent_index], self.sizes[agent_index]
        values = action[:size].reshape(space.shape).astype(space.dtype)
        # A bound that float32 cannot represent may have been rounded outwards.
        return values.clip(space.low, space.high).astype(space.dtype)

    def _make_bounds(
        self, agent_names: Sequence[str], limit: float
    ) -> Float[np.ndarray, "*agent action 2"]:
        """Return finite (low, high) pairs, with no agent axis if all agents' match."""
        bounds = np.zeros((len(agent_names), self.max_size, 2))
        for name, space, row in zip(agent_names, self.spaces, bounds, strict=True):
            low, high = (
                np.broadcast_to(np.asarray(bound, float), space.shape).ravel()
                for bound in (space.low, space.high)
            )
            no_low, no_high = low < -_UNBOUNDED_THRESHOLD, high > _UNBOUNDED_THRESHOLD
            row[: len(low), 0] = np.where(
                no_low, np.where(no_high, 0, high) - limit, low
            )
            row[: len(low), 1] = np.where(
                no_high, np.where(no_low, 0, low) + limit, high
            )
            if (no_low | no_high).any() and not self.warnings:
                self.warnings.append(
                    f"The action space of {name} is unbounded, so its actions are "
                    f"limited to {limit:g}. Set the limit with --task.action-limit."
                )
        return bounds[0] if (bounds == bounds[:1]).all() else bounds


def _validate_space(name: str, space: Any, first_name: str, first_space: Any) -> None:
    space_type, expected_type = get_space_type(space), get_space_type(first_space)
    if space_type == "Box" and not np.issubdtype(space.dtype, np.floating):
        space_type = f"Box of {np.dtype(space.dtype)}"
    if space_type not in ("Discrete", "Box"):
        raise UsageError(
            f"The action space of {name} is a {space_type}, which is not supported. "
            "Use a Discrete with one action for each combination, or a Box of floats."
        )
    if space_type != expected_type:
        raise UsageError(
            f"The action space of {name} is a {space_type}, but that of {first_name} "
            f"is a {expected_type}. The action spaces must be all Discrete or all Box."
        )
