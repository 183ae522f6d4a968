"""The decentralised controller of the value methods, ELP and the PPO family."""

from typing import ClassVar

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray

from halfsight.core.types import Spec, View
from halfsight.networks.action_heads import make_action_head
from halfsight.networks.agent_state import AgentState, encode_last_action
from halfsight.networks.agents import (
    Agent,
    Architecture,
    make_initial_state,
    step_agents,
)
from halfsight.networks.communication.bit_channels import DialConfig, RialConfig
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    NoChannelConfig,
    is_on_channel,
    mask_off_channel,
)
from halfsight.networks.communication.commnet import CommNetConfig
from halfsight.networks.communication.gumbel_medium import GumbelMediumConfig
from halfsight.networks.communication.plugin_channel import PluginChannelConfig
from halfsight.networks.communication.routing import Routing
from halfsight.networks.controllers.base import (
    NetworkPolicyConfig,
    PolicyConfig,
    PolicyController,
    describe_network,
)
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.networks.normalisation import Normaliser
from halfsight.networks.user_code import UserCode


class GreedyController(eqx.Module):
    """Agents that each act greedily on their own observation, mask, state and messages.

    It implements `PolicyController` and `SupportsRouting`.
    """

    normaliser: Normaliser
    agent: Agent
    channel: Channel
    architecture: Architecture = eqx.field(static=True)

    @classmethod
    def from_network(
        cls, normaliser: Normaliser, network: MultiAgentNetwork
    ) -> "GreedyController":
        """Return the parts of a training `network` that are used at execution."""
        return cls(normaliser, network.agent, network.channel, network.architecture)

    @property
    def spec(self) -> Spec:
        return self.agent.spec.extend_obs(-self.channel.message_size)

    def reset(self) -> AgentState:
        return make_initial_state(self.agent, self.channel)

    def act(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        carry: AgentState,
    ) -> tuple[Num[Array, " agent ..."], AgentState]:
        return self._select_actions(obs, legal, is_on_channel(self.spec, obs), carry)

    def select_actions(
        self, view: View, carry: AgentState, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], AgentState]:
        present = mask_off_channel(self.spec, view).alive
        return self._select_actions(view.obs, view.legal, present, carry)

    def get_routing(self, view: View, carry: AgentState) -> Routing:
        obs, present = (
            self.normaliser(view.obs),
            mask_off_channel(self.spec, view).alive,
        )
        return self.channel.get_routing(obs, view.alive, present, carry.messages)

    def to_config(self) -> PolicyConfig:
        architecture = self.architecture
        return GreedyConfig(
            spec=self.spec,
            channel=self.channel.to_config(),
            width=architecture.width,
            recurrent=architecture.recurrent,
            aim=architecture.aim,
            network=describe_network(architecture.network),
            shared_blocks=self.normaliser.shared_blocks,
        )

    def _select_actions(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        present: Bool[Array, " agent"],
        carry: AgentState,
    ) -> tuple[Num[Array, " agent ..."], AgentState]:
        agent_output = step_agents(
            self.agent, self.channel, self.normaliser(obs), present, carry
        )
        actions = make_action_head(self.spec).compute_greedy_actions(
            agent_output.outputs, legal
        )
        messages = self.channel.send_messages(agent_output.features, present)
        last_action = encode_last_action(self.spec, actions)
        return actions, agent_output.to_state(last_action, messages)


class GreedyConfig(NetworkPolicyConfig):
    """The stored config of a `GreedyController`."""

    supported_channels: ClassVar[tuple[type[ChannelConfig], ...]] = (
        NoChannelConfig,
        CommNetConfig,
        DialConfig,
        RialConfig,
        GumbelMediumConfig,
        PluginChannelConfig,
    )

    name: str = "greedy"
    recurrent: bool
    aim: bool

    def build(self, user_code: UserCode) -> PolicyController:
        spec, key = self.spec, jax.random.key(0)
        architecture = Architecture(
            self.width, self.recurrent, self.aim, self.get_network(user_code)
        )
        channel = self.channel.build(
            ChannelContext(
                spec, self.width, share_weights=True, user_code=user_code, key=key
            )
        )
        network = MultiAgentNetwork(spec, architecture, channel=channel, key=key)
        return GreedyController.from_network(self.make_normaliser(), network)
