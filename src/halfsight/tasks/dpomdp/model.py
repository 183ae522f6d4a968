"""The tables of a Dec-POMDP."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class DecPomdpModel(NamedTuple):
    """A tabular Dec-POMDP.

    Joint actions and joint observations are indexed in row-major order, so the last
    agent's index varies fastest.
    """

    action_counts: tuple[int, ...]
    """The number of actions of each agent."""
    observation_counts: tuple[int, ...]
    """The number of observations of each agent."""
    start: Float[np.ndarray, " state"]
    """The initial state distribution."""
    transitions: Float[np.ndarray, "action state state"]
    """P(next state | joint action, state)."""
    observations: Float[np.ndarray, "action state observation"]
    """P(joint observation | joint action, next state)."""
    rewards: Float[np.ndarray, "action state"]
    """R(joint action, state): the expectation over next states and observations."""
