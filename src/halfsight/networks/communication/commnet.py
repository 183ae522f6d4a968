"""CommNet's channel: agents average each other's hidden states within a step."""

from typing import Annotated, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from pydantic import Field

from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelState,
    Embeddings,
)
from halfsight.networks.communication.limits import MAX_EXCHANGES
from halfsight.networks.communication.presence import AgentMask, Obs
from halfsight.networks.communication.routing import Routing
from halfsight.networks.layers import Mlp, norm_relu
from halfsight.utils.settings import PositiveInt
from halfsight.utils.trees import batch_apply


def average_other_agents(embeddings: Embeddings, present: AgentMask) -> Embeddings:
    """Return the mean of the other present agents' rows, or 0 for an absent agent."""
    weights = present.astype(float)[..., None]
    other_sum = (weights * embeddings).sum(-2, keepdims=True) - weights * embeddings
    other_count = weights.sum(-2, keepdims=True) - weights
    return weights * other_sum / jnp.maximum(other_count, 1)


class CommNetChannel(Channel):
    """CommNet (Sukhbaatar et al., 2016): h ← f(h, the other agents' mean h, h⁰).

    Args:
        width: The size of each agent's embedding h.
        exchanges: The number of communication rounds in a step, each with its own f.
        silent: Whether to replace the mean with zeros, as an ablation.
        key: The key for weight initialisation.
    """

    uses_embeddings: ClassVar[bool] = True

    exchanges: tuple[Mlp, ...]
    silent: bool = eqx.field(static=True)

    def __init__(
        self, width: int, exchanges: int, *, silent: bool, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, exchanges)
        self.exchanges = tuple(Mlp(3 * width, width, width, key=key) for key in keys)
        self.silent = silent

    def to_config(self) -> ChannelConfig:
        return CommNetConfig(exchanges=len(self.exchanges), silent=self.silent)

    def receive_messages(
        self, embeddings: Embeddings, messages: ChannelState, present: AgentMask
    ) -> Embeddings:
        initial_hidden = norm_relu(embeddings)
        for exchange in self.exchanges:
            hidden = norm_relu(embeddings)
            mean_hidden = average_other_agents(hidden, present & (not self.silent))
            inputs = jnp.concatenate([hidden, mean_hidden, initial_hidden], -1)
            embeddings = batch_apply(exchange, present.shape)(inputs)
        return embeddings

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        return Routing.make_all_to_all(alive & (not self.silent))


class CommNetConfig(ChannelConfig):
    """The stored config of a `CommNetChannel`."""

    name: str = "commnet"
    exchanges: Annotated[PositiveInt, Field(le=MAX_EXCHANGES)]
    silent: bool

    def build(self, context: ChannelContext) -> Channel:
        return CommNetChannel(
            context.width, self.exchanges, silent=self.silent, key=context.key
        )
