"""The adapter for Gymnasium: one agent, or several if both spaces are Tuples."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from halfsight.errors import UsageError, find_close_match
from halfsight.tasks.adapters.common.actions import JointActionSpace, get_space_type
from halfsight.tasks.adapters.common.base import EnvAdapter, TimeStep, unpack_result
from halfsight.tasks.adapters.common.env_factory import EnvFactory, FactorySource
from halfsight.tasks.adapters.common.gridworlds import LIMIT_ARGUMENTS, find_gridworld
from halfsight.tasks.adapters.common.legacy import OLD_API_HINT, reset_with_seed
from halfsight.tasks.adapters.common.observations import ACTION_MASK_KEY, SpaceEncoder
from halfsight.tasks.adapters.common.wrappers import iterate_layers
from halfsight.tasks.adapters.settings import find_gym_package
from halfsight.utils import imports

_STEP_FIELDS = ("observation", "reward", "terminated", "truncated", "info")


class GymAdapter(EnvAdapter):
    """Adapts a Gymnasium environment. Tuple spaces of equal length are per agent."""

    def __init__(self, env_factory: EnvFactory, seed: int) -> None:
        env = env_factory.make_env()
        super().__init__(env, env_factory.settings)
        spaces = env.observation_space, env.action_space
        are_tuples = all(get_space_type(space) == "Tuple" for space in spaces)
        self._is_multi_agent = are_tuples and len(spaces[0]) == len(spaces[1])
        obs_spaces, action_spaces = (
            list(space) if self._is_multi_agent else [space] for space in spaces
        )
        self.agent_names = [f"agent_{index}" for index in range(len(obs_spaces))]
        self.encoders = list(map(SpaceEncoder, self.agent_names, obs_spaces))
        self.action_space = JointActionSpace(
            self.agent_names, action_spaces, self.settings.action_limit
        )
        self.has_team_reward = not self._is_multi_agent
        self.expects_state = self._is_multi_agent
        self.declared_step_limit = _find_step_limit(env)
        self._active = list(range(len(self.agent_names)))
        """The indices of the agents that have not been terminated or truncated."""

    def reset(self, seed: int) -> TimeStep:
        self._active = list(range(len(self.agent_names)))
        result = reset_with_seed(self.env, seed)
        obs, info = unpack_result(result, "reset()", "observation", "info")
        # The old API's tuple of two agents' observations also unpacks.
        if not _is_info(info):
            raise UsageError(
                "reset() must return (observation, info), but its second value is a "
                f"{type(info).__name__}. {OLD_API_HINT}"
            )
        return TimeStep(*self._get_obs_and_masks(obs, info))

    def step(self, actions: Sequence[Any]) -> TimeStep:
        result = self.env.step(tuple(actions) if self._is_multi_agent else actions[0])
        obs, reward, terminated, truncated, info = unpack_result(
            result, "step()", *_STEP_FIELDS
        )
        is_per_agent = self._is_multi_agent and np.ndim(reward)
        rewards = self._key_by_index(reward, "rewards") if is_per_agent else {0: reward}
        team_reward = self.reduce_rewards(rewards, len(rewards))
        if self._is_multi_agent and not type(terminated) is type(truncated) is bool:
            terminated, truncated = self._apply_agent_flags(terminated, truncated)
        obs, masks = self._get_obs_and_masks(obs, info)
        if not (terminated or truncated):
            return TimeStep(obs, masks, team_reward, False, False, info, rewards)
        terminated = bool(terminated) and not self.is_timeout()
        return TimeStep(
            obs, masks, team_reward, terminated, not terminated, info, rewards
        )

    def _apply_agent_flags(self, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        """Remove the agents that have finished, and return the team's two flags."""
        terminated, truncated = (
            self._key_by_index(flags, "flags")
            if np.size(flags) > 1
            else dict.fromkeys(self._active, np.all(flags))
            for flags in (terminated, truncated)
        )
        remaining = [i for i in self._active if not (terminated[i] or truncated[i])]
        not_terminated = [i for i in self._active if not terminated[i]]
        self._active = remaining or not_terminated or self._active
        return not not_terminated, not remaining

    def _get_obs_and_masks(
        self, obs: Any, info: Any
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        masks = info.get(ACTION_MASK_KEY) if isinstance(info, dict) else None
        if not self._is_multi_agent:
            return {0: obs}, {0: masks}
        masks = {} if masks is None else self._key_by_index(masks, "action masks")
        observations = self._key_by_index(obs, "observations")
        if len(self._active) < len(observations):
            observations = {index: observations[index] for index in self._active}
        return observations, masks

    def _key_by_index(self, values: Any, field: str) -> dict[int, Any]:
        if len(values) != len(self.agent_names):
            raise UsageError(
                f"Expected {field} for {len(self.agent_names)} agents, got "
                f"{len(values)}."
            )
        return dict(enumerate(values))


def _is_info(info: Any) -> bool:
    entries = info if isinstance(info, list | tuple) else [info]
    return all(entry is None or isinstance(entry, Mapping) for entry in entries)


def _find_step_limit(env: Any) -> int | None:
    """Return the lowest limit of `env`'s spec, TimeLimit wrappers and gridworld."""
    gridworld = find_gridworld(env)
    limits = [
        gridworld and gridworld.step_limit,
        getattr(getattr(env, "spec", None), "max_episode_steps", None),
    ]
    for layer in iterate_layers(env):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            limits.append(layer._max_episode_steps)
    return min((int(limit) for limit in limits if limit), default=None)


def resolve_gym_factory(env_id: str) -> FactorySource:
    """Return the factory of a registered ID, of SOURCE:ID or of SOURCE:FACTORY.

    Raises:
        UsageError: If the ID is not registered with Gymnasium, or its package is not
            installed.
    """
    source, _, name = env_id.rpartition(":")
    if package := find_gym_package(env_id):
        try:
            importlib.import_module(package)
        except ModuleNotFoundError:
            raise UsageError(f"{name} needs a package: pip install {package}") from None
    elif source:
        module = imports.import_source(source)
        if name.isidentifier() and hasattr(module, name):
            return env_id
    if name not in gymnasium.registry:
        # Before Gym 0.24, the registry kept its dictionary in `env_specs`.
        registry = getattr(sys.modules.get("gym.envs"), "registry", {})
        if name in getattr(registry, "env_specs", registry):
            raise UsageError(f"{name} is registered with `gym`. {OLD_API_HINT}")
        suggestion = find_close_match(name, gymnasium.registry)
        raise UsageError(
            f"Gymnasium has no environment {name!r}."
            + (f" Did you mean {suggestion!r}?" if suggestion else "")
            + "\nIf importing a module registers it, use gym/MODULE:ID."
        )
    if source.endswith(".py"):
        return functools.partial(_import_and_make_env, source, name)
    return functools.partial(_make_env, gymnasium.registry[name])


def _import_and_make_env(file: str, env_id: str, /, **options: Any) -> gymnasium.Env:
    imports.import_source(file)
    return _make_env(gymnasium.registry[env_id], **options)


def _make_env(spec: EnvSpec, /, **options: Any) -> gymnasium.Env:
    # gymnasium.make keeps `max_episode_steps` for a TimeLimit, which cannot raise a
    # limit that the environment enforces itself.
    package = str(spec.entry_point).partition(".")[0]
    argument = LIMIT_ARGUMENTS.get(package, "max_episode_steps")
    if "max_episode_steps" in options and argument in spec.kwargs:
        kwargs = spec.kwargs | {argument: options["max_episode_steps"]}
        spec = dataclasses.replace(spec, kwargs=kwargs)
    # Gymnasium's checker does not accept a list of rewards.
    return gymnasium.make(spec, **{"disable_env_checker": True} | options)
