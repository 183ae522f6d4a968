"""Runs a user's `Channel` on batches, and keeps absent agents off it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from halfsight.core.types import Carry, Spec
from halfsight.errors import UsageError
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelState,
    NoChannel,
)
from halfsight.networks.communication.presence import AgentMask, Obs
from halfsight.networks.communication.routing import NO_SENDER, Routing
from halfsight.networks.plugin_module import PluginModule, make_float_shape
from halfsight.utils.plugin_errors import attribute_errors, describe_arrays
from halfsight.utils.plugins import PluginConfig, PluginFactory
from halfsight.utils.trees import batch_apply


class PluginChannel(Channel):
    """A user's channel, whose messages are appended to the agents' observations.

    Args:
        factory: Constructs the channel.
        spec: The task's sizes.
        key: The key for weight initialisation.

    Raises:
        UsageError: If one of its methods fails, or returns the wrong shape.
    """

    channel: PluginModule
    _message_size: int = eqx.field(static=True)

    def __init__(self, factory: PluginFactory, spec: Spec, key: PRNGKeyArray) -> None:
        self.channel = channel = PluginModule.create(factory, spec, key=key)
        obs = make_float_shape(spec.agents, spec.obs_size)
        present = jax.ShapeDtypeStruct((spec.agents,), jnp.bool_)
        messages, _ = jax.eval_shape(
            _exchange_messages, channel, obs, present, channel.make_initial_carry()
        )
        _check_matrix(channel.format_method(), messages, "float32", spec.agents, "size")
        self._message_size = messages.shape[1]

    @property
    def message_size(self) -> int:
        return self._message_size

    @property
    def selects_senders(self) -> bool:
        return self.channel.factory.cls.get_senders is not Channel.get_senders

    def to_config(self) -> ChannelConfig:
        return PluginChannelConfig(plugin=self.channel.factory.to_config())

    def initial_carry(self) -> Carry:
        return self.channel.make_initial_carry()

    def append_messages(
        self, obs: Obs, present: AgentMask, carry: Carry
    ) -> tuple[Float[Array, "*batch agent input"], Carry]:
        messages, carry = batch_apply(
            lambda *inputs: _exchange_messages(self.channel, *inputs), obs.shape[:-2]
        )(obs, present, carry)
        return jnp.concatenate([obs, _mask_rows(messages, present)], -1), carry

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        name = self.channel.format_method("get_senders")
        with attribute_errors(name):
            senders = self.channel.module.get_senders(_mask_rows(obs, present), present)
        _check_matrix(name, senders, "int32", len(obs), "slots")
        is_delivered = present[:, None] & present[senders]
        return Routing(jnp.where(is_delivered, senders, NO_SENDER))


def make_channel(
    factory: PluginFactory | None, spec: Spec, key: PRNGKeyArray
) -> Channel:
    """Initialise a user's channel or, if `factory` is None, the null channel."""
    return NoChannel() if factory is None else PluginChannel(factory, spec, key)


class PluginChannelConfig(ChannelConfig):
    """The stored config of a `PluginChannel`."""

    name: str = "plugin"
    plugin: PluginConfig

    def build(self, context: ChannelContext) -> Channel:
        factory = context.user_code.get_factory("channel", self.plugin)
        return PluginChannel(factory, context.spec, context.key)


def _exchange_messages(
    channel: PluginModule,
    obs: Float[Array, "agent feature"],
    present: Bool[Array, " agent"],
    carry: Carry,
) -> tuple:
    arguments = (_mask_rows(obs, present), present, carry)
    return channel.call_with_carry(("messages",), *arguments)


def _mask_rows(
    rows: Float[Array, "*batch agent size"], present: AgentMask
) -> Float[Array, "*batch agent size"]:
    return jnp.where(present[..., None], rows, 0.0)


def _check_matrix(
    method_name: str, actual: Any, dtype: str, row_count: int, column_name: str
) -> None:
    shape = getattr(actual, "shape", ())
    if len(shape) != 2 or (shape[0], actual.dtype) != (row_count, dtype):
        raise UsageError(
            f"{method_name} must return {dtype}[{row_count}, {column_name}], a row for "
            f"each agent, not {describe_arrays(actual)}."
        )
