"""A noisy scenario in which each agent needs messages from two senders."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from halfsight.tasks.spread.noisy import Messages, Obs, Roles, UnicastSpread
from halfsight.tasks.spread.physics import Points
from halfsight.tasks.spread.settings import NoisySettings

# About one permutation in eight is valid. For five agents, this finds all 13.
_PERMUTATION_COUNT = 4096


class ScatteredSpread(UnicastSpread):
    """Agent i's goal is the midpoint of landmarks i + 1 and i + 2.

    A role assignment is valid if neither of those landmarks is visible to agent i.
    """

    def __init__(self, settings: NoisySettings) -> None:
        super().__init__("alternating", settings)
        indices = np.arange(settings.agents, dtype=np.int32)
        offsets = np.array([[1, 2]], np.int32)
        self._goal_landmarks = (indices[:, None] + offsets) % len(indices)
        # Sampled once, since rejection sampling at each reset would delay the batch.
        identities = np.tile(indices, (_PERMUTATION_COUNT, 1))
        permutations = np.random.default_rng(0).permuted(identities, axis=1)
        is_valid = (permutations[..., None] != self._goal_landmarks[None]).all((1, 2))
        self._role_assignments = np.unique(permutations[is_valid], axis=0)

    def compute_goals(self, landmarks: Points) -> Points:
        return landmarks[self._goal_landmarks].mean(1)

    def oracle_route(self, obs: Obs) -> Int[Array, "agent 2"]:
        return super().oracle_route(obs)[self._goal_landmarks]

    def _decode_goals(self, messages: Messages) -> Points:
        """Return the midpoint of the landmarks visible to the first two senders.

        With one message, the other landmark is replaced by its mean, the origin.
        """
        visible_landmarks = [
            messages[:, message_index, -self.spec.agents :, None]
            * self._decode_sent_landmarks(messages, message_index)
            for message_index in range(min(messages.shape[1], 2))
        ]
        return jnp.stack(visible_landmarks).sum((0, 2)) / 2

    def _sample_roles(self, key: PRNGKeyArray) -> Roles:
        return jax.random.choice(key, self._role_assignments)
