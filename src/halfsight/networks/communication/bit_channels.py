"""The channels of DIAL and RIAL (Foerster et al., 2016), whose messages are bits."""

import abc
from typing import Annotated, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar
from pydantic import Field

from halfsight.core.actions import sample_epsilon_greedy
from halfsight.core.types import Spec
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelNoise,
    ChannelState,
    Embeddings,
)
from halfsight.networks.communication.limits import MAX_DIAL_BITS, MAX_RIAL_BITS
from halfsight.networks.communication.presence import AgentMask, Obs
from halfsight.networks.communication.routing import Routing
from halfsight.networks.layers import Dense
from halfsight.utils.settings import PositiveInt
from halfsight.utils.trees import batch_apply

Messages = Float[Array, "*batch agent bit"]


class BitChannel(Channel):
    """Each agent broadcasts `bits` bits, which arrive on the next step.

    Args:
        spec: The task's sizes.
        width: The size of an agent's embedding and features.
        bits: The number of bits in a message.
        output_size: The output size of the message head.
        key: The key for weight initialisation.
    """

    has_noise: ClassVar[bool] = True
    uses_embeddings: ClassVar[bool] = True

    message_head: Dense
    inbox_encoder: Dense
    bits: int = eqx.field(static=True)
    sums_messages: bool = eqx.field(static=True)
    """Whether receivers get the sum of the messages, which hides each one's sender."""

    def __init__(
        self, spec: Spec, width: int, bits: int, output_size: int, key: PRNGKeyArray
    ) -> None:
        head_key, encoder_key = jax.random.split(key)
        self.bits = bits
        self.sums_messages = spec.anonymous or spec.talk_flag is not None
        message_count = 1 if self.sums_messages else spec.agents
        self.message_head = Dense(width, output_size, key=head_key)
        self.inbox_encoder = Dense(message_count * bits, width, key=encoder_key)

    @abc.abstractmethod
    def _compute_messages(
        self, features: Embeddings, channel_noise: ChannelNoise
    ) -> Messages: ...

    def initial_state(self, spec: Spec) -> Messages:
        return jnp.zeros((spec.agents, self.bits))

    def apply_message_head(
        self, features: Embeddings
    ) -> Float[Array, "*batch agent output"]:
        """Return DIAL's message logits, or RIAL's message Q values."""
        return batch_apply(self.message_head, features.shape[:-1])(features)

    def receive_messages(
        self, embeddings: Embeddings, messages: ChannelState, present: AgentMask
    ) -> Embeddings:
        batch = present.shape[:-1]
        inbox = messages.sum(-2) if self.sums_messages else messages.reshape(*batch, -1)
        encoded = batch_apply(self.inbox_encoder, batch)(2 * inbox - 1)
        return embeddings + jnp.where(present[..., None], encoded[..., None, :], 0.0)

    def send_messages(
        self,
        features: Embeddings,
        present: AgentMask,
        channel_noise: ChannelNoise = None,
    ) -> Messages:
        messages = self._compute_messages(features, channel_noise)
        return jnp.where(present[..., None], messages, 0.0)

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        return Routing.make_all_to_all(alive)


class DialChannel(BitChannel):
    """DIAL's discretise/regularise unit: sigmoid(m + noise) in training, else m > 0.

    The receiver's gradient reaches the sender, and Gaussian noise with standard
    deviation `noise_std` drives the logits m far from 0.
    """

    noise_std: float = eqx.field(static=True)

    def __init__(
        self, spec: Spec, width: int, bits: int, noise_std: float, *, key: PRNGKeyArray
    ) -> None:
        super().__init__(spec, width, bits, bits, key)
        self.noise_std = noise_std

    def to_config(self) -> ChannelConfig:
        return DialConfig(bits=self.bits)

    def sample_noise(
        self,
        features: Embeddings,
        present: AgentMask,
        epsilon: Scalar,
        key: PRNGKeyArray,
    ) -> Messages:
        return self.noise_std * jax.random.normal(key, (*present.shape, self.bits))

    def _compute_messages(
        self, features: Embeddings, channel_noise: ChannelNoise
    ) -> Messages:
        logits = self.apply_message_head(features)
        if channel_noise is None:
            return (logits > 0).astype(float)
        return jax.nn.sigmoid(logits + channel_noise)


class DialConfig(ChannelConfig):
    """The stored config of a `DialChannel`. Execution uses no noise."""

    name: str = "dial"
    bits: Annotated[PositiveInt, Field(le=MAX_DIAL_BITS)]

    def build(self, context: ChannelContext) -> Channel:
        return DialChannel(context.spec, context.width, self.bits, 0.0, key=context.key)


class RialChannel(BitChannel):
    """RIAL: a message is a second discrete action, with its own Q values.

    Its training noise is the index of the epsilon-greedy message.
    """

    def __init__(self, spec: Spec, width: int, bits: int, *, key: PRNGKeyArray) -> None:
        super().__init__(spec, width, bits, 2**bits, key)

    def to_config(self) -> ChannelConfig:
        return RialConfig(bits=self.bits)

    def get_message_mask(
        self, present: AgentMask
    ) -> Bool[Array, "*batch agent message"]:
        """Return the legal messages. An agent off the channel has only message 0."""
        return jnp.stack([jnp.ones_like(present), *[present] * (2**self.bits - 1)], -1)

    def sample_noise(
        self,
        features: Embeddings,
        present: AgentMask,
        epsilon: Scalar,
        key: PRNGKeyArray,
    ) -> Int[Array, "*batch agent"]:
        q_values = self.apply_message_head(features)
        legal = self.get_message_mask(present)
        return sample_epsilon_greedy(q_values, legal, epsilon, key)

    def _compute_messages(
        self, features: Embeddings, channel_noise: ChannelNoise
    ) -> Messages:
        message_index = channel_noise
        if message_index is None:
            message_index = self.apply_message_head(features).argmax(-1)
        bits = [message_index & (1 << shift) > 0 for shift in range(self.bits)]
        return jnp.stack(bits, -1).astype(float)


class RialConfig(ChannelConfig):
    """The stored config of a `RialChannel`."""

    name: str = "rial"
    bits: Annotated[PositiveInt, Field(le=MAX_RIAL_BITS)]

    def build(self, context: ChannelContext) -> Channel:
        return RialChannel(context.spec, context.width, self.bits, key=context.key)
