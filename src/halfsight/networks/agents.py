"""Builds the selected agent network, and runs one step of all agents."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.actions import NO_ACTION
from halfsight.core.types import Spec
from halfsight.networks.agent_state import AgentOutput, AgentState
from halfsight.networks.communication.channel import Channel, ChannelNoise, Embeddings
from halfsight.networks.communication.presence import AgentMask, Obs
from halfsight.networks.layers import norm_relu
from halfsight.networks.plugin_agent import PluginAgent
from halfsight.networks.registry import DENSE, load_network_class
from halfsight.networks.staged_agent import StagedAgentNetwork
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.trees import tree_repeat

Agent = StagedAgentNetwork | PluginAgent


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The choice of an agent network."""

    width: int
    """The hidden size of a built-in network, and of a built-in channel."""
    recurrent: bool
    aim: bool = False
    """It applies only to the dense network."""
    network: str | PluginFactory = DENSE
    """A built-in network's name, or a user's network, to which `recurrent` does not
    apply."""

    def build(
        self, spec: Spec, output_size: int, channel: Channel, key: PRNGKeyArray
    ) -> Agent:
        """Initialise a network whose input ends with the messages of `channel`."""
        spec = spec.extend_obs(channel.message_size)
        if isinstance(self.network, PluginFactory):
            embedding_size = self.width if channel.uses_embeddings else 0
            return PluginAgent(self.network, spec, output_size, embedding_size, key)
        options = {"aim": self.aim} if self.network == DENSE else {}
        return load_network_class(self.network)(
            spec,
            output_size,
            key,
            width=self.width,
            recurrent=self.recurrent,
            **options,
        )


def make_initial_state(agent: Agent, channel: Channel) -> AgentState:
    """Return the agents' state at the start of an episode."""
    spec = agent.spec
    hidden = tree_repeat(agent.initial_carry(), spec.agents)
    last_action = jnp.full(spec.agents, NO_ACTION, jnp.int32)
    messages, channel_carry = channel.initial_state(spec), channel.initial_carry()
    return AgentState(hidden, last_action, messages, channel_carry)


def embed_inputs(
    agent: Agent,
    channel: Channel,
    obs: Obs,
    present: AgentMask,
    last_action: Array,
    state_embedding: Float[Array, "*batch width"] | None,
    channel_noise: ChannelNoise,
) -> Embeddings:
    """Run the stages that have no recurrence. See `step_agents` for the arguments."""
    embeddings = agent.apply_encoder(obs, last_action)
    if state_embedding is not None:
        embeddings += state_embedding[..., None, :]
    return channel.embed_observations(embeddings, obs, present, channel_noise)


def step_agents(
    agent: Agent,
    channel: Channel,
    obs: Obs,
    present: AgentMask,
    agent_state: AgentState,
    state_embedding: Float[Array, "*batch width"] | None = None,
    channel_noise: ChannelNoise = None,
) -> AgentOutput:
    """Run the agent network for one step.

    Args:
        agent: The shared network.
        channel: The only path by which one agent's input reaches another's output.
        obs: The normalised observations.
        present: The agents that are on the channel.
        agent_state: The state from the previous step.
        state_embedding: The encoded global state, for a centralised network.
        channel_noise: The channel's training noise, or None at execution.
    """
    hidden, last_action, messages, channel_carry = agent_state
    obs, channel_carry = channel.append_messages(obs, present, channel_carry)
    embeddings = embed_inputs(
        agent, channel, obs, present, last_action, state_embedding, channel_noise
    )
    embeddings = norm_relu(channel.receive_messages(embeddings, messages, present))
    output = agent.apply_core(embeddings, hidden, obs, last_action)
    return agent.apply_head(output, obs)._replace(channel_carry=channel_carry)
