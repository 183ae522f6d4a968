"""Settings that replace the parts of a built-in method. It loads without JAX."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from halfsight.methods.base_settings import MethodSettings, NonNegativeFloat
from halfsight.methods.plugin_roles import (
    NONE,
    AuxiliaryLossName,
    ChannelName,
    NetworkName,
    Options,
)
from halfsight.networks.registry import DENSE
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.settings import TRACED


class ComponentSettings(MethodSettings):
    """The agent network that is used at execution, its channel and auxiliary loss."""

    has_builtin_channel: ClassVar[bool] = False
    """Whether the method's agents always communicate."""

    network: NetworkName = DENSE
    """The agent network used at execution: dense, entity, conv, or FILE.py:CLASS."""
    network_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom network."""
    channel: ChannelName = NONE
    """A custom communication channel between the agents: FILE.py:CLASS."""
    channel_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom channel."""
    auxiliary_loss: AuxiliaryLossName = NONE
    """A custom loss on the agent network's features: FILE.py:CLASS."""
    auxiliary_loss_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom auxiliary loss."""
    auxiliary_weight: Annotated[NonNegativeFloat, TRACED] = 1.0
    """Coefficient of each auxiliary loss."""

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether there is one. It receives the state."""
        return self.auxiliary_loss != NONE

    def get_network(self, role: str = "network") -> str | PluginFactory:
        """Return the name of a built-in network, or the constructor of a user's."""
        return self.get_plugin_factory(role) or getattr(self, role)

    def get_auxiliary_weight(self, role: str = "auxiliary_loss") -> Any:
        """Return `auxiliary_weight`, or None if the setting `role` names no loss."""
        return None if getattr(self, role) == NONE else self.auxiliary_weight

    @model_validator(mode="after")
    def _check_single_channel(self) -> "ComponentSettings":
        if self.channel != NONE and self.has_builtin_channel:
            raise ValueError(
                "method.channel must be none: this method already has a communication "
                "channel. For a custom one, use a method such as iql, mappo or maddpg"
            )
        return self
