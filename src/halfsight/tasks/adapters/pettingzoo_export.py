"""Exposes a task through PettingZoo's parallel API, for use in other libraries."""

import secrets
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Num, PRNGKeyArray
from pettingzoo import ParallelEnv

from halfsight.core.capabilities import SupportsDraw
from halfsight.core.task import Task
from halfsight.core.types import EnvState, Step
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.observations import ACTION_MASK_KEY


class TaskParallelEnv(ParallelEnv):
    """Every agent receives the team reward. The infos hold `action_mask` and `won`.

    Args:
        task: The task to expose.
        name: The value of `metadata["name"]`.
        render_mode: None, or "rgb_array" if `task` has a `draw` method.

    Raises:
        UsageError: If `render_mode` is not supported.
    """

    def __init__(self, task: Task, name: str, render_mode: str | None) -> None:
        modes = ["rgb_array"] * isinstance(task, SupportsDraw)
        if render_mode not in (None, *modes):
            raise UsageError(
                f"{name} supports the render modes {modes}, got {render_mode!r}."
            )
        spec = task.spec
        self.metadata = {"name": name, "render_modes": modes, "is_parallelizable": True}
        # Dead agents get no reward, so a mean must be over the agents that get one.
        self.metadata["shared_reward"] = True
        self.render_mode = render_mode
        self.possible_agents = task.names
        self.agents = []
        self.max_steps = spec.limit
        self.state_space = _make_unbounded_box(spec.state_size)
        self.observation_spaces = {
            agent: _make_unbounded_box(spec.obs_size) for agent in task.names
        }
        self.action_spaces = {
            agent: spaces.Discrete(spec.actions)
            if spec.bounds is None
            else spaces.Box(*spec.box[:, index], dtype=np.float32)
            for index, agent in enumerate(task.names)
        }
        self._task = task
        self._key: Any = None
        self._reset_fn, self._step_fn = self._reset_task, self._step_task
        if task.pure:
            self._reset_fn = jax.jit(self._reset_task)
            self._step_fn = jax.jit(self._step_task)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: Any = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None or self._key is None:
            seed = secrets.randbits(32) if seed is None else seed
            self._key = jax.random.key(np.uint32(seed % 2**32))
        self._key, self._env_state, step = self._reset_fn(self._key)
        self._previous_env_state, self._step_count = self._env_state, 0
        self._latest_step = _copy_to_numpy(step)
        self._finished_agents: set[str] = set()
        self.agents = self._list_alive_agents() or list(self.possible_agents)
        return self._get_observations(self.agents), self._get_infos(self.agents)

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        if not self.agents:
            raise UsageError("The episode has ended, or has not begun. Call reset().")
        self._previous_env_state = self._env_state
        self._step_count += 1
        self._key, self._env_state, step = self._step_fn(
            self._key, self._env_state, self._make_joint_action(actions)
        )
        step = self._latest_step = _copy_to_numpy(step)
        # An empty `agents` ends the episode, so keep the last ones until it terminates.
        alive = self._list_alive_agents() or ([] if step.terminated else self.agents)
        reported = [a for a in self.possible_agents if a in self.agents or a in alive]
        terminations = {a: bool(step.terminated) or a not in alive for a in reported}
        is_at_limit = self._task.has_limit and self._step_count >= self.max_steps
        is_timeout = bool(step.truncated) or is_at_limit
        truncations = {a: is_timeout and not terminations[a] for a in reported}
        self._finished_agents |= {
            agent for agent in reported if terminations[agent] or truncations[agent]
        }
        self.agents = [a for a in reported if a not in self._finished_agents]
        rewards = dict.fromkeys(reported, float(step.reward))
        obs, infos = self._get_observations(reported), self._get_infos(reported)
        return obs, rewards, terminations, truncations, infos

    def state(self) -> Float[np.ndarray, " state"]:
        return self._latest_step.state

    def render(self) -> Any:
        if self.render_mode is None or not isinstance(self._task, SupportsDraw):
            return None
        no_links = np.zeros((len(self.possible_agents),) * 2, bool)
        frame = self._task.draw(self._previous_env_state, self._env_state, no_links)
        return np.asarray(frame)

    def _reset_task(self, key: PRNGKeyArray) -> tuple[PRNGKeyArray, EnvState, Step]:
        key, reset_key = jax.random.split(key)
        return key, *self._task.reset(reset_key)

    def _step_task(
        self, key: PRNGKeyArray, env_state: EnvState, actions: Array | np.ndarray
    ) -> tuple[PRNGKeyArray, EnvState, Step]:
        key, step_key = jax.random.split(key)
        return key, *self._task.step(env_state, actions, step_key)

    def _make_joint_action(self, actions: dict) -> Num[np.ndarray, " agent ..."]:
        """An absent agent takes its first legal action, or its lower bound."""
        spec = self._task.spec
        if spec.bounds is None:
            joint_action = self._latest_step.legal.argmax(1).astype(np.int32)
        else:
            joint_action = spec.box[0].copy()
        for index, agent in enumerate(self.possible_agents):
            if agent in self.agents:
                if agent not in actions:
                    raise UsageError(f"{agent} is in `agents`, but not in `actions`.")
                joint_action[index] = actions[agent]
        return joint_action

    def _list_alive_agents(self) -> list[str]:
        pairs = zip(self.possible_agents, self._latest_step.alive, strict=True)
        return [a for a, alive in pairs if alive and a not in self._finished_agents]

    def _get_observations(self, agents: list[str]) -> dict[str, np.ndarray]:
        pairs = zip(self.possible_agents, self._latest_step.obs, strict=True)
        return {agent: obs for agent, obs in pairs if agent in agents}

    def _get_infos(self, agents: list[str]) -> dict[str, dict[str, Any]]:
        step, infos = self._latest_step, {agent: {} for agent in agents}
        masks = step.legal.astype(np.int8)
        for agent, mask in zip(self.possible_agents, masks, strict=True):
            if agent in infos and self._task.spec.bounds is None:
                infos[agent][ACTION_MASK_KEY] = mask
            if agent in infos and step.won is not None:
                infos[agent]["won"] = bool(step.won)
        return infos


def _copy_to_numpy(step: Step) -> Any:
    # These are writable copies, since other libraries modify arrays in place.
    return Step._make(None if field is None else np.array(field) for field in step)


def _make_unbounded_box(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)
