"""Estimates of a run's memory and time, from array shapes. Nothing is compiled."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfsight.core.learner import Learner
from halfsight.core.task import Task
from halfsight.core.types import Spec, View
from halfsight.methods.base_settings import MethodSettings
from halfsight.utils.trees import count_bytes, eval_shapes

# Vectors of size `width` that the backward pass stores for each agent and step.
_ACTIVATIONS_PER_STEP = 16
# A transition's float32 reward and its four boolean flags.
_REWARD_AND_FLAG_BYTES = 8
_SCHEDULE_SETTINGS = frozenset(
    {"envs", "chunk", "batch", "replay", "update_every", "epochs", "minibatches"}
)
# Python, JAX and the compiler.
_PROCESS_BYTES = 900_000_000
# Timings of one core of a recent x86 server.
_STARTUP_SECONDS = 25
_FLOPS_PER_SECOND = 30e9
_OPTIMISER_SECONDS = {"adam": 0.4e-3, "soap": 1.2e-3}
_ENV_SECONDS_PER_FEATURE = 2e-8


class MemoryEstimate(NamedTuple):
    """The approximate memory use of one seed, in bytes."""

    replay_bytes: int
    """The replay buffer."""
    batch_bytes: int
    """One training batch with its activations."""
    learner_bytes: int
    """Parameters, target networks and optimiser state."""

    def get_working_bytes(self, device_count: int = 1) -> int:
        """Return the size of all but replay. Each device holds two learner states."""
        return self.batch_bytes + 2 * device_count * self.learner_bytes

    def get_array_bytes(self, device_count: int = 1) -> int:
        """Return the size of all arrays. Checkpoints need a second copy of replay."""
        return 2 * self.replay_bytes + self.get_working_bytes(device_count)

    @property
    def total_bytes(self) -> int:
        """The memory of a process that trains this seed on one device."""
        return _PROCESS_BYTES + self.get_array_bytes()


class _LearnerSizes(NamedTuple):
    state_bytes: int
    carry_bytes: int
    action_and_extra_bytes: int


# Tracing takes tens of milliseconds, and a study may have thousands of cells.
_snapshot_bytes_cache: dict[Hashable, int] = {}
_learner_sizes_cache: dict[Hashable, _LearnerSizes] = {}


def estimate_run_memory(
    task: Task, learner: Learner, settings: MethodSettings
) -> MemoryEstimate:
    """Estimate the memory that training one seed needs, without allocating it.

    Args:
        task: The task to train on.
        learner: The method, built for `task` with `settings`.
        settings: The method's settings.

    Returns:
        The sizes of the replay buffer, a batch and the learner state.
    """
    spec, sequence_length = task.spec, settings.get_sequence_length(task.spec.limit)
    sizes = _trace_learner_sizes(spec, learner, settings)
    sequence_bytes = (
        (sequence_length + 1) * _trace_snapshot_bytes(task, settings.needs_state)
        + sequence_length * (sizes.action_and_extra_bytes + _REWARD_AND_FLAG_BYTES)
        + sizes.carry_bytes
    )
    rollout_count = math.ceil(settings.replay / (settings.envs * sequence_length))
    agent_floats = 2 * spec.obs_size + _ACTIVATIONS_PER_STEP * settings.width
    step_floats = spec.agents * agent_floats + 2 * spec.state_size
    batch_steps = (sequence_length + 1) * max(settings.batch, settings.envs)
    return MemoryEstimate(
        replay_bytes=rollout_count * settings.envs * sequence_bytes,
        batch_bytes=4 * batch_steps * step_floats,
        learner_bytes=sizes.state_bytes,
    )


def estimate_run_seconds(
    task: Task, learner: Learner, settings: MethodSettings, steps: int
) -> float:
    """Estimate a run's wall-clock time on one core, to within a factor of 2 or 3.

    Args:
        task: The task to train on. Its measured `step_seconds` is used, if it has one.
        learner: The method, built for `task` with `settings`.
        settings: The method's settings.
        steps: The budget, in environment steps.

    Returns:
        The time in seconds, including compilation.
    """
    spec = task.spec
    env_seconds = getattr(task, "step_seconds", None) or (
        _ENV_SECONDS_PER_FEATURE * spec.agents * spec.obs_size
    )
    actor_flops, update_flops = settings.estimate_flops(spec)
    actor_seconds = actor_flops / _FLOPS_PER_SECOND
    update_seconds = (
        _OPTIMISER_SECONDS[settings.optimiser] + update_flops / _FLOPS_PER_SECOND
    )
    step_seconds = env_seconds + actor_seconds + update_seconds / settings.update_every
    return _STARTUP_SECONDS + steps * step_seconds


def _trace_snapshot_bytes(task: Task, keeps_state: bool) -> int:
    spec = task.spec
    cache_key = (type(task), spec, spec.grids, task.has_joined_state, keeps_state)
    if cache_key not in _snapshot_bytes_cache:
        env = task.batched(1)
        env.keeps_state = keeps_state
        shapes = eval_shapes(lambda key: env.snapshot(env.start(key[None])))
        _snapshot_bytes_cache[cache_key] = count_bytes(shapes)
    return _snapshot_bytes_cache[cache_key]


def _trace_learner_sizes(
    spec: Spec, learner: Learner, settings: MethodSettings
) -> _LearnerSizes:
    def select_first_actions(key: jax.Array) -> tuple:
        legal = jnp.ones((spec.agents, spec.actions), bool)
        obs = jnp.zeros((spec.agents, spec.obs_size))
        view = View(obs, jnp.zeros(spec.state_size), legal, legal[:, 0])
        state = learner.init(key)
        actions, carry, extras = learner.select_actions(
            state, view, learner.reset(), jnp.int32(0), key
        )
        return state, carry, (actions, extras)

    factories = map(settings.get_plugin_factory, settings.get_plugin_references())
    shape_settings = repr(_select_shape_settings(settings))
    cache_key = (type(learner), type(settings), spec, shape_settings, *factories)
    if cache_key not in _learner_sizes_cache:
        sizes = map(count_bytes, eval_shapes(select_first_actions))
        _learner_sizes_cache[cache_key] = _LearnerSizes(*sizes)
    return _learner_sizes_cache[cache_key]


def _select_shape_settings(settings: MethodSettings) -> dict[str, object]:
    """Omit rates and schedules, which cannot change a learner's array shapes."""
    return {
        name: value
        for name, value in settings
        if name not in _SCHEDULE_SETTINGS
        and not name.endswith("_steps")
        and not isinstance(value, float)
    }
