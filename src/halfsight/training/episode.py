"""Runs one episode step by step on the host, for `check` and `watch`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jaxtyping import Array, Num, PRNGKeyArray

from halfsight.core.task import Task, make_endless_episode_error
from halfsight.core.types import Carry, Controller, EnvState, Step, View


class EpisodeStep(NamedTuple):
    """The state of an episode after a reset or a step."""

    env_state: EnvState
    step: Step
    carry: Carry
    """The controller's carry after it acted on `previous_view`."""
    previous_view: View | None = None
    """The view on which the controller last acted, or None after the reset."""


class EpisodeStepper:
    """Runs `controller` in a single environment of `task`."""

    def __init__(self, task: Task, controller: Controller) -> None:
        self._task, self._controller = task, controller
        maybe_jit: Callable = jax.jit if task.pure else lambda function: function
        self._reset_env, self._step_env = maybe_jit(task.reset), maybe_jit(task.step)
        self._jitted_select_actions = jax.jit(self._select_actions)

    def run_episode(self, key: PRNGKeyArray) -> Iterator[EpisodeStep]:
        """Yield the reset and then each step, until the episode or `spec.limit` ends.

        Raises:
            UsageError: If the task states no step limit and the episode does not end.
        """
        key, reset_key = jax.random.split(key)
        env_state, step = self._reset_env(reset_key)
        carry = self._controller.reset()
        yield EpisodeStep(env_state, step, carry)
        for _ in range(self._task.spec.limit):
            # A host task's `Step` has the environment's raw values, offsets included.
            view = View(*step[:4]) if self._task.pure else self._task.observe(env_state)
            actions, carry, key, env_key = self._jitted_select_actions(view, carry, key)
            env_state, step = self._step_env(env_state, actions, env_key)
            yield EpisodeStep(env_state, step, carry, view)
            if step.terminated or step.truncated:
                return
        if not self._task.has_limit:
            raise make_endless_episode_error(self._task.spec.limit)

    def _select_actions(
        self, view: View, carry: Carry, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], Carry, PRNGKeyArray, PRNGKeyArray]:
        key, action_key, env_key = jax.random.split(key, 3)
        return *self._controller.select_actions(view, carry, action_key), key, env_key
