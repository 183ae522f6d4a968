"""The settings of a method that is a plug-in. It loads without JAX."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from halfsight.errors import UsageError
from halfsight.methods.base_settings import (
    MethodSettings,
    OnPolicySettings,
    ReplaySettings,
    estimate_network_flops,
)
from halfsight.utils.plugin_options import create_settings_class

if TYPE_CHECKING:
    from halfsight.core.types import Spec

# An actor and a critic of the default architecture, at three passes for a gradient.
_PASSES_PER_UPDATE = 6


class PluginMethodSettings(MethodSettings):
    """The common settings, and a field for each keyword argument of a learner."""

    learner_class: ClassVar[Any]

    @property
    def needs_state(self) -> bool:
        return self.learner_class.needs_state

    def estimate_flops(self, spec: "Spec") -> tuple[int, int]:
        agent_flops = estimate_network_flops(spec, self.width)
        step_count = self.batch * (self.get_sequence_length(spec.limit) + 1)
        return agent_flops, _PASSES_PER_UPDATE * step_count * agent_flops


class _OnPolicyPluginSettings(PluginMethodSettings, OnPolicySettings):
    pass


class _ReplayPluginSettings(PluginMethodSettings, ReplaySettings):
    pass


@functools.cache
def get_learner_settings_class(learner_class: Any) -> type[PluginMethodSettings]:
    """Return the settings class of a user's subclass of `Learner`.

    Raises:
        UsageError: If `learner_class` does not declare `is_on_policy`.
    """
    if not isinstance(getattr(learner_class, "is_on_policy", None), bool):
        raise UsageError(
            f"{learner_class.__name__} must set the class attribute is_on_policy to "
            "True or False."
        )
    is_on_policy = learner_class.is_on_policy
    base = _OnPolicyPluginSettings if is_on_policy else _ReplayPluginSettings
    settings_class = create_settings_class(learner_class, base)
    settings_class.learner_class = learner_class
    return settings_class
