"""The interfaces of controllers that communicate, and of those that can be saved."""

import abc
import dataclasses
from typing import ClassVar, Protocol, runtime_checkable

from jaxtyping import Array, Bool, Float, Num
from pydantic import SerializeAsAny, field_validator, model_validator

from halfsight.core.types import Blocks, Carry, Controller, Spec, View
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    NoChannel,
    NoChannelConfig,
)
from halfsight.networks.communication.routing import Routing
from halfsight.networks.component_config import ComponentConfig, parse_component_config
from halfsight.networks.normalisation import Normaliser
from halfsight.networks.registry import DENSE, NETWORKS
from halfsight.networks.user_code import UserCode
from halfsight.utils.plugins import PluginConfig, PluginFactory
from halfsight.utils.settings import PositiveInt


@runtime_checkable
class SupportsRouting(Protocol):
    """A controller whose agents communicate through a channel."""

    @property
    def channel(self) -> Channel: ...

    def get_routing(self, view: View, carry: Carry) -> Routing:
        """Return who received from whom when the controller acted on `view`.

        Args:
            view: The view that was passed to `select_actions`.
            carry: The carry that the same call returned.
        """
        ...


def get_channel(controller: Controller) -> Channel:
    """Return `controller`'s channel, or `NoChannel()` if it has none."""
    return (
        controller.channel if isinstance(controller, SupportsRouting) else NoChannel()
    )


def get_routing(controller: Controller, view: View, carry: Carry) -> Routing:
    """Return `controller.get_routing(view, carry)`, or an empty routing without one."""
    if isinstance(controller, SupportsRouting):
        return controller.get_routing(view, carry)
    return Routing.make_empty(len(view.alive))


@runtime_checkable
class PolicyController(Controller, Protocol):
    """A decentralised controller that can be saved to a policy file and exported."""

    @property
    def spec(self) -> Spec: ...

    def act(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        carry: Carry,
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        """Return the greedy actions for the unnormalised `obs`, and the next carry."""
        ...

    def to_config(self) -> "PolicyConfig":
        """Return the config from which this controller's structure is rebuilt."""
        ...


def describe_network(network: str | PluginFactory) -> str | PluginConfig:
    """Return what a policy file stores of a built-in network's name, or a factory."""
    return network if isinstance(network, str) else network.to_config()


class PolicyConfig(ComponentConfig):
    """The stored config of a `PolicyController`: everything but its weights."""

    supported_channels: ClassVar[tuple[type[ChannelConfig], ...]] = (NoChannelConfig,)
    """The config classes of the channels whose stages the controller calls."""

    spec: Spec
    channel: SerializeAsAny[ChannelConfig]

    @field_validator("channel", mode="before")
    @classmethod
    def _parse_channel(cls, value: object) -> ChannelConfig:
        if isinstance(value, ChannelConfig):
            value = value.model_dump()
        return parse_component_config(value, cls.supported_channels)

    @property
    def plugin_configs(self) -> dict[str, PluginConfig]:
        """The plug-ins that `build` needs, by role, which is their field's name."""
        values = dict(self) | {"channel": getattr(self.channel, "plugin", None)}
        return {role: x for role, x in values.items() if isinstance(x, PluginConfig)}

    @abc.abstractmethod
    def build(self, user_code: UserCode) -> PolicyController:
        """Return a controller with this structure and untrained weights."""


class NetworkPolicyConfig(PolicyConfig):
    """The stored config of a controller with a normaliser and an agent network."""

    width: PositiveInt
    network: str | PluginConfig = DENSE
    shared_blocks: Blocks = ()

    @model_validator(mode="after")
    def _check_network_and_blocks(self) -> "NetworkPolicyConfig":
        if isinstance(self.network, str) and self.network not in NETWORKS:
            raise ValueError(f"Unknown network {self.network!r}.")
        dataclasses.replace(self.spec, sets=self.shared_blocks)  # Validates the blocks.
        return self

    def get_network(self, user_code: UserCode) -> str | PluginFactory:
        """Invert `describe_network`."""
        if isinstance(self.network, str):
            return self.network
        return user_code.get_factory("network", self.network)

    def make_normaliser(self) -> Normaliser:
        return Normaliser.initial_state(self.spec.obs_size, 1.0, self.shared_blocks)
