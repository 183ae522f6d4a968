"""The adapter for PyMARL's MultiAgentEnv, which SMAC and SMACv2 implement."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from halfsight.core.layout import ObservationField
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.arrangement import FlatField
from halfsight.tasks.adapters.common.base import (
    EnvAdapter,
    ObservationEncoder,
    TimeStep,
    unpack_result,
)
from halfsight.tasks.adapters.common.env_factory import EnvFactory
from halfsight.tasks.adapters.common.wrappers import (
    find_method,
    has_parameter,
    iterate_layers,
)


class Discrete(NamedTuple):
    """Replaces Gymnasium's space of this name, as PyMARL does not need Gymnasium."""

    n: int


class VectorEncoder(ObservationEncoder):
    """Flattens observations of which only the size is declared."""

    def __init__(self, agent_name: str, size: int) -> None:
        self._agent_name = agent_name
        self.size = size
        self.flat_shape = (size,)
        self.fields = (ObservationField("", (size,)),)
        self.flat_fields = (FlatField("", size, (size,)),)

    def __str__(self) -> str:
        return str(self.size)

    def flatten(self, observation: Any) -> Shaped[np.ndarray, " feature"]:
        if np.size(observation) != self.size:
            raise UsageError(
                f"The observation of {self._agent_name} has {np.size(observation)} "
                f"values, but obs_shape declares {self.size}."
            )
        return np.ravel(observation)


class PymarlAdapter(EnvAdapter):
    """Adapts an environment of PyMARL or EPyMARL.

    An instance is never reset twice before its first episode has ended, because SMAC
    would launch a second game. It is replaced instead.
    """

    has_team_reward = True
    state_method_name = "get_state"

    def __init__(self, env_factory: EnvFactory, seed: int) -> None:
        self._env_factory = env_factory
        super().__init__(self._make_env(seed), env_factory.settings)
        info = self.env.get_env_info()
        for key in ("n_agents", "obs_shape", "n_actions"):
            if key not in info:
                raise UsageError(f"The result of get_env_info() has no key {key!r}.")
        self.agent_names = [f"agent_{index}" for index in range(info["n_agents"])]
        obs_size = int(np.prod(info["obs_shape"]))
        self.encoders = [VectorEncoder(name, obs_size) for name in self.agent_names]
        spaces = [Discrete(info["n_actions"])] * len(self.agent_names)
        self.action_space = JointActionSpace(
            self.agent_names, spaces, self.settings.action_limit
        )
        self.declared_step_limit = int(info.get("episode_limit") or 0) or None
        self.declared_state_size = int(np.prod(info.get("state_shape") or 0))
        self.is_starcraft = find_method(self.env, "full_restart") is not None
        self._reset_takes_seed = has_parameter(self.env.reset, "seed")
        self._step_count: int | None = None
        self._has_finished_episode = False

    def reset(self, seed: int) -> TimeStep:
        if not self._has_finished_episode and self._step_count is not None:
            if self._step_count == 0:
                return TimeStep(*self._get_obs_and_masks())
            self.close()
            self.env = self._make_env(seed)
        self._reset_env(seed)
        self._step_count = 0
        return TimeStep(*self._get_obs_and_masks())

    def step(self, actions: Sequence[Any]) -> TimeStep:
        result = self.env.step(list(actions))
        self._step_count = (self._step_count or 0) + 1
        if isinstance(result, tuple) and len(result) == 5:
            _, reward, terminated, truncated, info = result
        else:
            reward, terminated, info = unpack_result(
                result, "step()", "reward", "terminated", "info", hint=""
            )
            truncated = False
        rewards = dict(enumerate(np.ravel(reward)))
        team_reward = self.reduce_rewards(rewards, len(rewards))
        flags = (False, False)
        if terminated or truncated:
            # SMAC ends an episode with no info when it has had to restart the game.
            has_restarted = self.is_starcraft and not info
            self._has_finished_episode |= not has_restarted
            truncated = (
                not terminated
                or has_restarted
                or bool(info.get("episode_limit"))
                or self.is_timeout()
            )
            flags = (not truncated, truncated)
        return TimeStep(*self._get_obs_and_masks(), team_reward, *flags, info, rewards)

    def _reset_env(self, seed: int) -> None:
        if self._reset_takes_seed:
            try:
                self.env.reset(seed=seed)
                return
            except TypeError as error:
                # EPyMARL's wrappers first pass the seed to SMAC's seed(), a getter.
                if "seed() takes 1 positional argument" not in str(error):
                    raise
                self._reset_takes_seed = False
        self.env.reset()

    def _make_env(self, seed: int) -> Any:
        factory = self._env_factory
        # Without `continuing_episode`, SMAC does not distinguish a timeout.
        env = factory.make_env_with_defaults(seed=seed, continuing_episode=True)
        if not hasattr(env, "get_env_info"):
            raise UsageError(
                f"The factory returned a {type(env).__name__} with no get_env_info(), "
                "which PyMARL's interface requires."
            )
        # EPyMARL's SMACv2 wrapper accepts the argument, and does not pass it on.
        is_continuing = factory.settings.options.get("continuing_episode", True)
        for layer in iterate_layers(env):
            if "continuing_episode" in getattr(layer, "__dict__", ()):
                layer.continuing_episode = is_continuing
        return env

    def _get_obs_and_masks(self) -> tuple[dict[int, Any], dict[int, Any]]:
        obs, masks = self.env.get_obs(), self.env.get_avail_actions()
        if not len(obs) == len(masks) == len(self.agent_names):
            raise UsageError(
                f"get_obs() returned {len(obs)} observations and get_avail_actions() "
                f"{len(masks)} masks, for {len(self.agent_names)} agents."
            )
        # A dead agent's observation is all zeros, and its only action is the no-op.
        observations = {
            index: obs[index]
            for index, mask in enumerate(masks)
            if any(mask[1:]) or np.any(obs[index])
        }
        return observations, dict(enumerate(masks))


def make_starcraft_env(
    map_name: str, seed: int, continuing_episode: bool, **options: Any
) -> Any:
    """Return SMAC's `StarCraft2Env`, or raise `UsageError` if it is not installed."""
    try:
        from smac.env import StarCraft2Env  # pyright: ignore[reportMissingImports]
    except ModuleNotFoundError as error:
        raise UsageError(
            f"smac/{map_name} needs StarCraft II and SMAC ({error}). Install SMAC from "
            "its repository, github.com/oxwhirl/smac: the PyPI package smac is "
            f"unrelated. battle/{map_name} needs neither."
        ) from None
    return StarCraft2Env(
        map_name=map_name, seed=seed, continuing_episode=continuing_episode, **options
    )
