"""The `Task` and `VectorEnv` interfaces to the batched battle simulator."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from halfsight.core.task import Task, VectorEnv, make_first_step, to_typed_key
from halfsight.core.types import Controller, Outcome, Step, View
from halfsight.errors import UsageError
from halfsight.tasks.battle import global_state, maps, observation, state_loading
from halfsight.tasks.battle.battle_state import BattleState
from halfsight.tasks.battle.focus_fire import FocusFire
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.battle.simulator import Simulator
from halfsight.tasks.battle.snapshot import Snapshot, make_snapshot

if TYPE_CHECKING:
    from PIL.Image import Image

Tree = TypeVar("Tree")

# The simulator is a static argument, so a task and its vector environments share
# compiled functions.
_jit_static_first = functools.partial(jax.jit, static_argnums=0)


class Battle(Task):
    """A SMAC scenario (Samvelyan et al., 2019), simulated in JAX.

    Observations, global state, actions, masks and rewards follow SMAC's definitions.

    Args:
        map_name: A built-in map such as `3m`, a custom one such as `2s3z_vs_8m`, or a
            `Map`.
        settings: The task's settings; None selects the defaults.

    Raises:
        UsageError: If `map_name` is unknown, or its armies are invalid.
    """

    can_win = True

    def __init__(
        self, map_name: str | maps.Map, settings: BattleSettings | None = None
    ) -> None:
        battle_map = maps.load_map(map_name) if isinstance(map_name, str) else map_name
        self.simulator = Simulator(battle_map, settings or BattleSettings())
        self.spec = observation.make_spec(self.simulator)

    def start(self, key: PRNGKeyArray) -> BattleState:
        return _start_unbatched(self.simulator, key)

    def advance(
        self, env_state: BattleState, actions: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[BattleState, Outcome]:
        return _advance_unbatched(self.simulator, env_state, actions, key)

    def observe(self, env_state: BattleState) -> View:
        return _observe_unbatched(self.simulator, env_state)

    def load_state(
        self, vector: Array | np.ndarray | Sequence, key: PRNGKeyArray
    ) -> tuple[BattleState, Step]:
        """Start an episode from a SMAC global state.

        The global state omits the enemies' targets and cooldowns. Each enemy targets
        the nearest ally in its scan range, and gets a random cooldown if any unit is
        damaged.

        Args:
            vector: The global state, of shape [`spec.state_size`].
            key: The PRNG key for the omitted fields.

        Returns:
            The environment state and the episode's first step.

        Raises:
            UsageError: If `vector` has the wrong shape. Outside `jit` and `vmap`, also
                if it is not finite or its unit types are in the wrong order.
        """
        array = jnp.asarray(vector, jnp.float32)
        if array.shape != (self.spec.state_size,):
            raise UsageError(
                f"Expected a state vector of shape ({self.spec.state_size},), got "
                f"{array.shape}. Check which map it was recorded on, "
                "and use jax.vmap to load a batch."
            )
        if not isinstance(array, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                global_state.validate_state(self.simulator.units, np.asarray(array))
        env_state = _load_unbatched(self.simulator, array, key)
        return env_state, make_first_step(self.observe(env_state), self.can_win)

    def get_scripts(self) -> Mapping[str, Controller]:
        return {"focus-fire": FocusFire(self.simulator.units)}

    def draw(
        self, before: BattleState, env_state: BattleState, links: np.ndarray
    ) -> "Image":
        from halfsight.tasks.battle.drawing import draw_battle

        return draw_battle(self.simulator, *jax.device_get((before, env_state)))

    def batched(self, size: int) -> "BattleVectorEnv":
        return BattleVectorEnv(self, size)


class BattleVectorEnv(VectorEnv):
    """A batch of battles, with the batch axis last so that XLA vectorises along it."""

    batch_axis = -1

    def __init__(self, task: Battle, size: int) -> None:
        super().__init__(task, size)
        self.simulator = task.simulator

    def start(self, keys: Key[Array, " batch"]) -> BattleState:
        return _start(self.simulator, keys)

    def advance(
        self,
        env_states: BattleState,
        actions: Int[Array, "batch agent"],
        keys: Key[Array, " batch"],
    ) -> tuple[BattleState, Outcome]:
        return _advance(self.simulator, env_states, actions.T, keys)

    def observe(self, env_states: BattleState) -> View:
        return self.rebuild_views(self.snapshot(env_states))

    def snapshot(self, env_states: BattleState) -> Snapshot:
        return _make_snapshot(self.simulator.units, env_states)

    def rebuild_views(self, snapshots: Float[Array, "*batch snapshot"]) -> View:
        *batch_shape, snapshot_size = snapshots.shape
        views = _compute_view(self.simulator, snapshots.reshape(-1, snapshot_size))
        return jax.tree.map(
            lambda leaf: leaf.reshape(*batch_shape, *leaf.shape[1:]), views
        )


_start = _jit_static_first(Simulator.start)
_advance = _jit_static_first(Simulator.advance)
_make_snapshot = _jit_static_first(make_snapshot)
_compute_view = _jit_static_first(observation.compute_view)


@_jit_static_first
def _start_unbatched(simulator: Simulator, key: PRNGKeyArray) -> BattleState:
    return _remove_batch_axis(simulator.start(to_typed_key(key)[None]), -1)


@_jit_static_first
def _advance_unbatched(
    simulator: Simulator,
    env_state: BattleState,
    actions: Int[Array, " agent"],
    key: PRNGKeyArray,
) -> tuple[BattleState, Outcome]:
    env_states, batch_actions = _add_batch_axis((env_state, actions))
    keys = to_typed_key(key)[None]
    return _remove_batch_axis(simulator.advance(env_states, batch_actions, keys), -1)


@_jit_static_first
def _observe_unbatched(simulator: Simulator, env_state: BattleState) -> View:
    snapshots = make_snapshot(simulator.units, _add_batch_axis(env_state))
    return _remove_batch_axis(observation.compute_view(simulator, snapshots), 0)


@_jit_static_first
def _load_unbatched(
    simulator: Simulator, vector: Float[Array, " state"], key: PRNGKeyArray
) -> BattleState:
    keys = to_typed_key(key)[None]
    env_states = state_loading.load_battle_state(simulator, vector[None], keys)
    return _remove_batch_axis(env_states, -1)


def _add_batch_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[..., None], tree)


def _remove_batch_axis(tree: Tree, axis: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf.squeeze(axis), tree)
