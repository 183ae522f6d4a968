"""The interface of an adapter for a Python environment. It loads without JAX."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from halfsight.core.layout import ObservationField
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.arrangement import FlatField, arrange_fields
from halfsight.tasks.adapters.common.entities import ENTITIES_ATTRIBUTE
from halfsight.tasks.adapters.common.gridworlds import find_gridworld
from halfsight.tasks.adapters.common.legacy import OLD_API_HINT
from halfsight.tasks.adapters.common.state import read_optional_state
from halfsight.tasks.adapters.common.structure import (
    ObservationStructure,
    derive_structure,
)
from halfsight.tasks.adapters.common.wins import WIN_KEYS, read_win
from halfsight.tasks.adapters.common.wrappers import (
    find_attribute,
    find_method,
    has_parameter,
)
from halfsight.tasks.adapters.settings import PythonEnvSettings


class TimeStep(NamedTuple):
    """The result of a reset or a step. Its mappings are keyed by agent index."""

    observations: Mapping[int, Any]
    """Unflattened, and only for the agents that are present."""
    action_masks: Mapping[int, Any]
    reward: float = 0.0
    """The team reward."""
    terminated: bool = False
    truncated: bool = False
    info: Any = None
    agent_rewards: Mapping[int, Any] = {}


class ObservationEncoder(abc.ABC):
    """Converts one agent's observations to vectors. `str` describes their space."""

    size: int
    """The length of the vector."""
    flat_shape: tuple[int] | None
    """An array of this shape is used without flattening. None if there is none."""
    fields: tuple[ObservationField, ...]
    """The layout of the vector."""
    flat_fields: tuple[FlatField, ...]
    """The same fields, as features."""
    is_dict: bool = False
    """Whether the fields are those of a Dict, which their names identify."""

    @abc.abstractmethod
    def flatten(self, observation: Any) -> Shaped[np.ndarray, " feature"]:
        """Return the vector, or raise `UsageError` if it does not match the space."""

    def split_mask(self, observation: Any) -> tuple[Any, Any]:
        """Return the observation without its action mask, and the mask or None."""
        return observation, None

    def get_warnings(self, observation: Any) -> Iterator[str]:
        """Yield the violations of the space that do not prevent training."""
        yield from ()


class EnvAdapter(abc.ABC):
    """Translates one library's interface. A subclass sets the attributes in `__init__`.

    Args:
        env: The object that the user's factory returned.
        settings: The task's settings.
    """

    agent_names: list[str]
    encoders: Sequence[ObservationEncoder]
    """One for each agent."""
    action_space: JointActionSpace
    declared_step_limit: int | None = None
    """The episode limit, if the interface declares one."""
    declared_state_size: int = 0
    """The size of the state if the interface declares it, or else 0."""
    state_method_name: str = "state"
    expects_state: bool = True
    """Whether to warn if the concatenated observations have to serve as the state."""
    state_equals_observations: bool = False
    """Whether state() is known to equal the concatenated observations."""
    has_team_reward: bool = False
    """Whether the interface has one reward, and not one for each agent."""
    is_starcraft: bool = False
    """Whether a reset starts a StarCraft II game, which is too expensive to probe."""

    def __init__(self, env: Any, settings: PythonEnvSettings) -> None:
        self.env = env
        self.settings = settings
        self.win_keys = (settings.win_key,) if settings.win_key else WIN_KEYS
        self.warnings: dict[str, None] = {}
        """An ordered set of the environment's deviations from its interface."""
        self.reward_reduction = settings.team_reward
        if self.reward_reduction == "auto":
            self.reward_reduction = "sum" if find_gridworld(env) else "mean"

    @abc.abstractmethod
    def reset(self, seed: int) -> TimeStep:
        """Start an episode."""

    @abc.abstractmethod
    def step(self, actions: Sequence[Any]) -> TimeStep:
        """Apply `actions`, which has an entry for every agent, present or not."""

    def read_structure(self, *, align: bool) -> ObservationStructure:
        """Return the structure of the rows. If `align`, Dicts' fields are aligned."""
        arrangement = arrange_fields(
            [encoder.flat_fields for encoder in self.encoders],
            align=align and all(encoder.is_dict for encoder in self.encoders),
        )
        declaration = find_attribute(self.env, ENTITIES_ATTRIBUTE)
        return derive_structure(
            arrangement, declaration, self.action_space, self.settings.grid_axes
        )

    def probe_state(self) -> Any:
        """Return the state after a reset, or None to concatenate the observations."""
        if self.settings.joined_state or self.state_equals_observations:
            return None
        return read_optional_state(self.env, self.state_method_name)

    def render(self) -> Any:
        """Return the environment's frame, or None if it has no `render`."""
        if (render := find_method(self.env, "render")) is None:
            return None
        # Older renderers take the mode with each call.
        return render(mode="rgb_array") if has_parameter(render, "mode") else render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def reduce_rewards(self, rewards: Mapping[int, Any], agent_count: int) -> float:
        """Return the sum of `rewards`, divided by `agent_count` for a mean.

        Raises:
            UsageError: If a reward is not a finite number.
        """
        total = 0.0
        for index, reward in rewards.items():
            try:
                total += (
                    reward.item() if isinstance(reward, np.ndarray) else float(reward)
                )
            except (TypeError, ValueError):
                name = self.agent_names[index]
                raise UsageError(
                    f"The reward of {name} is {reward!r}, not a number."
                ) from None
            if not abs(total) < np.inf:
                name = self.agent_names[index]
                raise UsageError(f"The reward of {name} is {reward}, not finite.")
        return total if self.reward_reduction == "sum" else total / max(agent_count, 1)

    def read_team_win(self, info: Any) -> bool | None:
        """Return the result in an episode's last `info`, or None if it has none."""
        return read_win(info, self.win_keys)

    def is_timeout(self) -> bool:
        """Return whether the latest termination is only a gridworld's step limit."""
        gridworld = find_gridworld(self.env)
        return gridworld is not None and gridworld.has_timed_out()


def unpack_result(
    result: Any, method: str, *fields: str, hint: str = OLD_API_HINT
) -> tuple:
    """Return the `result` of `method` if it is a tuple with one value for each field.

    Raises:
        UsageError: If it is not. The message ends with `hint`.
    """
    if not isinstance(result, tuple) or len(result) != len(fields):
        actual = f"{len(result)} values" if isinstance(result, tuple) else "one value"
        message = f"{method} must return ({', '.join(fields)}), got {actual}. {hint}"
        raise UsageError(message.rstrip())
    return result
