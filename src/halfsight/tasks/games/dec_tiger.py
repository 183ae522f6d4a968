"""The Dec-Tiger problem (Nair et al., 2003)."""

import numpy as np

from halfsight.tasks.dpomdp.model import DecPomdpModel


def make_dec_tiger_model() -> DecPomdpModel:
    """Return Dec-Tiger's tables. The actions are listen, open left and open right."""
    # Unless both agents listen, the state is resampled and observations are uniform.
    transitions, observations = np.full((9, 2, 2), 0.5), np.full((9, 2, 4), 0.25)
    transitions[0] = np.eye(2)
    observation_probabilities = np.array([[0.85, 0.15], [0.15, 0.85]])
    observations[0] = [np.outer(row, row).ravel() for row in observation_probabilities]
    left_rewards = np.array([[-2, -101, 9], [-101, -50, -100], [9, -100, 20]], float)
    swap_doors = np.ix_([0, 2, 1], [0, 2, 1])
    rewards = np.stack([left_rewards.ravel(), left_rewards[swap_doors].ravel()], 1)
    return DecPomdpModel(
        (3, 3), (2, 2), np.full(2, 0.5), transitions, observations, rewards
    )
