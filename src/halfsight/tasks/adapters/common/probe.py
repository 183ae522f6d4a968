"""Probes a Python environment with random actions, for its sizes and properties."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from halfsight.core.grids import fits_uint8
from halfsight.core.offsets import find_offsets
from halfsight.core.task import MAX_EPISODE_STEPS
from halfsight.tasks.adapters.common.base import EnvAdapter
from halfsight.tasks.adapters.common.episode_runner import EnvInfo, EpisodeRunner
from halfsight.tasks.adapters.common.opposition import describe_opposed_rewards
from halfsight.tasks.adapters.common.state import flatten_state
from halfsight.tasks.vector.rows import RowLayout

# The first episode is abandoned once it has exceeded both of these.
_MIN_EPISODE_STEPS = 10_000
_EPISODE_TIMEOUT_SECONDS = 10
# Short episodes are repeated for this many steps, as only some may report a win.
_WIN_PROBE_STEPS = 200
_RANGE_PROBE_STEPS = 200
_REWARD_PROBE_STEPS = 1500
_REWARD_PROBE_TIMEOUT_SECONDS = 5


class ProbeResult(NamedTuple):
    """What `probe_env` measured."""

    env_info: EnvInfo
    warnings: list[str]
    step_seconds: float | None = None
    """The mean duration of a step, or None if no step was taken."""
    has_agent_rewards: bool = False
    """Whether there are several agents, each with an individual reward."""
    endless_step_count: int = 0
    """With no step limit, the steps of a first episode that did not end, or else 0."""


class _FeatureRanges:
    """The minimum and maximum nonzero value of each column, over the first steps."""

    def __init__(self, env_info: EnvInfo) -> None:
        self._low, self._high = np.full((2, env_info.row_layout.width), np.nan)

    def track_row(
        self, row: Float[np.ndarray, " column"], step_counts: Iterator[int]
    ) -> Iterator[int]:
        """Yield `step_counts`, and update the ranges from `row` after each step."""
        for step_count in step_counts:
            if step_count <= _RANGE_PROBE_STEPS:
                np.fmin(self._low, row, out=self._low, where=row != 0)
                np.fmax(self._high, row, out=self._high, where=row != 0)
            yield step_count

    def confirm_uint8_grids(self, env_info: EnvInfo) -> EnvInfo:
        """Keep a grid as float32 if its extremes contradict its uint8 space."""
        extremes = env_info.row_layout.split(np.stack([self._low, self._high]))
        obs = np.nan_to_num(extremes.obs)
        structure = env_info.structure.restrict_uint8(lambda x: fits_uint8(x, obs))
        return env_info.with_structure(structure)

    def add_offsets(self, env_info: EnvInfo) -> EnvInfo:
        low, high = map(env_info.row_layout.split, (self._low, self._high))
        env_info = env_info._replace(obs_offsets=find_offsets(low.obs, high.obs))
        if not env_info.has_state:
            return env_info
        offsets = find_offsets(low.state[None], high.state[None])
        return env_info._replace(state_offsets=offsets)


def probe_env(adapter: EnvAdapter) -> ProbeResult:
    """Run random episodes, to find the sizes, the offsets and whether wins exist.

    A StarCraft II environment is not reset or stepped: its declared sizes are used.
    """
    env_info, warnings = _read_env_info(adapter), list(adapter.action_space.warnings)
    settings = adapter.settings
    if adapter.expects_state and not (env_info.has_state or settings.joined_state):
        warnings.append(
            "The environment has no state(), so teachers, mixers and critics get the "
            "concatenated observations, and no privileged information."
        )
    if adapter.is_starcraft:
        return ProbeResult(env_info, warnings)
    runner, ranges = _make_runner(adapter, env_info), _FeatureRanges(env_info)
    step_counts = ranges.track_row(runner.row, _run_random_episodes(runner, env_info))
    start_time = time.perf_counter()
    step_count = 0
    for step_count in itertools.islice(step_counts, MAX_EPISODE_STEPS):
        has_timed_out = time.perf_counter() - start_time > _EPISODE_TIMEOUT_SECONDS
        if runner.is_done or (
            step_count >= _MIN_EPISODE_STEPS and (has_timed_out or env_info.step_limit)
        ):
            break
    step_seconds = (time.perf_counter() - start_time) / step_count
    endless_step_count = 0 if runner.is_done or env_info.step_limit else step_count
    has_agent_rewards = len(adapter.agent_names) > 1 and (
        not adapter.has_team_reward or len(runner.timestep.agent_rewards) > 1
    )
    # `check` and training report an error in a later episode, with its location.
    with contextlib.suppress(Exception):
        while runner.won is None and step_count < _WIN_PROBE_STEPS:
            step_count = next(step_counts)
    can_win = bool(settings.win_key) or runner.won is not None
    return ProbeResult(
        ranges.add_offsets(ranges.confirm_uint8_grids(env_info))._replace(
            can_win=can_win
        ),
        [*warnings, *adapter.warnings],
        step_seconds,
        has_agent_rewards,
        endless_step_count,
    )


def probe_rewards(adapter: EnvAdapter, env_info: EnvInfo) -> list[str]:
    """Run enough random steps to detect opposed rewards, and return any warnings."""
    rewards = np.full((_REWARD_PROBE_STEPS, len(adapter.agent_names)), np.nan)
    deadline = time.perf_counter() + _REWARD_PROBE_TIMEOUT_SECONDS
    runner = _make_runner(adapter, env_info)
    step_counts = _run_random_episodes(runner, env_info)
    # As in `probe_env`, an error is left for `check` or training to locate.
    with contextlib.suppress(Exception):
        for row, _ in zip(rewards, step_counts, strict=False):
            for index, reward in runner.timestep.agent_rewards.items():
                row[index] = np.asarray(reward).item()
            if time.perf_counter() > deadline:
                break
    opposition = describe_opposed_rewards(adapter.agent_names, rewards)
    return [*adapter.warnings, *([opposition] if opposition else [])]


def _read_env_info(adapter: EnvAdapter) -> EnvInfo:
    """Return the sizes and the step limit, with `can_win` assumed to be true."""
    if adapter.is_starcraft:
        state_size = 0 if adapter.settings.joined_state else adapter.declared_state_size
    else:
        adapter.reset(0)
        state = adapter.probe_state()
        state_size = 0
        if state is not None:
            state_size = adapter.declared_state_size or flatten_state(state).size
    structure = adapter.read_structure(align=adapter.settings.align_fields)
    layout = RowLayout(
        agents=len(adapter.agent_names),
        obs_size=0,
        state_size=state_size,
        actions=adapter.action_space.max_size,
    )
    step_limit = adapter.settings.step_limit or adapter.declared_step_limit
    env_info = EnvInfo(layout, bool(state_size), step_limit, True, structure)
    return env_info.with_structure(structure)


def _make_runner(adapter: EnvAdapter, env_info: EnvInfo) -> EpisodeRunner:
    row = np.zeros(env_info.row_layout.width, np.float64)
    # Without grids, a value that uint8 cannot represent is not an error.
    env_info = env_info.with_structure(env_info.structure._replace(grids=()))
    return EpisodeRunner(adapter, env_info, row, is_quiet=True)


def _run_random_episodes(runner: EpisodeRunner, env_info: EnvInfo) -> Iterator[int]:
    """Run consecutive episodes, and yield the total step count after each step."""
    legal, rng = env_info.row_layout.split(runner.row).legal, np.random.default_rng(0)
    bounds, step_counts = runner.adapter.action_space.bounds, itertools.count(1)
    for seed in itertools.count():
        runner.reset(seed)
        while not runner.is_done:
            samples = rng.random(legal.shape)
            if bounds is None:
                runner.step((legal * (1 + samples)).argmax(1))
            else:
                low, high = bounds[..., 0], bounds[..., 1]
                runner.step(low + samples * (high - low))
            yield next(step_counts)
