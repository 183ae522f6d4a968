"""The critics of the DDPG family. They are used only in training."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from halfsight.networks.agent_mlp import AgentMlp

CriticInputs = tuple[Float[Array, "batch #agent _"], ...]
"""Each agent's local input, followed by any inputs that all agents share."""
EncodedActions = Float[Array, "batch agent action"]
QValues = Float[Array, "batch _"]


class Critic(eqx.Module):
    """An action-value function for each agent, or one for all agents."""

    network: AgentMlp

    @abc.abstractmethod
    def __call__(
        self,
        inputs: CriticInputs,
        actions: EncodedActions,
        other_actions: EncodedActions,
    ) -> QValues:
        """Return the Q values, [batch, agent], or [batch, 1] for a joint value.

        Args:
            inputs: The critic's inputs other than actions.
            actions: Row i is agent i's action in its own Q_i.
            other_actions: Row j is agent j's action in every other agent's Q_i.
        """


class LocalCritic(Critic):
    """Q_i(z_i, a_i), as in independent DDPG."""

    def __call__(
        self,
        inputs: CriticInputs,
        actions: EncodedActions,
        other_actions: EncodedActions,
    ) -> QValues:
        return self.network(*inputs, actions)[..., 0]


class CentralCritic(Critic):
    """Q_i(z_i, a_1, ..., a_n), as in MADDPG (Lowe et al., 2017)."""

    def __call__(
        self,
        inputs: CriticInputs,
        actions: EncodedActions,
        other_actions: EncodedActions,
    ) -> QValues:
        batch_size, agent_count, _ = actions.shape
        is_diagonal = jnp.eye(agent_count, dtype=bool)[None, :, :, None]
        joint_actions = jnp.where(is_diagonal, actions[:, None], other_actions[:, None])
        joint_actions = joint_actions.reshape(batch_size, agent_count, -1)
        return self.network(*inputs, joint_actions)[..., 0]


class RouteCritic(Critic):
    """The joint value of a route: Q = Σ_j (V(z_j) + Σ_i route_ji A_i(z_j)).

    It is linear in the route, so its value of a softmax over senders is the exact
    expectation, and every sender gets an exact gradient.
    """

    def __call__(
        self,
        inputs: CriticInputs,
        actions: EncodedActions,
        other_actions: EncodedActions,
    ) -> QValues:
        outputs = self.network(*inputs)
        values, advantages = outputs[..., 0], outputs[..., 1:]
        return (values + (actions * advantages).sum(-1)).sum(-1, keepdims=True)
