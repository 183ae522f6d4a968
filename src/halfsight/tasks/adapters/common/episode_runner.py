"""Runs one environment's episodes, and encodes each step. It loads without JAX."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Num

from halfsight.core.grids import check_uint8_grids
from halfsight.core.offsets import Offsets, densify_offsets, shift_nonzero
from halfsight.errors import UsageError
from halfsight.metrics import WIN_RATE
from halfsight.tasks.adapters.common.base import EnvAdapter, TimeStep
from halfsight.tasks.adapters.common.state import flatten_state
from halfsight.tasks.adapters.common.structure import ObservationStructure
from halfsight.tasks.adapters.common.wrappers import find_method
from halfsight.tasks.vector.rows import RowLayout

_UNEXPECTED_WIN_WARNING = (
    "The environment reports a win in some episodes only, and in none of those that "
    f"were probed, so {WIN_RATE.key} is not measured. Name the info key with "
    "--task.win-key."
)
_NO_FINAL_STATE_WARNING = (
    "state() fails after an episode's last step, so there is no state to bootstrap "
    "from, and a truncation is treated as a termination."
)


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


class EnvInfo(NamedTuple):
    """An environment's sizes and properties, as determined by `probe_env`."""

    row_layout: RowLayout
    has_state: bool
    """Whether the state is read from the environment, not made of observations."""
    step_limit: int | None
    """The step at which an episode is truncated. None leaves it to the environment."""
    can_win: bool
    structure: ObservationStructure
    obs_offsets: Offsets = ()
    state_offsets: Offsets = ()
    drops_state: bool = False
    """Whether the state is left as a single zero."""

    def with_structure(self, structure: ObservationStructure) -> "EnvInfo":
        """Return a copy with `structure`, and the sizes that its arrangement has."""
        layout = self.row_layout._replace(obs_size=structure.arrangement.obs_size)
        if not (self.has_state or self.drops_state):
            layout = layout._replace(state_size=layout.agents * layout.obs_size)
        return self._replace(row_layout=layout, structure=structure)


class EpisodeRunner:
    """Steps one environment, writes each step into `row`, and applies the step limit.

    Args:
        adapter: The environment.
        env_info: Its sizes and properties.
        row: The output buffer, which every reset and step overwrites.
        is_quiet: Whether warnings are only added to `adapter.warnings`, not logged.
    """

    def __init__(
        self,
        adapter: EnvAdapter,
        env_info: EnvInfo,
        row: Float[np.ndarray, " column"],
        *,
        is_quiet: bool = False,
    ) -> None:
        self.adapter = adapter
        self.row = row
        self.is_done = True
        self.timestep = TimeStep({}, {})
        self.won: bool | None = None
        """The last finished episode's result, or None if it reported none."""
        self._env_info = env_info
        self._is_quiet = is_quiet
        self._fields = env_info.row_layout.split(row)
        arrangement = env_info.structure.arrangement
        self._obs_indices = [
            np.array(arrangement.list_indices(index), int)
            if arrangement.is_aligned
            else slice(encoder.size)
            for index, encoder in enumerate(adapter.encoders)
        ]
        self._default_row = np.zeros_like(row)
        defaults = env_info.row_layout.split(self._default_row)
        defaults.legal[:], defaults.alive[:] = adapter.action_space.mask, 1
        self._step_count = 0
        self._get_state: Any = None
        self._obs_shift = self._state_shift = None
        if env_info.obs_offsets:
            obs_shape = self._fields.obs.shape
            self._obs_shift = -densify_offsets(env_info.obs_offsets, obs_shape)
        if env_info.state_offsets:
            state_shape = (1, self._fields.state.size)
            self._state_shift = -densify_offsets(env_info.state_offsets, state_shape)[0]

    def reset(self, seed: int) -> None:
        """Start an episode."""
        self._step_count = 0
        adapter = self.adapter
        timestep = adapter.reset(seed)
        if self._env_info.has_state:
            # A wrapper may replace its inner environment on each reset.
            self._get_state = find_method(adapter.env, adapter.state_method_name)
        self._write_row(timestep)

    def step(self, actions: Num[np.ndarray, " agent ..."]) -> None:
        """Apply padded `actions`. After the episode's end, `row` is left unchanged."""
        if not self.is_done:
            self._step_count += 1
            adapter = self.adapter
            decoded_actions = adapter.action_space.decode_joint_action(actions)
            self._write_row(adapter.step(decoded_actions))

    def get_warnings(self) -> Iterator[str]:
        """Yield warnings about the latest step. It is too slow to call in training."""
        yield from self.adapter.warnings
        for index, observation in self.timestep.observations.items():
            encoder = self.adapter.encoders[index]
            yield from encoder.get_warnings(encoder.split_mask(observation)[0])

    def _write_row(self, timestep: TimeStep) -> None:
        env_info, (obs, state, _, _, outcome) = self._env_info, self._fields
        self.timestep = timestep
        self.is_done = (
            timestep.terminated
            or timestep.truncated
            or self._step_count == env_info.step_limit
        )
        global_state = self._read_state() if env_info.has_state else None
        # Nothing reads the state after a termination, so the previous one may stay.
        is_stale = env_info.has_state and global_state is None
        if is_stale:
            global_state = state.copy()
        self.row[:] = self._default_row
        self._write_agent_fields(timestep)
        check_uint8_grids(env_info.structure.grids, obs)
        if not env_info.drops_state:
            state[:] = obs.ravel() if global_state is None else global_state
        outcome[0] = timestep.reward
        if self.is_done:
            terminated = timestep.terminated or is_stale
            self.won = self.adapter.read_team_win(timestep.info)
            outcome[1:] = terminated, not terminated, bool(self.won)
            if is_stale and not timestep.terminated:
                self._warn(_NO_FINAL_STATE_WARNING)
            if self.won is not None and not env_info.can_win:
                self._warn(_UNEXPECTED_WIN_WARNING)

    def _write_agent_fields(self, timestep: TimeStep) -> None:
        """Write `obs`, `legal` and `alive`. An absent agent has only action 0."""
        adapter, observations = self.adapter, timestep.observations
        for index, obs in observations.items():
            encoder, mask = adapter.encoders[index], timestep.action_masks.get(index)
            if type(obs) is not np.ndarray or obs.shape != encoder.flat_shape:
                obs, embedded_mask = encoder.split_mask(obs)
                obs = encoder.flatten(obs)
                mask = mask if embedded_mask is None else embedded_mask
            obs_indices = self._obs_indices[index]
            if self._obs_shift is not None:
                obs = shift_nonzero(obs, self._obs_shift[index, obs_indices])
            self._fields.obs[index, obs_indices] = obs
            if mask is not None and adapter.action_space.is_discrete:
                self._write_mask(index, mask)
        alive = self._fields.alive
        if len(observations) < len(alive):
            absent = [index for index in range(len(alive)) if index not in observations]
            alive[absent], self._fields.legal[absent, 1:] = 0, 0

    def _write_mask(self, agent_index: int, mask: Any) -> None:
        size = self.adapter.action_space.sizes[agent_index]
        if np.size(mask) != size:
            name = self.adapter.agent_names[agent_index]
            raise UsageError(
                f"The action_mask of {name} has {np.size(mask)} entries, but the agent "
                f"has {size} actions."
            )
        self._fields.legal[agent_index, :size] = np.ravel(mask)

    def _read_state(self) -> Num[np.ndarray, " state"] | None:
        """Return the state, or None if reading it fails after the episode's end."""
        try:
            state = flatten_state(self._get_state())
            if state.size != self._fields.state.size:
                raise UsageError(
                    f"The state has {state.size} values, expected "
                    f"{self._fields.state.size}."
                )
        except Exception:
            if self.is_done:
                return None
            raise
        if self._state_shift is not None:
            return shift_nonzero(state, self._state_shift)
        return state

    def _warn(self, message: str) -> None:
        self.adapter.warnings[message] = None
        if not self._is_quiet:
            _log_once(message)
