"""Constructs the input normalisers that all of a method's networks share."""

from halfsight.core.types import Spec
from halfsight.methods.component_settings import ComponentSettings
from halfsight.methods.plugin_roles import NETWORK_ROLES
from halfsight.networks.normalisation import InputNormalisers
from halfsight.networks.registry import load_network_class


def make_input_normalisers(spec: Spec, settings: ComponentSettings) -> InputNormalisers:
    """Return normalisers with the shared blocks of the first network that has any."""
    roles = [role for role in NETWORK_ROLES if role in type(settings).model_fields]
    classes = (
        load_network_class(network) if isinstance(network, str) else network.cls
        for network in map(settings.get_network, roles)
    )
    blocks = next(filter(None, (cls.get_shared_blocks(spec) for cls in classes)), ())
    return InputNormalisers.initial_state(spec, settings.state_scale, tuple(blocks))
