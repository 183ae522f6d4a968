"""The default agent network, on a flat observation with a one-hot agent ID."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.networks.layers import Dense, Gru
from halfsight.networks.staged_agent import StagedAgentNetwork, make_core
from halfsight.networks.target_head import TargetHead


def append_one_hots(
    spec: Spec,
    inputs: Float[Array, " input"],
    last_action: Int[Array, ""],
    agent_index: Int[Array, ""],
) -> Float[Array, " extended_input"]:
    """Append the last action and the agent ID, which is zeros if `spec.anonymous`."""
    action_one_hot = jax.nn.one_hot(last_action, spec.actions)
    agent_one_hot = jax.nn.one_hot(agent_index, spec.agents)
    if spec.anonymous:
        agent_one_hot = jnp.zeros_like(agent_one_hot)
    return jnp.concatenate([inputs, action_one_hot, agent_one_hot])


class DenseAgentNetwork(StagedAgentNetwork):
    """[observation, last action, agent ID] → dense, norm, ReLU → GRU → outputs.

    Args:
        spec: The task's sizes.
        output_size: The size of the outputs.
        key: The key for weight initialisation.
        width: The hidden size.
        recurrent: If false, a dense layer replaces the GRU and the carry is empty.
        aim: Whether to add a `TargetHead`, for actions that select an entity.
    """

    encoder: Dense
    core: Gru | Dense
    head: Dense
    target_head: TargetHead | None
    spec: Spec = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        output_size: int,
        key: PRNGKeyArray,
        *,
        width: int = 64,
        recurrent: bool = True,
        aim: bool = False,
    ) -> None:
        encoder_key, core_key, head_key = jax.random.split(key, 3)
        input_size = spec.obs_size + spec.actions + spec.agents
        self.encoder = Dense(input_size, width, key=encoder_key)
        self.core = make_core(width, recurrent=recurrent, key=core_key)
        self.head = Dense(width, output_size, key=head_key)
        target_key = jax.random.fold_in(head_key, 1)
        self.target_head = TargetHead(spec, width, key=target_key) if aim else None
        self.spec = spec

    def encode(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
    ) -> Float[Array, " width"]:
        return self.encoder(append_one_hots(self.spec, obs, last_action, agent_index))

    def decode(
        self, features: Float[Array, " width"], obs: Float[Array, " feature"]
    ) -> Float[Array, " output"]:
        outputs = self.head(features)
        if self.target_head is not None:
            outputs += self.target_head(features, obs)
        return outputs
