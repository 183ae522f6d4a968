"""The recurrent state and the outputs of all agents."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Num

from halfsight.core.types import Carry, Spec
from halfsight.networks.communication.channel import ChannelState


class AgentState(NamedTuple):
    """The recurrent state that agents carry from one step to the next."""

    hidden: Carry
    """The agent network's carry, with an agent axis before each leaf's own axes."""
    last_action: Int[Array, "*agent"]
    messages: ChannelState = None
    """The messages in transit, for a channel with a delay of one step."""
    channel_carry: Carry = None
    """The recurrent state of a custom channel."""


class AgentOutput(NamedTuple):
    """The result of a forward pass of the agent network."""

    outputs: Float[Array, "*agent output"]
    """Q values, policy logits or state values."""
    features: Float[Array, "*agent width"]
    """The input of the output head."""
    hidden: Carry
    channel_carry: Carry = None

    def to_state(
        self, last_action: Int[Array, "*agent"], messages: ChannelState = None
    ) -> AgentState:
        """Return the state for the next step."""
        return AgentState(self.hidden, last_action, messages, self.channel_carry)


def encode_last_action(spec: Spec, actions: Num[Array, "..."]) -> Int[Array, "*agent"]:
    """Return `actions` as `AgentState.last_action`.

    Every continuous action maps to 0, which only distinguishes it from `NO_ACTION`.
    """
    if spec.bounds is None:
        return actions
    return jnp.zeros(actions.shape[:-1], jnp.int32)


def make_agent_indices(
    spec: Spec, shape: tuple[int, ...]
) -> Int[Array, "*batch agent"]:
    """Return each agent's index along the last axis, or 0 for anonymous agents."""
    indices = jnp.arange(shape[-1]) * int(not spec.anonymous)
    return jnp.broadcast_to(indices, shape)
