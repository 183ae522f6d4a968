"""The JSON config in a policy file, which describes its controller's structure."""

from pydantic import TypeAdapter

from halfsight.methods.plugin_learner import PluginPolicyConfig
from halfsight.networks.component_config import parse_component_config
from halfsight.networks.controllers.base import PolicyConfig, PolicyController
from halfsight.networks.controllers.ddpg import DdpgConfig
from halfsight.networks.controllers.greedy import GreedyConfig

POLICY_CONFIG_CLASSES: tuple[type[PolicyConfig], ...] = (
    GreedyConfig,
    DdpgConfig,
    PluginPolicyConfig,
)
"""The controllers that a policy file can name."""


def serialise_controller(controller: PolicyController) -> str:
    """Return `controller`'s config as JSON. It holds no weights."""
    return controller.to_config().model_dump_json()


def parse_policy_config(text: str) -> PolicyConfig:
    """Parse and validate a controller's JSON config. Nothing that it names is imported.

    Raises:
        ValueError: If `text` is not valid JSON, names an unknown controller or channel,
            or has a missing, unknown or out-of-range field.
    """
    values = TypeAdapter(dict).validate_json(text)
    try:
        return parse_component_config(values, POLICY_CONFIG_CLASSES)
    except TypeError as error:
        # `Spec` passes its untyped fields, such as `bounds`, to NumPy.
        raise ValueError(f"Invalid spec in the policy config: {error}") from error
