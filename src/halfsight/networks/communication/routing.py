"""Sender selection for a medium, and the record of who received from whom."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.networks.communication.limits import MAX_SLOTS
from halfsight.utils.settings import PositiveInt

SenderLogits = Float[Array, "*batch sender receiver"]
SlotCount = Annotated[PositiveInt, Field(le=MAX_SLOTS)]
MASKED_LOGIT = -1e30
"""Finite, so that a softmax over logits that are all masked is not NaN."""
NO_SENDER = -1
"""The sender index of an empty slot."""


class Routing(NamedTuple):
    """Which agents received from which at one step."""

    senders: Int[Array, "receiver slot"]
    """The sender index in each of a receiver's slots, or `NO_SENDER`."""
    inbox: Float[Array, "receiver joined"] | None = None
    """The unnormalised observations received, concatenated, if the channel stores
    them."""

    @classmethod
    def make_all_to_all(cls, alive: Bool[Array, " agent"]) -> "Routing":
        """Return the routing in which each living agent receives from every other."""
        links = alive[:, None] & alive[None] & ~jnp.eye(len(alive), dtype=bool)
        return cls(jnp.where(links, jnp.arange(len(alive))[None], NO_SENDER))

    @classmethod
    def make_empty(cls, agent_count: int) -> "Routing":
        """Return the routing in which no agent receives anything."""
        return cls(jnp.zeros((agent_count, 0), jnp.int32))

    @property
    def links(self) -> Bool[Array, "receiver sender"]:
        """The adjacency matrix of `senders`."""
        agent_indices = jnp.arange(len(self.senders))
        return (self.senders[..., None] == agent_indices[None, None]).any(1)


def check_slot_count(spec: Spec, slots: int) -> None:
    """Raise `UsageError` if `slots` exceeds the number of agents."""
    if slots > spec.agents:
        raise UsageError(
            f"method.slots is {slots}, but each slot needs a distinct sender and the "
            f"task has {spec.agents} agents. Lower it to at most {spec.agents}."
        )


def count_receivers(spec: Spec, medium: str) -> int:
    """Return the size of the receiver axis: 1 for a broadcast, else the agent count."""
    return 1 if medium == "broadcast" else spec.agents


def one_hot_argmax(logits: SenderLogits) -> SenderLogits:
    """Return each receiver's best sender as a one-hot, or zeros if all are masked.

    Ties go to the lowest sender index.
    """
    sender_indices = jnp.indices(logits.shape, jnp.int32, sparse=True)[-2]
    is_argmax = logits.argmax(-2, keepdims=True) == sender_indices
    return (is_argmax & (logits > MASKED_LOGIT)).astype(float)


def compute_sender_probabilities(logits: SenderLogits) -> SenderLogits:
    """Return a softmax over senders, with 0 for every masked logit."""
    return jnp.where(logits > MASKED_LOGIT, jax.nn.softmax(logits, -2), 0.0)


def compute_slot_logits(
    logits: SenderLogits, eligible: Bool[Array, "*batch sender #receiver"], slots: int
) -> list[SenderLogits]:
    """Return the logits for each slot, for top-k selection without replacement.

    A sender is masked if it is not `eligible` or is the argmax of an earlier slot.
    """
    slot_logits = [jnp.where(eligible, logits, MASKED_LOGIT)]
    while len(slot_logits) < slots:
        is_selected = one_hot_argmax(slot_logits[-1]) > 0
        slot_logits.append(jnp.where(is_selected, MASKED_LOGIT, slot_logits[-1]))
    return slot_logits


def select_senders(
    logits: Float[Array, "sender receiver"],
    present: Bool[Array, " sender"],
    slots: int,
) -> Int[Array, "sender slot"]:
    """Select each agent's top `slots` senders, in descending order of logit.

    Args:
        logits: Each sender's logit for each receiver. One column is a broadcast.
        present: The agents that can send.
        slots: The number of senders for each agent.

    Returns:
        Sender indices, [agent, slot]. Slots beyond the number of `present` agents
        hold `NO_SENDER`.
    """
    slot_logits = jnp.stack(compute_slot_logits(logits, present[:, None], slots), -1)
    is_filled = slot_logits.max(0) > MASKED_LOGIT
    senders = jnp.where(is_filled, slot_logits.argmax(0), NO_SENDER)
    return jnp.broadcast_to(senders, (len(logits), slots))
