"""The settings that name a plug-in, and their base classes. It loads without JAX."""

import pkgutil
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.networks.registry import NETWORKS
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugins import METHOD_ROLE, Plugin

NONE = "none"
MIXERS = ("iql", "vdn", "qmix", "cw-qmix", "ow-qmix", "qtran", "qplex", "qatten")


class PluginKind(NamedTuple):
    """An interface that a user's class can implement."""

    name: str
    base_path: str
    """MODULE:CLASS of the base class, relative to `halfsight`."""
    builtin_names: tuple[str, ...] = ()

    def load(self, source: object) -> Plugin:
        """Import `source`, a class or FILE.py:CLASS, and check its base class."""
        base = pkgutil.resolve_name(f"halfsight.{self.base_path}")
        plugin = Plugin.load(source)
        if not (isinstance(plugin.cls, type) and issubclass(plugin.cls, base)):
            raise UsageError(
                f"{plugin} must be a subclass of halfsight.{base.__name__}."
            )
        return plugin

    def validate_setting(self, value: object) -> str:
        """Return a built-in name in lower case, or an import path unchanged."""
        if not isinstance(value, str):
            raise ValueError("expected a name, FILE.py:CLASS or a class")
        if isinstance(value, Plugin):
            return value
        if is_import_path(value):
            return str(value)
        if (name := value.lower().replace("_", "-")) not in self.builtin_names:
            hint = make_unknown_name_error(self.name, value, self.builtin_names)
            raise ValueError(f"{hint} For a custom {self.name}, use FILE.py:CLASS")
        return name


_NETWORK = PluginKind("network", "networks.agent_network:AgentNetwork", tuple(NETWORKS))
_AUXILIARY_LOSS = PluginKind(
    "auxiliary loss", "networks.auxiliary_loss:AuxiliaryLoss", (NONE,)
)
_CHANNEL = PluginKind("channel", "networks.communication.channel:Channel", (NONE,))
_MIXER = PluginKind("mixer", "networks.mixers:Mixer", MIXERS)

PLUGIN_KINDS = {
    METHOD_ROLE: PluginKind("method", "core.learner:Learner"),
    "network": _NETWORK,
    "teacher_network": _NETWORK,
    "critic_network": _NETWORK,
    "auxiliary_loss": _AUXILIARY_LOSS,
    "teacher_auxiliary_loss": _AUXILIARY_LOSS,
    "channel": _CHANNEL,
    "mixer": _MIXER,
}
"""By role. The options of each role but the method are the setting ROLE_options."""

NETWORK_ROLES = tuple(role for role, kind in PLUGIN_KINDS.items() if kind is _NETWORK)

_AS_STRING = PlainSerializer(str)
NetworkName = Annotated[str, PlainValidator(_NETWORK.validate_setting), _AS_STRING]
AuxiliaryLossName = Annotated[
    str, PlainValidator(_AUXILIARY_LOSS.validate_setting), _AS_STRING
]
ChannelName = Annotated[str, PlainValidator(_CHANNEL.validate_setting), _AS_STRING]
MixerName = Annotated[str, PlainValidator(_MIXER.validate_setting), _AS_STRING]
Options = dict[str, Any]
