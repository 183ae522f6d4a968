"""Several seeds vectorised with `vmap`, for a device that one seed would not fill."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered
from jaxtyping import Array, Int

from halfsight.core.learner import Learner
from halfsight.core.task import Task
from halfsight.methods.base_settings import MethodSettings
from halfsight.training.state import TrainingProgress, TrainingState
from halfsight.training.trainer import TracedValues, Trainer
from halfsight.utils.trees import tree_index


class MultiSeedTrainer(Trainer):
    """Trains up to `seed_count` seeds in one compiled program.

    Args:
        task: The task to train on. It must be pure.
        learner: The method, built for `task` with `settings`.
        settings: The method's settings.
        mesh: The devices, which all the seeds share.
        seed_count: The size of the vectorised seed axis.
    """

    def __init__(
        self,
        task: Task,
        learner: Learner,
        settings: MethodSettings,
        mesh: Mesh,
        seed_count: int,
    ) -> None:
        super().__init__(task, learner, settings, mesh)
        self._seed_count = seed_count

    def advance_seeds(
        self, states: Sequence[TrainingState], target_steps: Sequence[int]
    ) -> list[TrainingState]:
        """Train all seeds until one reaches its target or records a non-finite value.

        A seed may thus stop short of its target, but never runs past the step at which
        it would stop alone. Pass each resulting state to `check_state`.

        Args:
            states: The training states of at most `seed_count` seeds.
            target_steps: Each seed's target step count.

        Returns:
            Each seed's new training state.
        """
        states, active_seed_count = list(map(self.shard_state, states)), len(states)
        # Pad the batch to `seed_count` with copies of the first seed, to avoid
        # recompilation.
        padding = self._seed_count - active_seed_count
        padded_states = (*states, *[states[0]] * padding)
        targets = np.array([*target_steps, *[target_steps[0]] * padding], np.int32)
        executable = self.start_compilation().result()
        new_states = executable(padded_states, targets, self._get_traced_values())
        return list(new_states[:active_seed_count])

    def _lower(self, shapes: TrainingState) -> Lowered:
        specs = (self._state_specs,) * self._seed_count
        sharded_train = self._shard_map(
            self._train_seeds_until, (specs, P(), P()), specs
        )
        return jax.jit(sharded_train, compiler_options=self._compiler_options).lower(
            (shapes,) * self._seed_count,
            np.zeros(self._seed_count, np.int32),
            self._get_traced_values(),
        )

    def _train_seeds_until(
        self,
        states: tuple[TrainingState, ...],
        target_steps: Int[Array, " seed"],
        values: TracedValues,
    ) -> tuple[TrainingState, ...]:
        should_continue = jax.vmap(TrainingProgress.should_continue)
        stacked_state = jax.lax.while_loop(
            lambda state: should_continue(state.progress, target_steps).all(),
            jax.vmap(self._bind_traced_values(values)._run_iteration),
            jax.tree.map(lambda *leaves: jnp.stack(leaves), *states),
        )
        return tuple(tree_index(stacked_state, i) for i in range(self._seed_count))
