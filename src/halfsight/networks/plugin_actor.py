"""The DDPG family's actor, where its network, channel or loss is a plug-in."""

import dataclasses
import json

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.actions import NO_ACTION
from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.networks.agent_mlp import AgentMlp, check_weight_sharing
from halfsight.networks.agent_state import make_agent_indices
from halfsight.networks.auxiliary_loss import PluginAuxiliaryLoss
from halfsight.networks.communication.channel import Channel, NoChannel
from halfsight.networks.communication.presence import AgentMask
from halfsight.networks.plugin_agent import apply_network, create_network
from halfsight.networks.plugin_module import PluginModule
from halfsight.networks.pooling import PoolingSizes
from halfsight.networks.registry import DENSE, load_network_class
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.trees import batch_apply, count_bytes

Inputs = Float[Array, "*batch agent input"]
Outputs = Float[Array, "*batch agent output"]
Features = Float[Array, "*batch agent width"]


class PluginMlp(eqx.Module):
    """An `AgentNetwork` without a carry, in the place of an `AgentMlp`.

    Args:
        choice: A built-in network's name, or the constructor of a user's.
        spec: The task's sizes, with the size of one agent's input as `obs_size`.
        width: The hidden size of a built-in network.
        shared: Whether all agents share one set of weights.
        key: The key for weight initialisation.

    Raises:
        UsageError: If the network has a carry, or cannot be constructed.
    """

    network: PluginModule
    spec: Spec = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    width: int = eqx.field(static=True)
    """The size of its features."""
    choice: str | PluginFactory = eqx.field(static=True)

    def __init__(
        self,
        choice: str | PluginFactory,
        spec: Spec,
        width: int,
        *,
        shared: bool,
        key: PRNGKeyArray,
    ) -> None:
        check_weight_sharing(spec, shared=shared)
        self.choice = factory = choice
        if isinstance(factory, str):
            options = json.dumps({"width": width, "recurrent": False})
            factory = PluginFactory(
                "network", factory, load_network_class(factory), options
            )
        keys = jax.random.split(key, 1 if shared else spec.agents)
        networks, widths = zip(
            *(create_network(factory, spec, spec.actions, key) for key in keys),
            strict=True,
        )
        check_no_carry(networks[0])
        self.network = networks[0]
        if not shared:
            self.network = jax.tree.map(lambda *leaves: jnp.stack(leaves), *networks)
        self.spec, self.shared, self.width = spec, shared, widths[0]

    def __call__(self, inputs: Inputs) -> Outputs:
        return self._apply(inputs)[0]

    def compute_features(self, inputs: Inputs) -> Features:
        return self._apply(inputs)[1]

    def _apply(self, inputs: Inputs) -> tuple[Outputs, Features]:
        def apply_agent(network: PluginModule, x: Array, index: Array) -> tuple:
            arguments = (x, jnp.int32(NO_ACTION), index, network.make_initial_carry())
            return apply_network(network, *arguments)[:2]

        def apply_team(x: Array) -> tuple:
            indices = make_agent_indices(self.spec, x.shape[:1])
            in_axes = (None if self.shared else 0, 0, 0)
            return jax.vmap(apply_agent, in_axes)(self.network, x, indices)

        return batch_apply(apply_team, inputs.shape[:-2])(inputs)


ActorNetwork = AgentMlp | PluginMlp


def make_actor_network(
    spec: Spec,
    choice: str | PluginFactory,
    width: int,
    pooling_sizes: PoolingSizes,
    message_size: int,
    *,
    shared: bool,
    key: PRNGKeyArray,
) -> ActorNetwork:
    """Initialise the network of an actor.

    Args:
        spec: The task's sizes.
        choice: A built-in network's name, or the constructor of a user's. The dense
            network is an `AgentMlp`.
        width: The hidden size of a built-in network.
        pooling_sizes: The number of observations in the input, and their pooled size.
        message_size: The size of a custom channel's messages, which end the input.
        shared: Whether all agents share one set of weights.
        key: The key for weight initialisation.
    """
    input_size = pooling_sizes.obs_count * spec.obs_size + message_size
    if choice != DENSE:
        # Each observation in the inbox has its own sets and grids.
        offsets = range(0, pooling_sizes.obs_count * spec.obs_size, spec.obs_size)
        sets = [(x + start, *sizes) for x in offsets for start, *sizes in spec.sets]
        grids = [(x + start, *sizes) for x in offsets for start, *sizes in spec.grids]
        input_spec = dataclasses.replace(
            spec, obs_size=input_size, sets=sets, grids=grids
        )
        return PluginMlp(choice, input_spec, width, shared=shared, key=key)
    sizes = (input_size, width, spec.actions)
    return AgentMlp(spec, *sizes, shared=shared, pooling_sizes=pooling_sizes, key=key)


class CompositeActor(eqx.Module):
    """An actor's network, with the channel and the loss that are trained with it."""

    network: ActorNetwork
    channel: Channel
    auxiliary_loss: PluginAuxiliaryLoss | None


Actor = ActorNetwork | CompositeActor


def split_actor(actor: Actor) -> CompositeActor:
    """Return any `actor` as its three parts."""
    if isinstance(actor, CompositeActor):
        return actor
    return CompositeActor(actor, NoChannel(), None)


def apply_actor(actor: Actor, inputs: Inputs, present: AgentMask) -> Outputs:
    """Return the logits of `actor`, whose channel connects the `present` agents."""
    actor = split_actor(actor)
    return actor.network(append_messages(actor.channel, inputs, present))


def append_messages(channel: Channel, inputs: Inputs, present: AgentMask) -> Array:
    """Return `inputs` with the messages of a `channel` that has no carry."""
    return channel.append_messages(inputs, present, None)[0]


def check_no_carry(module: PluginModule) -> None:
    """Raise `UsageError` if `module` is recurrent."""
    if count_bytes(module.make_initial_carry()):
        raise UsageError(
            f"{module.format_method('initial_carry')} must return None with this "
            "method: the DDPG family trains on single transitions, not on sequences."
        )
