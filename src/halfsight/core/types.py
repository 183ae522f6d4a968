"""The types that pass between a task and a controller."""

import dataclasses
from numbers import Integral
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray, Shaped

from halfsight.core.grids import parse_grids
from halfsight.core.offsets import Offsets, densify_offsets
from halfsight.errors import UsageError

# Opaque pytrees, whose structure each task or controller defines.
EnvState: TypeAlias = Any
Snapshot: TypeAlias = Any
Carry: TypeAlias = Any
Blocks: TypeAlias = tuple[tuple[int, int, int], ...]
"""Runs of equally sized items in an observation: (first feature, item count, size)."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The sizes of a task, and optional structure of its observations.

    Raises:
        UsageError: If a size is below 1, or another field does not fit the sizes.
    """

    agents: int
    """The number of agents."""
    obs_size: int
    """The number of features in each agent's observation."""
    state_size: int
    """The number of features in the global state."""
    actions: int
    """The number of discrete actions or, with `bounds`, the action dimension."""
    limit: int
    """The episode limit: the maximum number of steps in an episode."""
    bounds: Any = None
    """For continuous actions, a (low, high) pair for each dimension or, where agents
    differ, a list of such pairs for each agent."""
    anonymous: bool = False
    """Whether networks are denied the agent's index."""
    talk_flag: int | None = None
    """If agents take turns on one channel: the feature that is 1 for those on it."""
    sets: Any = dataclasses.field(default=(), compare=False)
    """Blocks of interchangeable entities in an observation, each as (first feature,
    entity count, features per entity)."""
    targets: Any = dataclasses.field(default=(), compare=False)
    """Blocks of entities that consecutive actions target, each as (first action, first
    feature, entity count, features per entity)."""
    grids: Any = dataclasses.field(default=(), compare=False)
    """The images and grids in an observation, each as a `Grid`."""
    has_aligned_fields: bool = False
    """Whether an adapter moved fields, so that each has one position for all agents."""
    obs_offsets: Offsets = ()
    """What an adapter subtracts from observations before it casts them to float32."""
    state_offsets: Offsets = ()
    """The same for the state, which is one row."""

    def __post_init__(self) -> None:
        for field in ("agents", "obs_size", "state_size", "actions", "limit"):
            if (size := getattr(self, field)) < 1:
                raise UsageError(f"Spec.{field} must be at least 1, got {size}.")
        if self.talk_flag is not None and not 0 <= self.talk_flag < self.obs_size:
            raise UsageError(
                f"talk_flag must be a feature's index, from 0 to {self.obs_size - 1}, "
                f"not {self.talk_flag}."
            )
        self._check_sets()
        self._check_targets()
        object.__setattr__(self, "grids", parse_grids(self.grids, self.obs_size))
        if self.bounds is None:
            return
        box = np.array(self.bounds, float)
        has_valid_shape = box.shape in (
            (self.actions, 2),
            (self.agents, self.actions, 2),
        )
        if not (
            has_valid_shape and np.isfinite(box).all() and (np.diff(box) >= 0).all()
        ):
            raise UsageError(
                f"bounds must be {self.actions} finite (low, high) pairs, one for "
                f"each action dimension, with low at most high, not {self.bounds}."
            )
        # A spec is a static argument, so it has to be hashable.
        object.__setattr__(self, "bounds", _to_tuples(box.tolist()))

    def _check_sets(self) -> None:
        blocks = _to_integer_table(self.sets, 3)
        if blocks is None or not self._are_ordered_blocks(blocks):
            raise UsageError(
                "sets must be (first feature, entity count, entity size) blocks that "
                f"follow one another within {self.obs_size} features, not {self.sets}."
            )
        object.__setattr__(self, "sets", _to_tuples(blocks.tolist()))

    def _check_targets(self) -> None:
        blocks = _to_integer_table(self.targets, 4)
        if (
            blocks is None
            or not self._are_ordered_blocks(blocks[:, 1:])
            or ((blocks[:, 0] < 0) | (blocks[:, 0] + blocks[:, 2] > self.actions)).any()
        ):
            raise UsageError(
                "targets must be (first action, first feature, entity count, entity "
                f"size) blocks, in order and within {self.obs_size} features, "
                f"each within {self.actions} actions, not {self.targets}."
            )
        object.__setattr__(self, "targets", _to_tuples(blocks.tolist()))

    def _are_ordered_blocks(self, blocks: Shaped[np.ndarray, "block 3"]) -> bool:
        starts, items, sizes = blocks.T
        edges = np.column_stack([starts, starts + items * sizes]).ravel()
        is_ordered = (np.diff([0, *edges, self.obs_size]) >= 0).all()
        return bool(is_ordered and (blocks[:, 1:] > 0).all())

    def extend_obs(self, feature_count: int) -> "Spec":
        """Return this spec with `feature_count` features appended to an observation."""
        return dataclasses.replace(self, obs_size=self.obs_size + feature_count)

    @property
    def dense_obs_offsets(self) -> Float[np.ndarray, "agent feature"]:
        return densify_offsets(self.obs_offsets, (self.agents, self.obs_size))

    @property
    def dense_state_offsets(self) -> Float[np.ndarray, " state"]:
        return densify_offsets(self.state_offsets, (1, self.state_size))[0]

    @property
    def box(self) -> Float[np.ndarray, "2 agent action"]:
        """The lower and upper bounds of continuous actions."""
        pairs = np.array(self.bounds, np.float32)
        return np.moveaxis(
            np.broadcast_to(pairs, (self.agents, self.actions, 2)), -1, 0
        )


def _to_integer_table(
    rows: Any, columns: int
) -> Shaped[np.ndarray, "row column"] | None:
    """Return `rows` as an array of Python integers, or None if they are not that."""
    table = np.array(rows or np.zeros((0, columns), int), object)
    is_integer = all(isinstance(x, Integral) for x in table.flat)
    is_valid = is_integer and table.shape[1:] == (columns,)
    return np.asarray(np.frompyfunc(int, 1, 1)(table)) if is_valid else None


def _to_tuples(values: Any) -> Any:
    return tuple(map(_to_tuples, values)) if isinstance(values, list) else values


class View(NamedTuple):
    """What a task shows of one environment state. Only training may read `state`."""

    obs: Float[Array, "*batch agent feature"]
    """Each agent's observation."""
    state: Float[Array, "*batch state"]
    """The global state."""
    legal: Bool[Array, "*batch agent action"]
    """The action mask. It is ignored for continuous actions."""
    alive: Bool[Array, "*batch agent"]
    """Which agents are present."""


class Outcome(NamedTuple):
    """The result of one joint action."""

    reward: Float[Array, "*batch"]
    """The team's reward."""
    terminated: Bool[Array, "*batch"]
    """Whether the episode ended in a terminal state, whose value is zero."""
    truncated: Bool[Array, "*batch"]
    """Whether the episode hit a time limit, past which learners bootstrap."""
    won: Bool[Array, "*batch"] | None = None
    """Whether the episode ended in a win. Required if `Task.can_win` is true."""


class Step(NamedTuple):
    """The fields of a `View`, then those of the `Outcome` that led to it."""

    obs: Float[Array, "*batch agent feature"]
    state: Float[Array, "*batch state"]
    legal: Bool[Array, "*batch agent action"]
    alive: Bool[Array, "*batch agent"]
    reward: Float[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]
    won: Bool[Array, "*batch"] | None = None


@runtime_checkable
class Controller(Protocol):
    """A pytree that selects a team's actions in one environment."""

    def reset(self) -> Carry:
        """Return the recurrent state at the start of an episode."""
        ...

    def select_actions(
        self, view: View, carry: Carry, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        """Return each agent's action, and the next recurrent state."""
        ...
