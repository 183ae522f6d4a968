"""The registry of methods and their required capabilities. It loads without JAX."""

import dataclasses
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.methods.base_settings import MethodSettings
from halfsight.methods.ddpg import settings as ddpg
from halfsight.methods.elp import settings as elp
from halfsight.methods.plugin_settings import get_learner_settings_class
from halfsight.methods.ppo import settings as ppo
from halfsight.methods.q_learning import settings as q_learning
from halfsight.utils.plugins import Plugin

if TYPE_CHECKING:
    from halfsight.core.learner import Learner

_CAPABILITY_DESCRIPTIONS = {
    "discrete": "discrete actions",
    "intrinsic_reward": "an intrinsic reward",
    "oracle_route": "an oracle route (the correct sender for each agent)",
}
# Capabilities that are required only if the named boolean setting is true.
_ENABLING_SETTINGS = {"intrinsic_reward": "intrinsic"}


@dataclasses.dataclass(frozen=True)
class Method:
    """A registry entry."""

    summary: str
    """The description that `halfsight list` prints."""
    family: str
    """The name by which a recipe's `families` selects it."""
    settings: type[MethodSettings]
    learner_path: str
    """MODULE:CLASS, relative to `halfsight.methods`."""
    required_capabilities: tuple[str, ...] = ()
    """The `Task.capabilities` that it requires under the default settings."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that distinguish it from methods with the same learner."""

    @property
    def learner(self) -> "Callable[..., Learner]":
        """The learner class, which takes a `Task` and the settings. It imports JAX."""
        return pkgutil.resolve_name(f"halfsight.methods.{self.learner_path}")


def _define_td_method(
    summary: str,
    mixer: str,
    settings: type[MethodSettings] = q_learning.ValueSettings,
    learner: str = "q_learning.learner:TdLearner",
    family: str = "value",
) -> Method:
    return Method(summary, family, settings, learner, ("discrete",), {"mixer": mixer})


def _define_ppo_method(
    summary: str,
    critic: str,
    settings: type[MethodSettings] = ppo.PpoSettings,
    learner: str = "ppo.learner:PpoLearner",
) -> Method:
    return Method(summary, "ppo", settings, learner, (), {"critic": critic})


def _define_ddpg_method(
    summary: str,
    critic: str,
    learner: str = "ddpg.learner:DdpgLearner",
    required_capabilities: tuple[str, ...] = (),
    settings: type[MethodSettings] = ddpg.DdpgSettings,
) -> Method:
    return Method(
        summary, "ddpg", settings, learner, required_capabilities, {"critic": critic}
    )


METHODS = {
    "elp": _define_td_method(
        "distils a state-conditioned teacher into decentralised policies",
        "qmix",
        elp.ElpSettings,
        "elp.learner:ElpLearner",
    ),
    "elp-plus": _define_td_method(
        "ELP with a teacher that evaluates the student's policy",
        "qmix",
        elp.ElpPlusSettings,
        "elp.elp_plus:ElpPlusLearner",
    ),
    "elp-ppo": _define_ppo_method(
        "MAPPO with distillation from a state-conditioned guide policy",
        "central",
        elp.ElpPpoSettings,
        "elp.elp_ppo:ElpPpoLearner",
    ),
    "iql": _define_td_method("independent Q-learning (DQN, for one agent)", "iql"),
    "vdn": _define_td_method(
        "value decomposition: the sum of per-agent Q-values", "vdn"
    ),
    "qmix": _define_td_method(
        "monotonic value factorisation with a hypernetwork mixer", "qmix"
    ),
    "cw-qmix": _define_td_method("centrally weighted QMIX", "cw-qmix"),
    "ow-qmix": _define_td_method("optimistically weighted QMIX", "ow-qmix"),
    "qtran": _define_td_method(
        "a joint Q-network, factorised by soft constraints", "qtran"
    ),
    "qplex": _define_td_method("duplex duelling value factorisation", "qplex"),
    "qatten": _define_td_method(
        "value factorisation by multi-head attention", "qatten"
    ),
    "pqn": _define_td_method(
        "on-policy VDN, with no replay buffer or target network",
        "vdn",
        q_learning.PqnSettings,
        family="pqn",
    ),
    "maddpg-m": _define_ddpg_method(
        "DDPG with learned routing of observations between agents",
        "local",
        "ddpg.maddpg_m:MaddpgMLearner",
        ("intrinsic_reward",),
        ddpg.MaddpgMSettings,
    ),
    "ddpg": _define_ddpg_method(
        "independent DDPG, with local actors and critics", "local"
    ),
    "maddpg": _define_ddpg_method("DDPG with centralised critics", "central"),
    "meta-agent": _define_ddpg_method(
        "MADDPG with centralised actors, at execution too",
        "central",
        "ddpg.learner:MetaAgentLearner",
        settings=ddpg.CommunicatingDdpgSettings,
    ),
    "ddpg-oc": _define_ddpg_method(
        "DDPG with optimal communication, routed by an oracle",
        "local",
        "ddpg.learner:DdpgOcLearner",
        ("oracle_route",),
        ddpg.CommunicatingDdpgSettings,
    ),
    "ippo": _define_ppo_method("independent PPO, with local critics", "local"),
    "mappo": _define_ppo_method(
        "multi-agent PPO, with a state-conditioned critic", "central"
    ),
    "rial": _define_td_method(
        "Q-learning of both actions and discrete messages",
        "iql",
        q_learning.RialSettings,
        "q_learning.dial_rial:RialLearner",
    ),
    "dial": _define_td_method(
        "Q-learning with differentiable messages",
        "iql",
        q_learning.DialSettings,
        "q_learning.dial_rial:DialLearner",
    ),
    "commnet": _define_ppo_method(
        "PPO with communication by mean-pooled hidden states",
        "central",
        ppo.CommNetSettings,
        "ppo.commnet:CommNetLearner",
    ),
}


def find_method(name: str) -> Method:
    """Return the registry entry of the method `name`, or one for a `Plugin`.

    Raises:
        UsageError: If there is no such method.
    """
    if isinstance(name, Plugin):
        return _define_plugin_method(name.cls)
    if name not in METHODS:
        error = make_unknown_name_error("method", name, METHODS)
        raise UsageError(f"{error} For a custom method, use FILE.py:CLASS.")
    return METHODS[name]


def _define_plugin_method(learner_class: Any) -> Method:
    settings = get_learner_settings_class(learner_class)
    return Method(
        summary="",
        family="ppo" if settings.is_on_policy else "value",
        settings=settings,
        learner_path="plugin_learner:PluginLearner",
        required_capabilities=("discrete",) * learner_class.needs_discrete_actions,
    )


def list_compatible_methods(capabilities: Collection[str]) -> list[str]:
    """Return the methods that `capabilities` support, under default settings."""
    return [
        name
        for name, method in METHODS.items()
        if set(method.required_capabilities) <= set(capabilities)
    ]


def format_compatible_methods(compatible: Collection[str]) -> str:
    """Join `compatible` and the methods that support any task with a setting off."""
    conditional = [
        f"{name} (with {_format_disabling_flags(method.required_capabilities)})"
        for name, method in METHODS.items()
        if name not in compatible
        and set(method.required_capabilities) <= set(_ENABLING_SETTINGS)
    ]
    return ", ".join([*compatible, *conditional])


def check_compatibility(
    method: str,
    settings: MethodSettings,
    task: str,
    capabilities: Collection[str],
    hint: str = "",
) -> None:
    """Check that a task has the capabilities that `method` requires.

    Args:
        method: The method's name.
        settings: Its settings, which can disable a requirement.
        task: The task's name, for the error message.
        capabilities: The value of `Task.capabilities`.
        hint: Text to append to the first sentence of the error message.

    Raises:
        UsageError: If a capability is missing. It lists the compatible methods.
    """
    disabled = {
        capability
        for capability, setting in _ENABLING_SETTINGS.items()
        if not getattr(settings, setting, False)
    }
    missing = sorted(
        set(find_method(method).required_capabilities) - disabled - set(capabilities)
    )
    if not missing:
        return
    if flags := _format_disabling_flags(missing):
        hint += f" To train without it, add {flags}."
    required = " and ".join(
        _CAPABILITY_DESCRIPTIONS[capability] for capability in missing
    )
    raise UsageError(
        f"{method} needs {required}, which {task} does not have.{hint}\n"
        "Methods that fit it: "
        f"{format_compatible_methods(list_compatible_methods(capabilities))}."
    )


def _format_disabling_flags(capabilities: Collection[str]) -> str:
    return " ".join(
        f"--method.{setting} false"
        for capability, setting in _ENABLING_SETTINGS.items()
        if capability in capabilities
    )
