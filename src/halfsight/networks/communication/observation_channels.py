"""The DDPG family's channels, which copy raw observations to each agent's inbox."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from halfsight.core.types import Spec
from halfsight.networks.agent_mlp import AgentMlp
from halfsight.networks.communication.channel import (
    Channel,
    ChannelConfig,
    ChannelContext,
    ChannelState,
    Inbox,
)
from halfsight.networks.communication.presence import AgentMask, Obs, is_present
from halfsight.networks.communication.routing import (
    NO_SENDER,
    Routing,
    SlotCount,
    select_senders,
)
from halfsight.networks.normalisation import Normaliser
from halfsight.networks.user_code import OracleRoute
from halfsight.utils.settings import PositiveInt
from halfsight.utils.trees import tree_where

Route = Int[Array, "agent *slot"]


class AllToAllChannel(Channel):
    """Every agent receives every observation, as in the Meta-agent baseline."""

    def to_config(self) -> ChannelConfig:
        return AllToAllConfig()

    def count_messages(self, spec: Spec) -> int:
        return spec.agents

    def share_observations(
        self, obs: Obs, state: ChannelState
    ) -> tuple[Inbox, ChannelState]:
        return jnp.broadcast_to(obs, (len(obs), *obs.shape)), state

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        return Routing.make_all_to_all(alive)


class AllToAllConfig(ChannelConfig):
    """The stored config of an `AllToAllChannel`."""

    name: str = "all_to_all"

    def build(self, context: ChannelContext) -> Channel:
        return AllToAllChannel()


class MediumState(NamedTuple):
    """The contents of a medium."""

    inbox: Float[Array, "*batch agent joined"]
    """The unnormalised observations that each agent received, concatenated."""
    senders: Int[Array, "*batch message"]
    """Their senders, in the same order. An empty slot has `NO_SENDER`, and zeros."""
    age: Int[Array, "*batch"]
    """The steps for which it has been in use, this one included; 0 initially."""

    @classmethod
    def initial_state(cls, spec: Spec, slots: int) -> "MediumState":
        """Return the state before an episode's first step."""
        inbox = jnp.zeros((spec.agents, slots * spec.obs_size))
        return cls(inbox, jnp.zeros(spec.agents * slots, jnp.int32), jnp.int32(0))

    @property
    def route(self) -> Int[Array, "*batch agent slot"]:
        """`senders`, by receiver and slot."""
        return self.senders.reshape(*self.inbox.shape[:-1], -1)

    @property
    def messages(self) -> Float[Array, "*batch agent slot feature"]:
        """`inbox`, by receiver and slot."""
        return self.inbox.reshape(*self.route.shape, -1)

    def advance(self, obs: Obs, route: Route, hold: int) -> "MediumState":
        """Return the state one step later.

        Args:
            obs: The unnormalised observations. A slot whose sender has a row of zeros
                is empty until the next refresh.
            route: Each receiver's senders, used only if the medium is refreshed.
            hold: The interval between refreshes, during which both the senders and
                their observations are frozen.
        """
        senders = route.ravel()
        refreshed = MediumState(
            obs[senders].reshape(len(obs), -1), senders, jnp.int32(1)
        )
        medium = tree_where(
            self.age % hold == 0, refreshed, self._replace(age=self.age + 1)
        )
        is_filled = (medium.route != NO_SENDER) & is_present(obs)[medium.route]
        return MediumState(
            jnp.where(is_filled[..., None], medium.messages, 0.0).reshape(len(obs), -1),
            jnp.where(is_filled, medium.route, NO_SENDER).ravel(),
            medium.age,
        )


class Medium(Channel):
    """Each agent receives one observation in each of `slots`, possibly its own.

    The contents are refreshed every `hold` steps (Kilinc and Montana, 2018).
    """

    stores_inbox: ClassVar[bool] = True

    hold: int = eqx.field(static=True)
    slots: int = eqx.field(static=True)

    @property
    def selects_senders(self) -> bool:
        return True

    @abc.abstractmethod
    def compute_route(self, obs: Obs) -> Route:
        """Return each receiver's senders, given the unnormalised `obs`."""

    def initial_state(self, spec: Spec) -> MediumState:
        return MediumState.initial_state(spec, self.slots)

    def count_messages(self, spec: Spec) -> int:
        return self.slots

    def share_observations(
        self, obs: Obs, state: MediumState
    ) -> tuple[Inbox, MediumState]:
        state = state.advance(obs, self.compute_route(obs), self.hold)
        return state.messages, state

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: MediumState
    ) -> Routing:
        return Routing(jnp.where(alive[:, None], state.route, NO_SENDER), state.inbox)


class OracleMedium(Medium):
    """DDPG-OC's medium: the task's `oracle_route` selects the senders."""

    oracle_route: OracleRoute = eqx.field(static=True)

    @classmethod
    def from_oracle_route(cls, oracle_route: OracleRoute, spec: Spec) -> "OracleMedium":
        """Return a medium with `hold` 1, and as many slots as `oracle_route` fills."""
        obs = jax.ShapeDtypeStruct((spec.agents, spec.obs_size), jnp.float32)
        slots = jax.eval_shape(oracle_route, obs).size // spec.agents
        return cls(1, slots, oracle_route)

    def to_config(self) -> ChannelConfig:
        return OracleMediumConfig()

    def compute_route(self, obs: Obs) -> Route:
        return self.oracle_route(obs)


class OracleMediumConfig(ChannelConfig):
    """The stored config of an `OracleMedium`. The route function is not stored."""

    name: str = "oracle_medium"

    def build(self, context: ChannelContext) -> Channel:
        return OracleMedium.from_oracle_route(
            context.user_code.get_oracle_route(), context.spec
        )


class LearnedMedium(Medium):
    """MADDPG-M's medium: each sender computes its logits from its own observation."""

    normaliser: Normaliser
    sender_logits: AgentMlp

    def to_config(self) -> ChannelConfig:
        return LearnedMediumConfig(
            hold=self.hold,
            slots=self.slots,
            receiver_count=self.sender_logits.output_size,
        )

    def compute_route(self, obs: Obs) -> Route:
        logits = self.sender_logits(self.normaliser(obs))
        return select_senders(logits, is_present(obs), self.slots)


class LearnedMediumConfig(ChannelConfig):
    """The stored config of a `LearnedMedium`."""

    name: str = "learned_medium"
    hold: PositiveInt
    slots: SlotCount
    receiver_count: PositiveInt

    def build(self, context: ChannelContext) -> Channel:
        spec = context.spec
        sizes = (spec.obs_size, context.width, self.receiver_count)
        sender_logits = AgentMlp(
            spec, *sizes, shared=context.share_weights, key=context.key
        )
        normaliser = Normaliser.initial_state(spec.obs_size)
        return LearnedMedium(self.hold, self.slots, normaliser, sender_logits)
