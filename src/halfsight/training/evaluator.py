"""The evaluator: runs complete episodes without exploration, and averages metrics."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, Key, Num, PRNGKeyArray, UInt32

from halfsight.core.actions import sample_legal_actions
from halfsight.core.capabilities import SupportsIntrinsicReward, SupportsOracleRoute
from halfsight.core.task import Task, make_endless_episode_error
from halfsight.core.types import Carry, Controller, EnvState, Outcome, Spec, View
from halfsight.metrics import (
    EPISODE_LENGTH,
    INTRINSIC_RETURN,
    RETURN,
    ROUTING_ACCURACY,
    WIN_RATE,
)
from halfsight.networks.communication.presence import is_present, mask_absent
from halfsight.networks.controllers.base import get_channel, get_routing
from halfsight.training.devices import DEVICE_AXIS, get_compiler_options, is_cpu
from halfsight.utils.summation import add_compensated
from halfsight.utils.trees import tree_repeat

# Parallel environments per device. All wait for the longest episode, so a CPU has few.
_MAX_CPU_ENVS = 32
_MAX_ACCELERATOR_ENVS = 1024
# Separates evaluation keys from the training keys of the same seed.
_EVALUATION_STREAM = 0x7E57
# The denominator of the routing accuracy: oracle routes with both agents present.
_ROUTE_COUNT = "route_count"

MetricSums = dict[str, Float[Array, " episode"]]


class RandomController(eqx.Module):
    """Each agent samples uniformly from its legal actions, or within the bounds."""

    spec: Spec = eqx.field(static=True)

    def reset(self) -> None:
        return None

    def select_actions(
        self, view: View, carry: None, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], None]:
        if self.spec.bounds is None:
            return sample_legal_actions(view.legal, key), carry
        low, high = self.spec.box
        return jax.random.uniform(key, view.legal.shape, float, low, high), carry


def get_metric_keys(task: Task, controller: Controller) -> list[str]:
    """Return the keys of the metrics that `Evaluator` reports for `controller`."""
    channel = get_channel(controller)
    has_oracle_route = isinstance(task, SupportsOracleRoute)
    has_intrinsic_reward = isinstance(task, SupportsIntrinsicReward)
    is_reported = {
        RETURN: True,
        EPISODE_LENGTH: True,
        WIN_RATE: task.can_win,
        ROUTING_ACCURACY: channel.selects_senders and has_oracle_route,
        INTRINSIC_RETURN: channel.stores_inbox and has_intrinsic_reward,
    }
    return [metric.key for metric in is_reported if is_reported[metric]]


def _get_sum_keys(task: Task, controller: Controller) -> list[str]:
    keys = get_metric_keys(task, controller)
    return [*keys, _ROUTE_COUNT] if ROUTING_ACCURACY.key in keys else keys


class _EvalState(NamedTuple):
    env_states: EnvState
    view: View
    carries: tuple[Carry, ...]
    sums: MetricSums
    residuals: MetricSums
    """The rounding error of each of `sums`."""
    running: Bool[Array, " episode"]
    time: Int[Array, ""]


class Evaluator:
    """Runs exactly one episode per environment, so short ones are not over-counted.

    Args:
        task: The task to evaluate on.
        episodes: The number of episodes in an evaluation.
        mesh: The devices over which the episodes are sharded.
    """

    def __init__(self, task: Task, episodes: int, mesh: Mesh) -> None:
        self.task = task
        self.episodes = episodes
        max_envs = task.max_eval_envs or (
            _MAX_CPU_ENVS if is_cpu(mesh) else _MAX_ACCELERATOR_ENVS
        )
        self._round_count = math.ceil(episodes / (max_envs * mesh.size))
        envs_per_device = math.ceil(episodes / (self._round_count * mesh.size))
        self._env = task.make_sharded_env(envs_per_device, mesh)
        self._round_size = self._env.size * mesh.size
        self._jitted_run_round = jax.jit(
            jax.shard_map(
                self._run_round,
                mesh=mesh,
                in_specs=(P(), P(), P(), P(DEVICE_AXIS)),
                out_specs=P(DEVICE_AXIS),
                check_vma=False,
            ),
            compiler_options=get_compiler_options(mesh, "briefly"),
        )

    def evaluate(
        self, controllers: Sequence[Controller], seed: int, evaluation_index: int = 0
    ) -> list[dict[str, float]]:
        """Evaluate each of `controllers` on the same episodes.

        Args:
            controllers: The controllers. Only the first may have a medium.
            seed: With `evaluation_index`, it determines the episodes' random keys.
            evaluation_index: Distinguishes the evaluations of one seed.

        Returns:
            For each controller, the mean of each metric over the episodes, by key.

        Raises:
            UsageError: If the task states no step limit and an episode does not end.
        """
        stream = np.array([seed, evaluation_index], np.uint32)
        return [
            self._evaluate_controller(tuple(controllers), index, stream)
            for index in range(len(controllers))
        ]

    def close(self) -> None:
        """Close the environments."""
        self._env.close()

    def _evaluate_controller(
        self, controllers: tuple[Controller, ...], index: int, stream: np.ndarray
    ) -> dict[str, float]:
        episodes = np.arange(self._round_count * self._round_size, dtype=np.uint32)
        rounds = []
        for episode_indices in episodes.reshape(self._round_count, -1):
            sums = self._jitted_run_round(
                controllers, np.int32(index), stream, episode_indices
            )
            rounds.append(jax.device_get(sums))
            self._env.raise_errors()
            max_length = rounds[-1][EPISODE_LENGTH.key].max()
            if not self.task.has_limit and max_length >= self.task.spec.limit:
                raise make_endless_episode_error(self.task.spec.limit)
        means = {}
        for key in _get_sum_keys(self.task, controllers[index]):
            episode_sums = np.concatenate([sums[key] for sums in rounds])
            means[key] = float(episode_sums[: self.episodes].mean(dtype=np.float64))
        if route_count := means.pop(_ROUTE_COUNT, 0):
            means[ROUTING_ACCURACY.key] /= route_count
        return means

    def _run_round(
        self,
        controllers: tuple[Controller, ...],
        controller_index: Int[Array, ""],
        stream: UInt32[Array, " 2"],
        episode_indices: UInt32[Array, " episode"],
    ) -> MetricSums:
        env = self._env
        key = jax.random.fold_in(jax.random.key(stream[0]), _EVALUATION_STREAM)
        key = jax.random.fold_in(key, stream[1])
        start_keys, episode_keys = _split_keys(
            jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, episode_indices)
        )
        compute_increments = jax.vmap(
            functools.partial(_compute_increments, self.task, controllers[0])
        )

        def step_envs(state: _EvalState) -> _EvalState:
            fold_in_time = jax.vmap(jax.random.fold_in, in_axes=(0, None))
            action_keys, env_keys = _split_keys(fold_in_time(episode_keys, state.time))
            actions, carries = _select_actions(
                controllers, controller_index, state, action_keys
            )
            env_states, outcome = env.advance(state.env_states, actions, env_keys)
            view = env.observe(env_states)
            increments = compute_increments(state.view, carries[0], outcome, view)
            sums, residuals = {}, {}
            for name, total in state.sums.items():
                increment = increments[name].astype(float)
                sums[name], residuals[name] = add_compensated(
                    total,
                    state.residuals[name],
                    jnp.where(state.running, increment, 0.0),
                )
            running = state.running & ~outcome.terminated & ~outcome.truncated
            return _EvalState(
                env_states, view, carries, sums, residuals, running, state.time + 1
            )

        env_states = env.start(start_keys)
        sum_keys = _get_sum_keys(self.task, controllers[0])
        zeros = dict.fromkeys(sum_keys, jnp.zeros(env.size))
        initial_state = _EvalState(
            env_states,
            env.observe(env_states),
            tuple(
                tree_repeat(controller.reset(), env.size) for controller in controllers
            ),
            zeros,
            zeros,
            jnp.ones(env.size, bool),
            jnp.int32(0),
        )
        limit = self.task.spec.limit
        return jax.lax.while_loop(
            lambda state: state.running.any() & (state.time < limit),
            step_envs,
            initial_state,
        ).sums


def _compute_increments(
    task: Task,
    controller: Controller,
    view: View,
    carry: Carry,
    outcome: Outcome,
    next_view: View,
) -> dict[str, Array]:
    """Return what one step of one environment adds to each of the metric sums."""
    increments = {RETURN.key: outcome.reward, EPISODE_LENGTH.key: jnp.ones(())}
    if outcome.won is not None:
        done = outcome.terminated | outcome.truncated
        increments[WIN_RATE.key] = outcome.won & done
    keys, routing = (
        get_metric_keys(task, controller),
        get_routing(controller, view, carry),
    )
    if ROUTING_ACCURACY.key in keys:
        obs = mask_absent(view)
        oracle_route = cast(SupportsOracleRoute, task).oracle_route
        expected = oracle_route(obs).reshape(len(obs), -1)
        is_correct = (expected[:, :, None] == routing.senders[:, None]).any(-1)
        is_routable = view.alive[:, None] & is_present(obs)[expected]
        increments[ROUTING_ACCURACY.key] = (is_correct & is_routable).sum()
        increments[_ROUTE_COUNT] = is_routable.sum()
    if INTRINSIC_RETURN.key in keys and routing.inbox is not None:
        intrinsic_reward = cast(SupportsIntrinsicReward, task).intrinsic_reward
        rewards = intrinsic_reward(next_view, routing.inbox)
        increments[INTRINSIC_RETURN.key] = rewards.mean()
    return increments


def _split_keys(keys: Key[Array, " episode"]) -> Key[Array, "2 episode"]:
    return jax.vmap(jax.random.split, out_axes=1)(keys)


def _select_actions(
    controllers: tuple[Controller, ...],
    controller_index: Int[Array, ""],
    state: _EvalState,
    keys: Key[Array, " episode"],
) -> tuple[Num[Array, "episode agent ..."], tuple[Carry, ...]]:
    """Run one controller. All share a program, so that the task is compiled once."""
    carries = state.carries

    def run_controller(index: int) -> tuple[Array, tuple[Carry, ...]]:
        play = jax.vmap(controllers[index].select_actions)
        actions, carry = play(state.view, carries[index], keys)
        return actions, (*carries[:index], carry, *carries[index + 1 :])

    branches = [functools.partial(run_controller, i) for i in range(len(controllers))]
    return jax.lax.switch(controller_index, branches)
