"""The user's code that a stored policy may need, which no file supplies."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from jaxtyping import Array, Float, Int

from halfsight.utils.plugins import PluginConfig, PluginFactory

OracleRoute = Callable[[Float[Array, "agent feature"]], Int[Array, "agent *slot"]]


@runtime_checkable
class UserCode(Protocol):
    """Each method raises `UsageError` if the user has not supplied that code."""

    def get_oracle_route(self) -> OracleRoute:
        """Return the task's `oracle_route`."""
        ...

    def get_factory(self, role: str, config: PluginConfig) -> PluginFactory:
        """Return the constructor of the plug-in `role`, with the stored options."""
        ...
