"""Construction of the mixer that `method.mixer` names: built-in or custom."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.methods.q_learning.settings import TdSettings
from halfsight.networks import mixers
from halfsight.networks.mixers import Mixer, MixerContext
from halfsight.networks.plugin_module import PluginModule, make_float_shape
from halfsight.utils.plugin_errors import check_arrays

AnyMixer = Mixer | PluginModule


def make_mixer(spec: Spec, settings: TdSettings, key: PRNGKeyArray) -> AnyMixer:
    """Initialise `settings.mixer`.

    Raises:
        UsageError: If a custom mixer fails, or returns the wrong shape.
    """
    if (factory := settings.get_plugin_factory("mixer")) is None:
        return _make_builtin_mixer(spec, settings, key)
    mixer = PluginModule.create(factory, spec, key=key)
    q, obs = jnp.zeros(spec.agents), jnp.zeros((spec.agents, spec.obs_size))
    context = MixerContext(jnp.zeros(spec.state_size), obs, q.astype(int), q)
    value = jax.eval_shape(PluginModule.__call__, mixer, q, context)
    shapes = (make_float_shape(), make_float_shape(1), q)
    check_arrays(mixer.format_method(), "the value", value, *shapes)
    return mixer


def _make_builtin_mixer(spec: Spec, settings: TdSettings, key: PRNGKeyArray) -> Mixer:
    width, hyper_width = settings.mixer_width, settings.hyper_width
    head_count = settings.heads
    match settings.mixer:
        case "iql":
            return mixers.IqlMixer()
        case "vdn":
            return mixers.VdnMixer()
        case "qatten":
            return mixers.QattenMixer(spec, width, hyper_width, head_count, key=key)
        case "qplex":
            layer_count = settings.head_layers
            return mixers.QplexMixer(
                spec, hyper_width, head_count, layer_count, key=key
            )
        case _:  # qmix, cw-qmix and ow-qmix
            return mixers.QmixMixer(spec, width, hyper_width, key=key)
