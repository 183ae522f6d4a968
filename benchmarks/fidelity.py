"""Compare the battle simulator with episodes of 3m recorded in StarCraft II.

    python benchmarks/fidelity.py DIRECTORY/starcraft/3m.npz

The simulator was fitted to the even-numbered episodes. The odd ones are held out.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from halfsight.core.types import Step
from halfsight.tasks.battle.actions import FIRST_TARGET_ACTION, NO_OP, STOP
from halfsight.tasks.battle.battle_state import BattleState
from halfsight.tasks.battle.reward import compute_outcome
from halfsight.tasks.battle.task import Battle

SPLITS = {
    "fitted": slice(0, None, 2),
    "held-out": slice(1, None, 2),
    "all": slice(None),
}
CHUNK_SIZE = 700
"""Environments per call. A fixed size needs only one compilation."""

Actions = Int[np.ndarray, "env agent"]
Policy = Callable[[Step, int, Int[np.ndarray, " env"]], Actions]
"""Maps the latest step, the time index and the episode indices to actions."""


class Recordings(NamedTuple):
    """Zero-padded episodes. Observations cover times 0 to `length` inclusive."""

    obs: Float[np.ndarray, "episode 61 3 30"]
    state: Float[np.ndarray, "episode 61 48"]
    avail_actions: Bool[np.ndarray, "episode 61 3 9"]
    actions: Int[np.ndarray, "episode 60 3"]
    reward: Float[np.ndarray, "episode 60"]
    length: Int[np.ndarray, " episode"]
    won: Bool[np.ndarray, " episode"]
    timed_out: Bool[np.ndarray, " episode"]

    @classmethod
    def load(cls, path: Path, split: str) -> "Recordings":
        with np.load(path) as file:
            return cls(*(file[name][SPLITS[split]] for name in cls._fields))

    def get_transition_indices(
        self,
    ) -> tuple[Int[np.ndarray, " step"], Int[np.ndarray, " step"]]:
        """Return the episode index and time index of every transition."""
        episode, time = np.nonzero(np.arange(60) < self.length[:, None])
        return episode, time


class ChunkedSimulator:
    """Runs `load_state` and `step` of 3m on any number of environments."""

    def __init__(self, seed: int = 0) -> None:
        self.task = Battle("3m")
        self._load = jax.jit(jax.vmap(self.task.load_state))
        self._step = jax.jit(jax.vmap(self.task.step))
        self._rng = np.random.default_rng(seed)

    def load(self, states: Float[np.ndarray, "env 48"]) -> tuple[BattleState, Step]:
        return self._map_chunks(self._load, states)

    def step(
        self, env_states: BattleState, actions: Actions
    ) -> tuple[BattleState, Step]:
        return self._map_chunks(self._step, env_states, actions.astype(np.int32))

    def _map_chunks(
        self, function: Callable, *inputs: object
    ) -> tuple[BattleState, Step]:
        env_count = len(jax.tree.leaves(inputs)[0])
        results = []
        for first_index in range(0, env_count, CHUNK_SIZE):
            rows = np.arange(first_index, first_index + CHUNK_SIZE) % env_count
            keys = self._rng.integers(2**32, size=(CHUNK_SIZE, 2), dtype=np.uint32)
            results.append(function(*_select_rows(inputs, rows), keys))
        return jax.tree.map(
            lambda *chunks: np.concatenate(chunks)[:env_count], *results
        )


def measure_view_error(
    simulator: ChunkedSimulator, recordings: Recordings
) -> dict[str, float]:
    """Measure 1: observations and masks rebuilt from each recorded state."""
    indices = np.nonzero(np.arange(61) <= recordings.length[:, None])
    _, step = simulator.load(recordings.state[indices])
    return {
        "observation error": np.abs(step.obs - recordings.obs[indices]).max(),
        "state error": np.abs(step.state - recordings.state[indices]).max(),
        "mask mismatches": (step.legal != recordings.avail_actions[indices]).sum(),
    }


def measure_outcome_error(
    simulator: ChunkedSimulator, recordings: Recordings
) -> dict[str, float]:
    """Measure 2: rewards and termination flags rebuilt from consecutive states."""
    episode, time = recordings.get_transition_indices()
    before, after = (
        jax.tree.map(
            jax.numpy.transpose, simulator.load(recordings.state[episode, t])[0]
        )
        for t in (time, time + 1)
    )
    after = after._replace(step_count=jax.numpy.asarray(time + 1))
    battle = simulator.task.simulator
    result = jax.jit(compute_outcome, static_argnums=(0, 1, 2))(
        battle.units, battle.settings, battle.limit, before, after
    )
    reward, *flags = map(np.asarray, result)
    # One recording stops early with both teams alive: neither terminated nor truncated.
    is_last, timed_out = (
        time + 1 == recordings.length[episode],
        recordings.timed_out[episode],
    )
    at_limit = time + 1 == battle.limit
    expected_flags = [
        is_last & ~timed_out,
        at_limit & timed_out,
        is_last & recordings.won[episode],
    ]
    return {
        "reward error": np.abs(reward - recordings.reward[episode, time]).max(),
        "termination mismatches": np.not_equal(flags, expected_flags).sum(),
    }


def measure_one_step_error(
    simulator: ChunkedSimulator, recordings: Recordings
) -> dict[str, float]:
    """Measures 3 and 4: positions and enemy health one step after each state."""
    episode, time = recordings.get_transition_indices()
    env_states, _ = simulator.load(recordings.state[episode, time])
    _, step = simulator.step(env_states, recordings.actions[episode, time])
    before, expected = (
        _decode_units(recordings.state[episode, t]) for t in (time, time + 1)
    )
    actual = _decode_units(step.state)

    position_error = np.linalg.norm(actual[..., 1:] - expected[..., 1:], axis=-1)
    # The state has no position for a unit that died only in the simulator.
    alive = (expected[..., 0] > 0) & (actual[..., 0] > 0)
    health_error = np.abs(actual - expected)[:, 3:, 0][before[:, 3:, 0] > 0]
    return {
        "ally position error": position_error[:, :3][alive[:, :3]].mean(),
        "enemy position error": position_error[:, 3:][alive[:, 3:]].mean(),
        "enemy health exact": (health_error < 1e-3).mean(),
        "enemy health error": health_error.mean(),
    }


def make_open_loop_policy(recordings: Recordings) -> Policy:
    """Measure 5: replay the recorded actions, ignoring the observations."""
    return lambda _, time, episodes: recordings.actions[episodes, time]


def make_nearest_neighbour_policy(recordings: Recordings) -> Policy:
    """Measure 6: each agent takes its action from the most similar recorded step."""

    def compute_features(
        obs: Float[np.ndarray, "step 3 30"],
        state: Float[np.ndarray, "step 48"],
        time: Int[np.ndarray, " step"],
    ) -> Float[np.ndarray, "3 step 40"]:
        last_action = state[:, 21:].reshape(-1, 3, 9)
        time_feature = (
            np.minimum(time, 8)[:, None, None].repeat(3, 1).astype(np.float32)
        )
        return np.concatenate([obs, last_action / 2, time_feature / 2], -1).swapaxes(
            0, 1
        )

    episode, time = recordings.get_transition_indices()
    features = compute_features(
        recordings.obs[episode, time], recordings.state[episode, time], time
    )
    agent_datasets = []
    for points, actions in zip(
        features, recordings.actions[episode, time].T, strict=True
    ):
        points, first_index = np.unique(points, axis=0, return_index=True)
        agent_datasets.append(
            (points, np.square(points).sum(1) / 2, actions[first_index])
        )

    def act(step: Step, time: int, episodes: Int[np.ndarray, " env"]) -> Actions:
        times = np.full(len(episodes), time)
        queries = compute_features(np.asarray(step.obs), np.asarray(step.state), times)
        agent_actions = []
        for query, (points, half_norm, actions) in zip(
            queries, agent_datasets, strict=True
        ):
            similarity = query @ points.T
            similarity -= half_norm
            agent_actions.append(actions[similarity.argmax(1)])
        return np.stack(agent_actions, 1)

    return act


def evaluate_policy(
    simulator: ChunkedSimulator, recordings: Recordings, policy: Policy, start: int = 1
) -> dict[str, float]:
    """Run `policy` from every episode's recorded state at time `start`."""
    env_count = len(recordings.length)
    returns, won = np.zeros(env_count), np.zeros(env_count, bool)
    length, first_damage = np.zeros(env_count), np.full(env_count, np.inf)
    running = np.arange(env_count)
    env_states, step = simulator.load(recordings.state[:, start])
    for time in range(start, simulator.task.spec.limit):
        actions = _replace_illegal_actions(policy(step, time, running), step)
        env_states, step = simulator.step(env_states, actions)
        returns[running] += step.reward
        won[running], length[running] = step.won, time + 1
        damaged = running[(_decode_units(step.state)[..., 0] < 44).any(1)]
        first_damage[damaged] = np.minimum(first_damage[damaged], time + 1)
        active = ~np.asarray(step.terminated)
        running, env_states, step = _select_rows((running, env_states, step), active)
        if not active.any():
            break
    return {
        "win rate": won.mean(),
        "return": returns.mean(),
        "median length": np.median(length),
        "first damage step": first_damage[np.isfinite(first_damage)].mean(),
    }


def summarise_recordings(recordings: Recordings) -> dict[str, float]:
    """Return the metrics of `evaluate_policy` for the recordings themselves."""
    damaged = (_decode_units(recordings.state)[..., 0] < 44).any(-1)
    return {
        "win rate": recordings.won.mean(),
        "return": recordings.reward.sum(1).mean(),
        "median length": np.median(recordings.length),
        "first damage step": damaged.argmax(1).mean(),
    }


def _replace_illegal_actions(actions: Actions, step: Step) -> Actions:
    """Replace an illegal action with an attack on the nearest legal enemy, or stop."""
    legal, obs = np.asarray(step.legal), np.asarray(step.obs)
    attackable = legal[..., FIRST_TARGET_ACTION:]
    nearest = np.where(attackable, obs[..., 5:19:5], np.inf).argmin(-1)
    fallback = np.where(attackable.any(-1), FIRST_TARGET_ACTION + nearest, STOP)
    is_legal = np.take_along_axis(legal, actions[..., None], -1)[..., 0]
    return np.where(is_legal, actions, np.where(step.alive, fallback, NO_OP))


def _decode_units(
    state: Float[np.ndarray, "*batch 48"],
) -> Float[np.ndarray, "*batch 6 3"]:
    """Decode health, x and y of the allies and then the enemies."""
    columns = [0, 2, 3, 4, 6, 7, 8, 10, 11, *range(12, 21)]
    units = state[..., columns].reshape(*state.shape[:-1], 6, 3)
    return units * [45, 28, 28] + [0, 16, 16]


def _select_rows(tree: tuple, rows: Shaped[np.ndarray, " row"]) -> tuple:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("recordings", type=Path, help="path of 3m.npz")
    parser.add_argument("--part", choices=SPLITS, default="held-out")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    recordings = Recordings.load(options.recordings, options.part)
    simulator = ChunkedSimulator(options.seed)
    open_loop, nearest_neighbour = (
        make_open_loop_policy(recordings),
        make_nearest_neighbour_policy(recordings),
    )
    results = {
        "1 views": measure_view_error(simulator, recordings),
        "2 outcomes": measure_outcome_error(simulator, recordings),
        "3, 4 one step": measure_one_step_error(simulator, recordings),
        "StarCraft II": summarise_recordings(recordings),
        "5 open loop": evaluate_policy(simulator, recordings, open_loop),
        "6 imitation": evaluate_policy(simulator, recordings, nearest_neighbour),
        "5 from step 0": evaluate_policy(simulator, recordings, open_loop, start=0),
        "6 from step 0": evaluate_policy(
            simulator, recordings, nearest_neighbour, start=0
        ),
    }
    print(f"{len(recordings.length)} episodes ({options.part})")
    for measure, metrics in results.items():
        line = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        print(f"{measure:15} {line}")


if __name__ == "__main__":
    main()
