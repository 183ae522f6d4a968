"""`Task`, an environment as pure functions, and `VectorEnv`, a batch of them."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Key, Num, PRNGKeyArray

from halfsight.core.capabilities import SupportsIntrinsicReward, SupportsOracleRoute
from halfsight.core.layout import ObservationField, ObservationLayout
from halfsight.core.offsets import shift_nonzero
from halfsight.core.snapshots import PackedView, concatenate_obs, pack_view
from halfsight.core.types import (
    Controller,
    EnvState,
    Outcome,
    Snapshot,
    Spec,
    Step,
    View,
)
from halfsight.errors import UsageError
from halfsight.utils.trees import tree_where

Actions = Array | np.ndarray | Sequence
_Task = TypeVar("_Task")

MAX_EPISODE_STEPS = 100_000
"""`Spec.limit` of an external environment whose step limit is unknown."""


class Task(abc.ABC):
    """A cooperative multi-agent environment, written for one instance.

    A subclass sets `spec`, and implements `start`, `advance` and `observe` as pure JAX
    functions of an environment state, which is any pytree of arrays. Halfsight
    vectorises and compiles them.
    """

    spec: Spec
    """The sizes of its observations, state and actions."""
    can_win: bool = False
    """Whether `Outcome.won` is set, so that a win rate is logged."""
    origin: tuple[Any, Mapping[str, Any]] | None = None
    """The name or factory, and the options, that `make_task` made it from."""
    pure: bool = True
    """Whether its whole state is a pytree, so that it can be compiled and saved."""
    setup_warnings: tuple[str, ...] = ()
    """Warnings that `check` and the start of training show."""
    max_eval_envs: int | None = None
    """Maximum parallel evaluation environments per device. None selects a default."""
    has_limit: bool = True
    """Whether `spec.limit` is known. If not, it is `MAX_EPISODE_STEPS`: the task never
    truncates an episode by itself, and an evaluation episode that long is an error."""
    has_joined_state: bool = False
    """Whether the state is the concatenated observations."""

    constructor_arguments: ClassVar[tuple[tuple[Any, ...], dict[str, Any]]]
    """The positional and keyword arguments of an instance, which a run records."""

    def __new__(cls: type[_Task], *arguments: Any, **keywords: Any) -> _Task:
        # Python stops checking this for a class that overrides `__new__`.
        if (arguments or keywords) and cls.__init__ is object.__init__:
            raise UsageError(f"{cls.__name__} takes no arguments, and so no options.")
        task = object.__new__(cls)
        # A subclass may be a frozen dataclass.
        object.__setattr__(task, "constructor_arguments", (arguments, keywords))
        return task

    @abc.abstractmethod
    def start(self, key: PRNGKeyArray) -> EnvState:
        """Return the environment state at the start of an episode.

        Args:
            key: The source of all the episode's initial randomness.
        """

    @abc.abstractmethod
    def advance(
        self, env_state: EnvState, actions: Num[Array, " agent ..."], key: PRNGKeyArray
    ) -> tuple[EnvState, Outcome]:
        """Apply one joint action. It never resets by itself.

        Args:
            env_state: What `start` or the previous call returned.
            actions: int32 [agent] or, with `spec.bounds`, float32 [agent, action].
            key: The source of all the step's randomness.

        Returns:
            The next state, with the same shapes and dtypes, and the step's `Outcome`.
        """

    @abc.abstractmethod
    def observe(self, env_state: EnvState) -> View:
        """Return the observations, global state and masks of `env_state`."""

    @property
    def capabilities(self) -> frozenset[str]:
        """The features that it supports, among those that some methods require."""
        supported = {
            "discrete": self.spec.bounds is None,
            "intrinsic_reward": isinstance(self, SupportsIntrinsicReward),
            "oracle_route": isinstance(self, SupportsOracleRoute),
        }
        return frozenset(
            name for name, is_supported in supported.items() if is_supported
        )

    @property
    def names(self) -> list[str]:
        """The agents' names, in the order of the agent axis."""
        return [f"agent_{index}" for index in range(self.spec.agents)]

    @property
    def observation_layout(self) -> ObservationLayout:
        """Each agent's observation fields. A run records them, and refuses others."""
        return dict.fromkeys(self.names, (ObservationField("", (self.spec.obs_size,)),))

    def get_properties(self) -> dict[str, str]:
        """Return the properties that `check` cannot measure in random episodes."""
        return {"state": "its own", "reward": "one for the team"}

    def get_warnings(self) -> Iterable[str]:
        """Return warnings about the latest step that a `Step` would not show."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release the resources that `reset` acquired."""

    def request_stop(self) -> None:  # noqa: B027
        """Make stalled calls to external environments raise `StallError`."""

    def drop_state(self) -> None:  # noqa: B027
        """Stop reading the state if that costs time. `spec.state_size` becomes 1."""

    def adopt_inputs(self, spec: Spec) -> None:  # noqa: B027
        """Encode observations and states as they were for a policy with this `spec`."""

    def get_scripts(self) -> Mapping[str, Controller]:
        """Return the task's own scripted policies, by name."""
        return {}

    def batched(self, size: int) -> "VectorEnv":
        """Return a vector environment of `size` independent instances.

        Its `reset(key)` and `step(env_states, actions, key)` take one key, and add a
        leading batch axis to actions and steps.
        """
        return VectorEnv(self, size)

    def make_sharded_env(self, size: int, mesh: Mesh) -> "VectorEnv":
        """Return a vector environment of `size` instances on each device of `mesh`."""
        return self.batched(size)

    def reset(self, key: PRNGKeyArray) -> tuple[EnvState, Step]:
        """Start an episode.

        Args:
            key: A JAX random key.

        Returns:
            The environment state, and a `Step` with zero reward.
        """
        env_state = self.start(key)
        view = _restore_offsets(self.observe(env_state), self.spec)
        return env_state, make_first_step(view, self.can_win)

    def step(
        self, env_state: EnvState, actions: Actions, key: PRNGKeyArray
    ) -> tuple[EnvState, Step]:
        """Apply one joint action. It never resets by itself.

        Args:
            env_state: What `reset` or the previous call returned.
            actions: Integers [agent] or, with `spec.bounds`, numbers [agent, action].
            key: A JAX random key.

        Returns:
            The next environment state, and its `Step`.

        Raises:
            UsageError: If `actions` has the wrong shape or dtype.
        """
        env_state, outcome = self.advance(
            env_state, _validate_actions(actions, self.spec), key
        )
        return env_state, Step(
            *_restore_offsets(self.observe(env_state), self.spec), *outcome
        )


class VectorEnv:
    """A batch of environments of one task.

    Everything but the environment states has a leading batch axis. A task subclasses
    this to lay those out more efficiently, or to store less than a `View` in replay.

    Each environment has its own key, so its trajectory does not depend on how the
    batch is sharded over devices.
    """

    batch_axis: int = 0
    """The batch axis of every array in the environment states: 0 or -1."""
    keeps_state: bool = True
    """Whether snapshots of views hold the state. If not, it is rebuilt as zeros."""

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.size = size

    def start(self, keys: Key[Array, " batch"]) -> EnvState:
        return jax.vmap(self.task.start)(keys)

    def advance(
        self,
        env_states: EnvState,
        actions: Num[Array, "batch agent ..."],
        keys: Key[Array, " batch"],
    ) -> tuple[EnvState, Outcome]:
        return jax.vmap(self.task.advance)(env_states, actions, keys)

    def observe(self, env_states: EnvState) -> View:
        return jax.vmap(self.task.observe)(env_states)

    def snapshot(self, env_states: EnvState) -> Snapshot:
        """Return what replay stores of `env_states`, with a leading batch axis."""
        view = self.observe(env_states)
        uint8_grids = [grid for grid in self.task.spec.grids if grid.is_uint8]
        # A joined state would be a float32 copy of the uint8 grids.
        if not self.keeps_state or (uint8_grids and self.task.has_joined_state):
            view = view._replace(state=None)
        return pack_view(view, uint8_grids) if uint8_grids else view

    def rebuild_views(self, snapshots: Snapshot) -> View:
        """Return the views of `snapshots`, whose batch may have any size."""
        is_packed = isinstance(snapshots, PackedView)
        obs = concatenate_obs(snapshots) if is_packed else snapshots.obs
        state, shape = snapshots.state, (len(obs), self.task.spec.state_size)
        if state is None:
            state = obs.reshape(shape) if self.keeps_state else jnp.zeros(shape)
        return View(obs, state, snapshots.legal, snapshots.alive)

    def restart(
        self,
        env_states: EnvState,
        mask: Bool[Array, " batch"],
        keys: Key[Array, " batch"],
    ) -> EnvState:
        """Reset the environments where `mask` is true."""
        return tree_where(mask, self.start(keys), env_states, self.batch_axis)

    def synchronise(self, rollout: Any) -> Any:
        """Return `rollout` once every device has finished collecting."""
        return rollout

    def raise_errors(self) -> None:
        """Raise any error that a host callback recorded during the last call."""

    def close(self) -> None:
        """Release the resources that `start` acquired."""

    def reset(self, key: PRNGKeyArray) -> tuple[EnvState, Step]:
        env_states = self.start(self._split_key(key))
        view = _restore_offsets(self.observe(env_states), self.task.spec)
        return env_states, make_first_step(view, self.task.can_win)

    def step(
        self, env_states: EnvState, actions: Actions, key: PRNGKeyArray
    ) -> tuple[EnvState, Step]:
        actions = _validate_actions(actions, self.task.spec, self.size)
        env_states, outcome = self.advance(env_states, actions, self._split_key(key))
        view = _restore_offsets(self.observe(env_states), self.task.spec)
        return env_states, Step(*view, *outcome)

    def _split_key(self, key: PRNGKeyArray) -> Key[Array, " batch"]:
        return jax.random.split(to_typed_key(key), self.size)


class CompactVectorEnv(VectorEnv):
    """Stores environment states in replay, for tasks whose views are larger."""

    def snapshot(self, env_states: EnvState) -> Snapshot:
        return env_states

    def rebuild_views(self, snapshots: Snapshot) -> View:
        return self.observe(snapshots)


def make_endless_episode_error(step_count: int) -> UsageError:
    """Return the error for an episode that has not ended and has no known limit."""
    return UsageError(
        f"An episode had not ended after {step_count:,} steps, and the environment "
        "states no step limit. Set one with --task.step-limit."
    )


def make_unmasked_view(
    spec: Spec, obs: Float[Array, "agent feature"], state: Float[Array, " state"]
) -> View:
    """Return a view in which every agent is alive and every action is legal."""
    legal = jnp.ones((spec.agents, spec.actions), bool)
    return View(obs, state, legal, legal[:, 0])


def to_typed_key(key: PRNGKeyArray) -> Key[Array, ""]:
    """Return a typed key, from that of `jax.random.key` or `jax.random.PRNGKey`."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def make_first_step(view: View, can_win: bool) -> Step:
    """Return an episode's first `Step`, with zero reward and no ending."""
    false = jnp.zeros(view.alive.shape[:-1], bool)
    return Step(*view, jnp.zeros(false.shape), false, false, false if can_win else None)


def _restore_offsets(view: View, spec: Spec) -> View:
    """Return the environment's own values, as NumPy float64 where it has offsets."""
    fields: dict[str, Any] = {}
    if spec.obs_offsets:
        fields["obs"] = shift_nonzero(np.asarray(view.obs), spec.dense_obs_offsets)
    if spec.state_offsets:
        fields["state"] = shift_nonzero(
            np.asarray(view.state), spec.dense_state_offsets
        )
    return view._replace(**fields)


def _validate_actions(actions: Actions, spec: Spec, *batch: int) -> Num[Array, "..."]:
    array = jnp.asarray(actions)
    if spec.bounds is None:
        expected, shape = "integers", (*batch, spec.agents)
        has_valid_dtype = jnp.issubdtype(array.dtype, jnp.integer)
    else:
        expected, shape, has_valid_dtype = (
            "numbers",
            (*batch, spec.agents, spec.actions),
            True,
        )
    if array.shape != shape or not has_valid_dtype:
        raise UsageError(
            f"Actions must be {expected} of shape {shape}, "
            f"not {array.dtype} of shape {array.shape}."
        )
    return array.astype(jnp.int32 if spec.bounds is None else float)
