"""Runs a user's `AgentNetwork` for all agents, in the stages of the built-in one."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.types import Carry, Spec
from halfsight.errors import UsageError
from halfsight.networks.agent_state import AgentOutput, make_agent_indices
from halfsight.networks.communication.channel import Embeddings
from halfsight.networks.communication.presence import Obs
from halfsight.networks.layers import Dense
from halfsight.networks.plugin_module import PluginModule, make_float_shape
from halfsight.utils.plugin_errors import check_arrays, describe_arrays
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.trees import batch_apply


def create_network(
    factory: PluginFactory, spec: Spec, output_size: int, key: PRNGKeyArray
) -> tuple[PluginModule, int]:
    """Construct a user's `AgentNetwork`, and return it with its feature size.

    Raises:
        UsageError: If one of its methods fails, or returns the wrong shape.
    """
    network = PluginModule.create(factory, spec, output_size, key=key)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    inputs = (make_float_shape(spec.obs_size), index, index)
    outputs, features, _ = jax.eval_shape(
        apply_network, network, *inputs, network.make_initial_carry()
    )
    name = network.format_method()
    check_arrays(name, "outputs", outputs, make_float_shape(output_size))
    if getattr(features, "ndim", 0) != 1 or features.dtype != jnp.float32:
        raise UsageError(
            f"{name} must return features as float32[size], one vector, not "
            f"{describe_arrays(features)}."
        )
    return network, features.size


def apply_network(
    network: PluginModule,
    obs: Float[Array, " feature"],
    last_action: Int[Array, ""],
    agent_index: Int[Array, ""],
    carry: Carry,
) -> tuple:
    """Return one agent's outputs, features and next carry."""
    arguments = (obs, last_action, agent_index, carry)
    return network.call_with_carry(("outputs", "features"), *arguments)


class PluginAgent(eqx.Module):
    """A user's `AgentNetwork`, which runs whole as the core stage.

    A built-in channel works on embeddings. For one, a dense layer embeds the
    observation, and the channel's result is appended to the network's input.

    Args:
        factory: Constructs the network.
        spec: The sizes of the task, with any appended features in `obs_size`.
        output_size: The size of the network's outputs.
        embedding_size: The size of the embeddings and features that a built-in channel
            needs, or 0 if there is none.
        key: The key for weight initialisation.
    """

    network: PluginModule
    encoder: Dense | None
    feature_projection: Dense | None
    spec: Spec = eqx.field(static=True)
    feature_size: int = eqx.field(static=True)

    def __init__(
        self,
        factory: PluginFactory,
        spec: Spec,
        output_size: int,
        embedding_size: int,
        key: PRNGKeyArray,
    ) -> None:
        network_spec = spec.extend_obs(embedding_size)
        self.network, size = create_network(factory, network_spec, output_size, key)
        self.encoder = self.feature_projection = None
        if embedding_size:
            encoder_key, projection_key = jax.random.split(jax.random.fold_in(key, 1))
            self.encoder = Dense(spec.obs_size, embedding_size, key=encoder_key)
            self.feature_projection = Dense(size, embedding_size, key=projection_key)
        self.spec, self.feature_size = spec, embedding_size or size

    def initial_carry(self) -> Carry:
        return self.network.make_initial_carry()

    def apply_encoder(
        self, obs: Obs, last_action: Int[Array, "*batch agent"]
    ) -> Embeddings:
        if self.encoder is None:
            return obs[..., :0]
        return batch_apply(self.encoder, last_action.shape)(obs)

    def apply_core(
        self,
        embeddings: Embeddings,
        hidden: Carry,
        obs: Obs,
        last_action: Int[Array, "*batch agent"],
    ) -> AgentOutput:
        shape = last_action.shape
        apply = batch_apply(lambda *inputs: apply_network(self.network, *inputs), shape)
        inputs = jnp.concatenate([obs, embeddings], -1)
        agent_indices = make_agent_indices(self.spec, shape)
        outputs, features, hidden = apply(inputs, last_action, agent_indices, hidden)
        if self.feature_projection is not None:
            features = batch_apply(self.feature_projection, shape)(features)
        return AgentOutput(outputs, features, hidden)

    def apply_head(self, core_output: AgentOutput, obs: Obs) -> AgentOutput:
        return core_output
