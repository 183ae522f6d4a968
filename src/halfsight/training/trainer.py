"""Rollouts and updates as one compiled program, sharded over a device mesh."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered
from jaxtyping import Array, Int, Key, PRNGKeyArray, PyTree, UInt32

from halfsight.core.learner import Learner, LearnerState
from halfsight.core.task import Task
from halfsight.core.types import View
from halfsight.methods.base_settings import MethodSettings
from halfsight.training.devices import DEVICE_AXIS, all_reduce_sum, get_compiler_options
from halfsight.training.replay import (
    MinibatchSampler,
    ReplaySampler,
    add_rollout,
    init_replay,
)
from halfsight.training.rollout import (
    CollectorState,
    Rollout,
    collect_rollout,
    init_collector,
)
from halfsight.training.state import (
    ALL_FINITE,
    TrainingProgress,
    TrainingState,
    check_finite,
    inspect_rollout,
    record_non_finite_loss,
)

TracedValues = dict[str, Array | np.number]


class Trainer:
    """Trains a learner on a task, by alternating rollouts and gradient updates.

    The settings determine the computation. The mesh affects only speed and rounding.
    Traced settings, such as learning rates, are arguments of the program.

    Args:
        task: The task to train on.
        learner: The method, built for `task` with `settings`.
        settings: The method's settings.
        mesh: The devices. Their count must divide `settings.envs` and `settings.batch`.
    """

    def __init__(
        self, task: Task, learner: Learner, settings: MethodSettings, mesh: Mesh
    ) -> None:
        self.task = task
        self.learner = learner
        self.settings = settings
        self.mesh = mesh
        self.rollout_length = settings.get_sequence_length(task.spec.limit)
        self.replay_capacity = math.ceil(
            settings.replay / (settings.envs * self.rollout_length)
        )
        self._env = task.make_sharded_env(settings.envs // mesh.size, mesh)
        self._env.keeps_state = settings.needs_state
        self._state_specs = self._make_partition_specs()
        self._jitted_init = jax.jit(
            self._shard_map(self._make_initial_state, P()),
            compiler_options=get_compiler_options(mesh, "once"),
        )
        self._compiler_options = get_compiler_options(
            mesh, "briefly" if settings.quick_start else "long"
        )
        self._jitted_train = jax.jit(
            self._shard_map(self._train_until, (self._state_specs, P(), P())),
            donate_argnums=0,
            compiler_options=self._compiler_options,
        )
        self._executable: Future[Compiled] | None = None

    def set_settings(self, settings: MethodSettings) -> None:
        """Select `settings`, which differ from the previous only in traced values."""
        make_learner = cast(Callable[..., Learner], type(self.learner))
        self.settings, self.learner = settings, make_learner(self.task, settings)

    def start_compilation(self) -> Future[Compiled]:
        """Start compiling on a background thread, to overlap the first evaluation.

        Tracing holds the GIL, so it is done on the calling thread. Later calls return
        the same future.
        """
        if self._executable is None:
            shapes = self.get_state_shapes()
            sharded_shapes = jax.tree.map(
                lambda shape, sharding: shape.update(sharding=sharding),
                shapes,
                jax.tree.broadcast(self._make_shardings(), shapes),
            )
            executor = ThreadPoolExecutor(1)
            self._executable = executor.submit(self._lower(sharded_shapes).compile)
            executor.shutdown(wait=False)
        return self._executable

    def init(self, seed: int) -> TrainingState:
        """Return the initial training state for `seed`."""
        return self._jitted_init(np.uint32(seed))

    def get_state_shapes(self) -> TrainingState:
        """Return the training state's shapes and dtypes, without allocating it."""
        return self._jitted_init.eval_shape(np.uint32(0))

    def shard_state(self, state: TrainingState) -> TrainingState:
        """Return `state` sharded over the mesh."""
        return jax.device_put(state, self._make_shardings())

    def advance(self, state: TrainingState, target_step: int) -> TrainingState:
        """Train one seed until its step count reaches or passes `target_step`.

        Args:
            state: The training state. Its buffers are donated, so it cannot be reused.
            target_step: A total number of environment steps.

        Returns:
            The new training state.

        Raises:
            TrainingError: See `check_state`.
        """
        [state] = self.advance_seeds([state], [target_step])
        self.check_state(state)
        return state

    def advance_seeds(
        self, states: Sequence[TrainingState], target_steps: Sequence[int]
    ) -> list[TrainingState]:
        """Call the compiled program. Pass each resulting state to `check_state`.

        This class takes exactly one seed, and `MultiSeedTrainer` takes several.

        Args:
            states: Each seed's training state, which cannot be reused afterwards.
            target_steps: Each seed's target step count.

        Returns:
            Each seed's new training state.
        """
        [state], [target_step] = states, target_steps
        # XLA returns empty arrays as replicated, whichever sharding was requested.
        state = self.shard_state(state)
        executable = self.start_compilation().result()
        return [executable(state, np.int32(target_step), self._get_traced_values())]

    def check_state(self, state: TrainingState) -> None:
        """Wait until `state` has been computed, and raise any error that stopped it.

        Raises:
            TrainingError: An external environment failed, or an observation, state,
                reward or loss was NaN or infinite.
        """
        jax.block_until_ready(state.progress.first_non_finite)
        # An environment's error also produces a NaN reward, so it takes precedence.
        self._env.raise_errors()
        check_finite(state.progress, self.learner.losses)

    def restore_envs(self, state: TrainingState) -> TrainingState:
        """Prepare a loaded `state`. External environments, being unsaved, are reset."""
        if self.task.pure:
            return state

        def reset_envs(state: TrainingState) -> TrainingState:
            key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), 1)
            keys = self._make_env_keys(key, jax.lax.axis_index(DEVICE_AXIS))
            return state._replace(
                collector_state=init_collector(self._env, self.learner, keys)
            )

        sharded_reset = self._shard_map(reset_envs, (self._state_specs,))
        return jax.jit(sharded_reset, donate_argnums=0)(state)

    def close(self) -> None:
        """Stop any environment workers. `init` and `restore_envs` start new ones."""
        self._env.close()

    def _lower(self, shapes: TrainingState) -> Lowered:
        return self._jitted_train.lower(shapes, np.int32(0), self._get_traced_values())

    def _get_traced_values(self) -> TracedValues:
        return {
            name: np.int32(value) if isinstance(value, int) else np.float32(value)
            for name, value in self.settings.get_traced_values().items()
        }

    def _bind_traced_values(self, values: TracedValues) -> "Trainer":
        """Return a copy of this trainer whose settings hold the tracers `values`."""
        trainer = copy.copy(self)
        trainer.set_settings(self.settings.model_copy(update=values))
        return trainer

    def _make_shardings(self) -> TrainingState:
        make_sharding = functools.partial(NamedSharding, self.mesh)
        return jax.tree.map(make_sharding, self._state_specs)

    def _make_partition_specs(self) -> TrainingState:
        """Shard the environments and their replay, and replicate the rest."""
        if self._env.batch_axis == 0:
            env_specs = P(DEVICE_AXIS)
        else:
            keys = jax.eval_shape(lambda: self._make_env_keys(jax.random.key(0), 0))
            shapes = jax.eval_shape(self._env.start, keys)
            env_specs = jax.tree.map(
                lambda x: P(*[None] * (x.ndim - 1), DEVICE_AXIS), shapes
            )
        replicated: Any = P()
        collector_specs: Any = (env_specs, P(DEVICE_AXIS), P(DEVICE_AXIS))
        replay_specs: Any = P(None, DEVICE_AXIS)
        return TrainingState(
            learner_state=replicated,
            collector_state=CollectorState(*collector_specs),
            replay=replay_specs,
            progress=replicated,
            loss_sums=replicated,
            key_data=replicated,
        )

    def _shard_map(
        self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree = None
    ) -> Callable[..., Any]:
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs or self._state_specs,
            check_vma=False,
        )

    def _make_env_keys(
        self, key: PRNGKeyArray, device_index: Array | int
    ) -> Key[Array, " env"]:
        """Derive keys from global environment indices, so no mesh changes them."""
        env_indices = device_index * self._env.size + jnp.arange(self._env.size)
        return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, env_indices)

    def _make_initial_state(self, seed: UInt32[Array, ""]) -> TrainingState:
        learner_key, env_key, key = jax.random.split(jax.random.key(seed), 3)
        learner_state = self.learner.init(learner_key)
        env_keys = self._make_env_keys(env_key, jax.lax.axis_index(DEVICE_AXIS))
        collector_state = init_collector(self._env, self.learner, env_keys)
        zero = jnp.int32(0)
        _, rollout, _ = jax.eval_shape(
            self._collect_rollout, learner_state, collector_state, zero, key
        )
        return TrainingState(
            learner_state,
            collector_state,
            init_replay(rollout, self.replay_capacity),
            TrainingProgress(zero, zero, zero, jnp.array([ALL_FINITE, 0])),
            jnp.zeros(len(self.learner.losses)),
            jax.random.key_data(key),
        )

    def _train_until(
        self, state: TrainingState, target_step: Int[Array, ""], values: TracedValues
    ) -> TrainingState:
        return jax.lax.while_loop(
            lambda state: state.progress.should_continue(target_step),
            self._bind_traced_values(values)._run_iteration,
            state,
        )

    def _run_iteration(self, state: TrainingState) -> TrainingState:
        """Collect one rollout, add it to replay, and run the updates that are due."""
        key = jax.random.wrap_key_data(state.key_data)
        key, rollout_key, update_key = jax.random.split(key, 3)
        steps, rollouts, updates, _ = state.progress
        collector_state, rollout, views = self._collect_rollout(
            state.learner_state, state.collector_state, steps, rollout_key
        )
        views, transitions = self._env.synchronise((views, rollout.transitions))
        steps, first_non_finite = inspect_rollout(views, transitions, steps)
        state = state._replace(
            collector_state=collector_state,
            replay=add_rollout(state.replay, rollout, rollouts),
            progress=TrainingProgress(steps, rollouts + 1, updates, first_non_finite),
            key_data=jax.random.key_data(key),
        )
        if self.learner.is_on_policy:
            # Updates must start from exactly the policy that collected the rollout.
            return self._update_normaliser(self._run_updates(state, update_key), views)
        return self._run_updates(self._update_normaliser(state, views), update_key)

    def _collect_rollout(
        self,
        learner_state: LearnerState,
        collector_state: CollectorState,
        start_step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[CollectorState, Rollout, View]:
        reset_key, step_key = jax.random.split(key)
        device_index = jax.lax.axis_index(DEVICE_AXIS)
        if self.settings.whole_episodes:
            reset_keys = self._make_env_keys(reset_key, device_index)
            collector_state = init_collector(self._env, self.learner, reset_keys)
        steps = start_step + self.settings.envs * jnp.arange(self.rollout_length)
        step_keys = self._make_env_keys(step_key, device_index)
        return collect_rollout(
            self._env, self.learner, learner_state, collector_state, steps, step_keys
        )

    def _update_normaliser(self, state: TrainingState, views: View) -> TrainingState:
        if not self.settings.normalise:
            return state
        learner_state = self.learner.update_normaliser(
            state.learner_state, views, all_reduce_sum
        )
        return state._replace(learner_state=learner_state)

    def _run_updates(self, state: TrainingState, key: PRNGKeyArray) -> TrainingState:
        steps, rollouts, updates, first_non_finite = state.progress
        target_updates = self.settings.count_updates_due(steps, rollouts)

        def run_update(index: Array, carry: tuple[LearnerState, Array, Array]) -> tuple:
            learner_state, loss_sums, first_non_finite = carry
            learner_key = jax.random.split(jax.random.fold_in(key, index))[1]
            sampler = self._make_sampler(state.replay, rollouts, index, key)
            learner_state, losses_by_name = self.learner.update(
                learner_state, sampler, all_reduce_sum, learner_key
            )
            losses = jnp.stack([losses_by_name[name] for name in self.learner.losses])
            first_non_finite = record_non_finite_loss(first_non_finite, losses, steps)
            return learner_state, loss_sums + losses, first_non_finite

        carry = (state.learner_state, state.loss_sums, first_non_finite)
        learner_state, loss_sums, first_non_finite = jax.lax.fori_loop(
            updates, target_updates, run_update, carry
        )
        progress = TrainingProgress(steps, rollouts, target_updates, first_non_finite)
        return state._replace(
            learner_state=learner_state, progress=progress, loss_sums=loss_sums
        )

    def _make_sampler(
        self, replay: Rollout, rollouts: Array, update_index: Array, key: PRNGKeyArray
    ) -> ReplaySampler:
        make_sampler, updates_per_key = ReplaySampler, 1
        if self.learner.is_on_policy:
            # The minibatches of an epoch share one key, and so one permutation.
            updates_per_key = self.settings.minibatches
            minibatch_index = update_index % updates_per_key
            make_sampler = functools.partial(
                MinibatchSampler, minibatch_index=minibatch_index
            )
        key = jax.random.fold_in(key, update_index // updates_per_key)
        return make_sampler(
            replay,
            rollouts,
            self._env,
            self.settings.batch,
            jax.random.split(key)[0],
            device_index=jax.lax.axis_index(DEVICE_AXIS),
            device_count=self.mesh.size,
        )
