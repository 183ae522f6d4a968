"""Predator-prey with a miscoordination penalty (Böhmer et al., 2020)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from halfsight.core.task import CompactVectorEnv, Task
from halfsight.core.types import Outcome, Spec, View

GRID_SIZE, SIGHT_RANGE, EPISODE_LIMIT = 10, 2, 200
TEAM_SIZE = 8
"""The number of predators, and also of prey."""
STAY, CATCH = 4, 5
_CATCH_REWARD = 10.0
ROW_STRIDE = GRID_SIZE + SIGHT_RANGE
"""A cell's index is `ROW_STRIDE * row + column`. The padding prevents wrap-around."""
REMOVED = -100 * ROW_STRIDE
"""The position of a caught prey, and of the predators that caught it."""
_CELLS = (ROW_STRIDE * np.arange(GRID_SIZE)[:, None] + np.arange(GRID_SIZE)).ravel()
_SIGHT_OFFSETS = np.arange(-SIGHT_RANGE, SIGHT_RANGE + 1)
_WINDOW_OFFSETS = ROW_STRIDE * _SIGHT_OFFSETS[:, None] + _SIGHT_OFFSETS
_MOVE_OFFSETS = np.array([1, ROW_STRIDE, -1, -ROW_STRIDE], np.int32)


class PredatorPreyState(NamedTuple):
    """The cell index of each predator (agent) and each prey, and the step count."""

    agents: Int[Array, "*batch agent"]
    prey: Int[Array, "*batch prey"]
    time: Int[Array, "*batch"]


class PredatorPrey(Task):
    """Eight predators on a 10 x 10 grid, which must catch prey in pairs.

    The actions are right, down, left, up, stay and catch. A catch by two or more
    adjacent predators gives a reward of 10, and removes them and the prey.

    Args:
        penalty: The reward for each prey that exactly one predator tries to catch.
    """

    spec = Spec(
        agents=TEAM_SIZE,
        obs_size=2 * _WINDOW_OFFSETS.size,
        state_size=2 * GRID_SIZE**2,
        actions=6,
        limit=EPISODE_LIMIT,
    )

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty

    def batched(self, size: int) -> CompactVectorEnv:
        return CompactVectorEnv(self, size)

    def start(self, key: PRNGKeyArray) -> PredatorPreyState:
        _, indices = jax.lax.top_k(jax.random.uniform(key, _CELLS.shape), 2 * TEAM_SIZE)
        agents, prey = jnp.asarray(_CELLS)[indices].reshape(2, TEAM_SIZE)
        return PredatorPreyState(agents, prey, jnp.int32(0))

    def advance(
        self,
        env_state: PredatorPreyState,
        actions: Int[Array, " agent"],
        key: PRNGKeyArray,
    ) -> tuple[PredatorPreyState, Outcome]:
        # Rows: the predators' move order, the prey's, and each direction's priority.
        samples = jax.random.uniform(key, (2 + len(_MOVE_OFFSETS), TEAM_SIZE))
        offsets = jnp.append(_MOVE_OFFSETS, jnp.zeros(2, jnp.int32))[actions]

        def move_agent(agents: Array, index: Array) -> tuple[Array, None]:
            target = agents[index] + offsets[index]
            is_free = _is_free(target[None], agents, env_state.prey)[0]
            should_move = (jnp.arange(TEAM_SIZE) == index) & is_free
            return jnp.where(should_move, target, agents), None

        def move_prey(
            positions: tuple[Array, Array], inputs: tuple[Array, Array]
        ) -> tuple[tuple[Array, Array], Array]:
            (agents, prey), (index, priorities) = positions, inputs
            neighbours = prey[index] + _MOVE_OFFSETS
            catchers = (actions == CATCH) & (agents[:, None] == neighbours[None]).any(1)
            catchers &= prey[index] != REMOVED
            is_free = _is_free(neighbours, agents, prey)
            target = neighbours[jnp.where(is_free, priorities, -1.0).argmax()]
            is_caught = catchers.sum() >= 2
            position = jnp.where(
                is_caught, REMOVED, jnp.where(is_free.any(), target, prey[index])
            )
            prey = jnp.where(jnp.arange(TEAM_SIZE) == index, position, prey)
            penalty = jnp.where(catchers.any(), self._penalty, 0.0)
            reward = jnp.where(is_caught, _CATCH_REWARD, penalty)
            return (jnp.where(catchers & is_caught, REMOVED, agents), prey), reward

        agents, _ = jax.lax.scan(move_agent, env_state.agents, jnp.argsort(samples[0]))
        (agents, prey), rewards = jax.lax.scan(
            move_prey,
            (agents, env_state.prey),
            (jnp.argsort(samples[1]), samples[2:].T),
        )
        terminated = (agents == REMOVED).all() | (prey == REMOVED).all()
        reward = rewards.sum()
        truncated = ~terminated & (env_state.time + 1 >= EPISODE_LIMIT)
        outcome = Outcome(reward, terminated, truncated)
        return PredatorPreyState(agents, prey, env_state.time + 1), outcome

    def observe(self, env_state: PredatorPreyState) -> View:
        alive = env_state.agents != REMOVED
        window = env_state.agents[:, None] + _WINDOW_OFFSETS.reshape(1, -1)
        neighbours = env_state.agents[:, None] + _MOVE_OFFSETS[None]
        can_catch = alive & _is_occupied(neighbours, env_state.prey).any(1)
        stay_and_catch_mask = jnp.stack([jnp.ones_like(alive), can_catch], 1)
        return View(
            jnp.where(alive[:, None], _encode_occupancy(window, env_state), 0.0),
            _encode_occupancy(jnp.asarray(_CELLS), env_state),
            jnp.concatenate([_is_on_grid(neighbours), stay_and_catch_mask], 1),
            alive,
        )


def _is_on_grid(cells: Int[Array, "*cell"]) -> Bool[Array, "*cell"]:
    return (
        (cells >= 0)
        & (cells < ROW_STRIDE * GRID_SIZE)
        & (cells % ROW_STRIDE < GRID_SIZE)
    )


def _is_occupied(
    cells: Int[Array, "*cell"], positions: Int[Array, " entity"]
) -> Bool[Array, "*cell"]:
    # Unrolled, because XLA is slow to reduce a short axis.
    matches = [cells == positions[i] for i in range(TEAM_SIZE)]
    return functools.reduce(jnp.logical_or, matches)


def _is_free(
    cells: Int[Array, " cell"], agents: Array, prey: Array
) -> Bool[Array, " cell"]:
    is_occupied = (cells[:, None] == jnp.append(agents, prey)[None]).any(1)
    return _is_on_grid(cells) & ~is_occupied


def _encode_occupancy(
    cells: Int[Array, "*batch cell"], env_state: PredatorPreyState
) -> Float[Array, "*batch _"]:
    channels = [
        _is_occupied(cells, positions)
        for positions in (env_state.agents, env_state.prey)
    ]
    return jnp.concatenate(channels, -1).astype(float)
