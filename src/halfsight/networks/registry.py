"""The built-in agent networks by name. It loads without JAX."""

import pkgutil
from typing import Any

DENSE = "dense"
NETWORKS = {
    DENSE: "dense_agent:DenseAgentNetwork",
    "entity": "entity_agent:EntityAgentNetwork",
    "conv": "conv_agent:ConvAgentNetwork",
}
"""MODULE:CLASS of each `StagedAgentNetwork`, relative to `halfsight.networks`."""


def load_network_class(name: str) -> Any:
    """Return the class of the built-in network `name`. It imports JAX."""
    return pkgutil.resolve_name(f"halfsight.networks.{NETWORKS[name]}")
