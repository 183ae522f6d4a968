"""The decentralised controller of the DDPG family."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray

from halfsight.core.types import Spec, View
from halfsight.networks.action_heads import make_action_head
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelState,
    Inbox,
    NoChannelConfig,
    is_on_channel,
    mask_off_channel,
)
from halfsight.networks.communication.observation_channels import (
    AllToAllConfig,
    LearnedMediumConfig,
    OracleMediumConfig,
)
from halfsight.networks.communication.plugin_channel import PluginChannelConfig
from halfsight.networks.communication.presence import Obs, mask_absent
from halfsight.networks.communication.routing import Routing
from halfsight.networks.controllers.base import (
    NetworkPolicyConfig,
    PolicyConfig,
    PolicyController,
    describe_network,
)
from halfsight.networks.normalisation import Normaliser
from halfsight.networks.plugin_actor import (
    ActorNetwork,
    PluginMlp,
    append_messages,
    make_actor_network,
)
from halfsight.networks.pooling import PoolingSizes
from halfsight.networks.registry import DENSE
from halfsight.networks.user_code import UserCode
from halfsight.utils.settings import NonNegativeInt


def make_actor_inputs(
    normaliser: Normaliser, obs: Obs, inbox: Inbox
) -> Float[Array, "*batch agent input"]:
    """Normalise each agent's observation and inbox, and concatenate them."""
    normalised = normaliser(jnp.concatenate([obs[..., None, :], inbox], -2))
    return normalised.reshape(*obs.shape[:-1], -1)


class DdpgController(eqx.Module):
    """Deterministic actors, each acting on its own observation, mask and inbox.

    It implements `PolicyController` and `SupportsRouting`. Its carry is the channel's
    state.
    """

    normaliser: Normaliser
    actor: ActorNetwork
    channel: Channel
    spec: Spec = eqx.field(static=True)
    width: int = eqx.field(static=True)
    """The hidden size of the built-in networks."""

    def reset(self) -> ChannelState:
        return self.channel.initial_state(self.spec)

    def act(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        carry: ChannelState,
    ) -> tuple[Num[Array, " agent ..."], ChannelState]:
        return self._select_actions(obs, legal, obs, carry)

    def select_actions(
        self, view: View, carry: ChannelState, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], ChannelState]:
        return self._select_actions(view.obs, view.legal, mask_absent(view), carry)

    def get_routing(self, view: View, carry: ChannelState) -> Routing:
        obs, present = (
            self.normaliser(view.obs),
            mask_off_channel(self.spec, view).alive,
        )
        return self.channel.get_routing(obs, view.alive, present, carry)

    def to_config(self) -> PolicyConfig:
        actor, set_width, network = self.actor, 0, DENSE
        if isinstance(actor, PluginMlp):
            network = actor.choice
        elif actor.pooling:
            set_width = actor.pooling.sizes.width
        return DdpgConfig(
            spec=self.spec,
            channel=self.channel.to_config(),
            width=self.width,
            share_weights=actor.shared,
            set_width=set_width,
            network=describe_network(network),
            shared_blocks=self.normaliser.shared_blocks,
        )

    def _select_actions(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        channel_obs: Float[Array, "agent feature"],
        carry: ChannelState,
    ) -> tuple[Num[Array, " agent ..."], ChannelState]:
        inbox, carry = self.channel.share_observations(channel_obs, carry)
        inputs = make_actor_inputs(self.normaliser, obs, inbox)
        present = is_on_channel(self.spec, channel_obs)
        logits = self.actor(append_messages(self.channel, inputs, present))
        return make_action_head(self.spec).compute_greedy_actions(logits, legal), carry


class DdpgConfig(NetworkPolicyConfig):
    """The stored config of a `DdpgController`."""

    supported_channels: ClassVar[tuple[type[ChannelConfig], ...]] = (
        NoChannelConfig,
        AllToAllConfig,
        OracleMediumConfig,
        LearnedMediumConfig,
        PluginChannelConfig,
    )

    name: str = "ddpg"
    share_weights: bool
    set_width: NonNegativeInt

    def build(self, user_code: UserCode) -> PolicyController:
        spec, key = self.spec, jax.random.key(0)
        channel = self.channel.build(
            ChannelContext(spec, self.width, self.share_weights, user_code, key)
        )
        actor = make_actor_network(
            spec,
            self.get_network(user_code),
            self.width,
            PoolingSizes(1 + channel.count_messages(spec), self.set_width),
            channel.message_size,
            shared=self.share_weights,
            key=key,
        )
        return DdpgController(self.make_normaliser(), actor, channel, spec, self.width)
