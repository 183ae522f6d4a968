"""The adapter for PettingZoo's parallel API."""

from collections.abc import Mapping, Sequence
from typing import Any

from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.base import EnvAdapter, TimeStep, unpack_result
from halfsight.tasks.adapters.common.env_factory import EnvFactory
from halfsight.tasks.adapters.common.legacy import reset_with_seed
from halfsight.tasks.adapters.common.observations import ACTION_MASK_KEY, SpaceEncoder
from halfsight.tasks.adapters.common.wins import TEAM_WIN_KEYS, combine_wins, read_win
from halfsight.tasks.adapters.common.wrappers import iterate_layers

_STEP_FIELDS = ("observations", "rewards", "terminations", "truncations", "infos")
# `dict` comes first because `isinstance` is slow for an abstract class.
_MAPPING_TYPES = (dict, Mapping)
# The wrappers that mpe2 applies. None of them changes an observation or the state.
_MPE_WRAPPERS = {
    "aec_to_parallel_wrapper",
    "AssertOutOfBoundsWrapper",
    "ClipOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
}


class PettingZooAdapter(EnvAdapter):
    """Adapts a parallel environment, or an AEC one that is parallelizable.

    An agent's index is its position in `possible_agents`, whichever agents are present.
    """

    def __init__(self, env_factory: EnvFactory, seed: int) -> None:
        env = _to_parallel_env(env_factory.make_env())
        super().__init__(env, env_factory.settings)
        self._indices = {agent: i for i, agent in enumerate(env.possible_agents)}
        self.agent_names = [str(agent) for agent in self._indices]
        self.encoders = [
            SpaceEncoder(str(agent), _get_space(env, "observation", agent))
            for agent in self._indices
        ]
        self.action_space = JointActionSpace(
            self.agent_names,
            [_get_space(env, "action", agent) for agent in self._indices],
            self.settings.action_limit,
        )
        self._has_shared_reward = any(
            (getattr(layer, "metadata", None) or {}).get("shared_reward")
            for layer in iterate_layers(env)
        )
        self._agent_win_keys = [x for x in self.win_keys if x not in TEAM_WIN_KEYS]
        self._listed: list[Any] = []
        """The environment's `agents`. All of them are sent actions."""
        self._active: list[Any] = []
        """Those of them that have not been terminated or truncated."""
        self._departed_wins: dict[Any, bool | None] = {}
        """The agents that have left, each with any success that it reported."""
        # mpe2 makes its state by observing every agent a second time, with no padding.
        is_padded = len({encoder.size for encoder in self.encoders}) > 1
        self.state_equals_observations = _is_unmodified_mpe(env) and not is_padded
        self.expects_state = not self.state_equals_observations

    def reset(self, seed: int) -> TimeStep:
        result = reset_with_seed(self.env, seed)
        obs, infos = _unpack_mappings(result, "reset()", "observations", "infos")
        self._listed = self._active = self._read_agents()
        self._departed_wins = {}
        if not self._active:
            raise UsageError(
                "`agents` is empty after reset(). It must list the active agents."
            )
        return TimeStep(*self._get_obs_and_masks(self._active, obs, infos))

    def step(self, actions: Sequence[Any]) -> TimeStep:
        indices, was_active, was_listed = self._indices, self._active, self._listed
        result = self.env.step({agent: actions[indices[agent]] for agent in was_listed})
        obs, rewards, terminations, truncations, infos = _unpack_mappings(
            result, "step()", *_STEP_FIELDS
        )
        rewards = self._key_rewards_by_index(rewards)
        # Dividing by the agents present would reward a team for losing idle members.
        agent_count = len(rewards if self._has_shared_reward else indices)
        reward = self.reduce_rewards(rewards, agent_count)
        self._listed = self._read_agents()
        self._active = [
            agent
            for agent in self._listed
            if not (terminations.get(agent) or truncations.get(agent))
            and (agent in was_active or agent not in was_listed)
        ]
        if self._active:
            if self._active != was_active:
                self._record_departures(was_active, infos)
            obs, masks = self._get_obs_and_masks(self._active, obs, infos)
            return TimeStep(obs, masks, reward, False, False, infos, rewards)
        # Only the agents that a time limit stopped are bootstrapped.
        is_timeout = self.is_timeout()
        timed_out = [
            agent
            for agent in was_active
            if is_timeout or (truncations.get(agent) and not terminations.get(agent))
        ]
        observed = [agent for agent in timed_out or was_active if agent in obs]
        # With no final observation there is nothing to bootstrap from.
        truncated = bool(timed_out and observed)
        obs, masks = self._get_obs_and_masks(observed, obs, infos)
        return TimeStep(obs, masks, reward, not truncated, truncated, infos, rewards)

    def read_team_win(self, info: Any) -> bool | None:
        wins = dict(self._departed_wins)
        for agent, agent_info in info.items():
            if (win := read_win(agent_info, self.win_keys)) is not None:
                wins[agent] = win
        return combine_wins([read_win(info, self.win_keys), *wins.values()])

    def _key_rewards_by_index(self, rewards: Mapping) -> dict[int, Any]:
        """Keep the rewards of the agents that acted, and any other that is nonzero."""
        indices, active = self._indices, self._active
        if rewards and not any(agent in indices for agent in rewards):
            raise UsageError(
                f"step() returned rewards for {list(rewards)}, expected {active}."
            )
        return {
            indices[agent]: reward
            for agent, reward in rewards.items()
            if agent in indices and (agent in active or reward != 0)
        }

    def _record_departures(self, was_active: Sequence[Any], infos: Mapping) -> None:
        for agent in self._active:
            self._departed_wins.pop(agent, None)
        for agent in was_active:
            if agent in self._active:
                continue
            win = read_win(infos.get(agent), self._agent_win_keys)
            self._departed_wins[agent] = win
            if agent in self._listed:
                message = (
                    f"{agent} stays in `agents` after it is terminated or truncated. "
                    "It is treated as absent, and its actions are placeholders."
                )
                self.warnings[message] = None

    def _read_agents(self) -> list[Any]:
        agents = list(self.env.agents)
        for agent in agents:
            if agent not in self._indices:
                raise UsageError(
                    f"{agent} is in `agents`, but not in `possible_agents`."
                )
        return agents

    def _get_obs_and_masks(
        self, agents: Sequence[Any], obs: Mapping, infos: Mapping
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        observations, masks = {}, {}
        for agent in agents:
            if agent not in obs:
                raise UsageError(f"{agent} is in `agents`, but has no observation.")
            index = self._indices[agent]
            observations[index] = obs[agent]
            masks[index] = (infos.get(agent) or {}).get(ACTION_MASK_KEY)
        return observations, masks


def _is_unmodified_mpe(env: Any) -> bool:
    """Return whether `env` is one of mpe2's, with no custom wrapper or subclass."""
    layers = list(iterate_layers(env))
    *wrappers, innermost = map(type, layers)
    method_names = {"state", "observe", "step", "reset"}
    return (
        innermost.__module__.startswith("mpe2.")
        and all(x.__module__.startswith("pettingzoo.") for x in wrappers)
        and all(x.__name__ in _MPE_WRAPPERS for x in wrappers)
        and not any(method_names & vars(layer).keys() for layer in layers)
    )


def _to_parallel_env(env: Any) -> Any:
    if not getattr(env, "possible_agents", None):
        raise UsageError(
            f"The factory returned a {type(env).__name__} with no `possible_agents`, "
            "which a PettingZoo environment must set on construction."
        )
    if not hasattr(env, "agent_iter"):
        return env
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(
            "The factory returned a turn-based (AEC) environment. Use a factory for "
            "PettingZoo's parallel API, which is usually called parallel_env."
        )
    from pettingzoo.utils.conversions import aec_to_parallel

    return aec_to_parallel(env)


def _get_space(env: Any, prefix: str, agent: Any) -> Any:
    method = getattr(env, f"{prefix}_space", None)
    if callable(method):
        return method(agent)
    return getattr(env, f"{prefix}_spaces")[agent]


def _unpack_mappings(result: Any, method: str, *fields: str) -> tuple:
    values = unpack_result(result, method, *fields)
    for field, value in zip(fields, values, strict=True):
        if not isinstance(value, _MAPPING_TYPES):
            raise UsageError(
                f"{method} must return its {field} as a dict keyed by agent, got a "
                f"{type(value).__name__}."
            )
    return values
