"""Encodes an environment step as one row of floats, to send it between processes."""

import itertools
from typing import Any, NamedTuple

_OUTCOME_SIZE = 4


class RowFields(NamedTuple):
    """The fields of a `View`, and the outcome. Flags are encoded as 0 and 1."""

    obs: Any
    state: Any
    legal: Any
    alive: Any
    outcome: Any
    """The reward, then `terminated`, `truncated` and `won`."""


class RowLayout(NamedTuple):
    """The sizes that determine each field's columns. They are named as in `Spec`."""

    agents: int
    obs_size: int
    state_size: int
    actions: int

    @property
    def width(self) -> int:
        """The number of columns in a row."""
        return sum(self._get_field_sizes())

    def split(self, rows: Any) -> RowFields:
        """Split NumPy or JAX rows of shape [*batch, width] into their fields.

        The fields of a single NumPy row are writable views of it.
        """
        offsets = itertools.accumulate(self._get_field_sizes(), initial=0)
        obs, state, legal, alive, outcome = (
            rows[..., start:stop] for start, stop in itertools.pairwise(offsets)
        )
        agent_shape = (*rows.shape[:-1], self.agents, -1)
        return RowFields(
            obs.reshape(agent_shape), state, legal.reshape(agent_shape), alive, outcome
        )

    def _get_field_sizes(self) -> tuple[int, ...]:
        obs, legal = self.agents * self.obs_size, self.agents * self.actions
        return obs, self.state_size, legal, self.agents, _OUTCOME_SIZE
