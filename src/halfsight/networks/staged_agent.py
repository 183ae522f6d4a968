"""The structure that the built-in agent networks share."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.networks.agent_network import AgentNetwork
from halfsight.networks.agent_state import AgentOutput, make_agent_indices
from halfsight.networks.communication.channel import Embeddings
from halfsight.networks.communication.presence import Obs
from halfsight.networks.layers import Dense, Gru, norm_relu
from halfsight.utils.trees import batch_apply

Hidden = Float[Array, " hidden"]
Features = Float[Array, " width"]


def make_core(width: int, *, recurrent: bool, key: PRNGKeyArray) -> Gru | Dense:
    """Initialise a GRU or, if `recurrent` is false, a dense layer."""
    return Gru(width, key=key) if recurrent else Dense(width, width, key=key)


class StagedAgentNetwork(AgentNetwork):
    """Encoder → norm, ReLU → GRU or dense layer → head.

    Training calls the three stages separately and in batches, so that a channel can act
    on the embeddings, and only the core is within the loop over time. A subclass takes
    the keyword arguments `width` and `recurrent`.
    """

    core: eqx.AbstractVar[Gru | Dense]
    spec: eqx.AbstractVar[Spec]

    @abc.abstractmethod
    def encode(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
    ) -> Features:
        """Return one agent's embedding, before normalisation."""

    @abc.abstractmethod
    def decode(
        self, features: Features, obs: Float[Array, " feature"]
    ) -> Float[Array, " output"]:
        """Return one agent's outputs."""

    @property
    def feature_size(self) -> int:
        layer = self.core.from_input if isinstance(self.core, Gru) else self.core
        return layer.weight.shape[0]

    def initial_carry(self) -> Hidden:
        return jnp.zeros(self.feature_size if isinstance(self.core, Gru) else 0)

    def __call__(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
        carry: Hidden,
    ) -> tuple[Float[Array, " output"], Features, Hidden]:
        embedding = norm_relu(self.encode(obs, last_action, agent_index))
        features, carry = self._advance(embedding, carry)
        return self.decode(features, obs), features, carry

    def apply_encoder(
        self, obs: Obs, last_action: Int[Array, "*batch agent"]
    ) -> Embeddings:
        """Embed each agent's inputs."""
        shape = last_action.shape
        agent_indices = make_agent_indices(self.spec, shape)
        return batch_apply(self.encode, shape)(obs, last_action, agent_indices)

    def apply_core(
        self,
        embeddings: Embeddings,
        hidden: Float[Array, "*batch agent hidden"],
        obs: Obs,
        last_action: Int[Array, "*batch agent"],
    ) -> AgentOutput:
        """Return the features and the next hidden state, with empty `outputs`."""
        advance = batch_apply(self._advance, last_action.shape)
        features, hidden = advance(embeddings, hidden)
        return AgentOutput(features[..., :0], features, hidden)

    def apply_head(self, core_output: AgentOutput, obs: Obs) -> AgentOutput:
        """Compute the outputs from the features."""
        decode = batch_apply(self.decode, obs.shape[:-1])
        return core_output._replace(outputs=decode(core_output.features, obs))

    def _advance(self, embedding: Features, hidden: Hidden) -> tuple[Features, Hidden]:
        if isinstance(self.core, Gru):
            hidden = self.core(embedding, hidden)
            return hidden, hidden
        return jax.nn.relu(self.core(embedding)), hidden
