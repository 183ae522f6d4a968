"""MADDPG-M's medium as a differentiable channel, for the value methods."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from halfsight.core.types import Spec
from halfsight.networks.agent_mlp import AgentMlp
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelNoise,
    ChannelState,
    Embeddings,
)
from halfsight.networks.communication.presence import AgentMask, Obs
from halfsight.networks.communication.routing import (
    NO_SENDER,
    Routing,
    SenderLogits,
    SlotCount,
    check_slot_count,
    compute_sender_probabilities,
    compute_slot_logits,
    one_hot_argmax,
    select_senders,
)
from halfsight.networks.layers import Dense
from halfsight.utils.settings import PositiveInt
from halfsight.utils.trees import batch_apply

_SENDER_NETWORK_WIDTH = 16


class GumbelMedium(Channel):
    """Each agent receives the observations of the senders with the highest logits.

    The logits need no reward of their own: the receivers' loss reaches them through a
    straight-through Gumbel-softmax over senders.

    Args:
        spec: The task's sizes.
        width: The size of an agent's embedding.
        slots: The number of observations that each agent receives.
        receiver_count: The number of agents for unicast, or 1 for a broadcast.
        key: The key for weight initialisation.

    Raises:
        UsageError: If `slots` exceeds the number of agents.
    """

    has_noise: ClassVar[bool] = True
    uses_embeddings: ClassVar[bool] = True

    sender_logits: AgentMlp
    inbox_encoder: Dense
    slots: int = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        width: int,
        slots: int,
        receiver_count: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        check_slot_count(spec, slots)
        sender_key, encoder_key = jax.random.split(key)
        sizes = (spec.obs_size, _SENDER_NETWORK_WIDTH, receiver_count)
        self.sender_logits = AgentMlp(spec, *sizes, shared=True, key=sender_key)
        self.inbox_encoder = Dense(slots * spec.obs_size, width, key=encoder_key)
        self.slots = slots

    @property
    def selects_senders(self) -> bool:
        return True

    def to_config(self) -> ChannelConfig:
        return GumbelMediumConfig(
            slots=self.slots, receiver_count=self.sender_logits.output_size
        )

    def sample_noise(
        self,
        features: Embeddings,
        present: AgentMask,
        epsilon: Scalar,
        key: PRNGKeyArray,
    ) -> SenderLogits:
        return jax.random.gumbel(key, (*present.shape, self.sender_logits.output_size))

    def compute_routes(
        self, obs: Obs, present: AgentMask, channel_noise: ChannelNoise = None
    ) -> Float[Array, "slot *batch sender receiver"]:
        """Return each slot's sender as a one-hot, or zeros if too few are `present`."""
        logits = self.sender_logits(obs)
        if channel_noise is not None:
            logits += channel_noise
        logits = jnp.stack(compute_slot_logits(logits, present[..., None], self.slots))
        routes = one_hot_argmax(logits)
        if channel_noise is not None:
            probabilities = compute_sender_probabilities(logits)
            routes += probabilities - jax.lax.stop_gradient(probabilities)
        return routes

    def embed_observations(
        self,
        embeddings: Embeddings,
        obs: Obs,
        present: AgentMask,
        channel_noise: ChannelNoise,
    ) -> Embeddings:
        routes = self.compute_routes(obs, present, channel_noise)
        inbox = jnp.concatenate([route.mT @ obs for route in routes], -1)
        encoded = batch_apply(self.inbox_encoder, inbox.shape[:-1])(inbox)
        return embeddings + jnp.where(present[..., None], encoded, 0.0)

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        senders = select_senders(self.sender_logits(obs), present, self.slots)
        return Routing(jnp.where(present[:, None], senders, NO_SENDER))


class GumbelMediumConfig(ChannelConfig):
    """The stored config of a `GumbelMedium`."""

    name: str = "gumbel_medium"
    slots: SlotCount
    receiver_count: PositiveInt

    def build(self, context: ChannelContext) -> Channel:
        sizes = (context.width, self.slots, self.receiver_count)
        return GumbelMedium(context.spec, *sizes, key=context.key)
