"""The interface of every communication channel."""

import abc
from typing import Any, ClassVar, NamedTuple, TypeAlias

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray, Scalar

from halfsight.core.types import Carry, Spec, View
from halfsight.networks.communication.presence import AgentMask, Obs, is_present
from halfsight.networks.communication.routing import Routing
from halfsight.networks.component_config import ComponentConfig
from halfsight.networks.user_code import UserCode

Embeddings = Float[Array, "*batch agent width"]
Inbox = Float[Array, "*batch agent message feature"]
ChannelNoise = Num[Array, "..."] | None
# A pytree that a channel carries between steps, or None if it is stateless.
ChannelState: TypeAlias = Any


def is_on_channel(spec: Spec, obs: Obs) -> AgentMask:
    """Return which agents can send and receive, from their unnormalised `obs`."""
    if spec.talk_flag is None:
        return is_present(obs)
    return obs[..., spec.talk_flag] > 0.5


def mask_off_channel(spec: Spec, view: View) -> View:
    """Return `view` with `alive` false for the agents that are not on the channel."""
    return view._replace(alive=view.alive & is_on_channel(spec, view.obs))


class ChannelContext(NamedTuple):
    """What a controller passes to `ChannelConfig.build`."""

    spec: Spec
    width: int
    """The hidden size of the controller's network."""
    share_weights: bool
    user_code: UserCode
    key: PRNGKeyArray


class ChannelConfig(ComponentConfig):
    """The stored config of a channel."""

    @abc.abstractmethod
    def build(self, context: ChannelContext) -> "Channel":
        """Return a channel with this structure and untrained weights."""


class Channel(eqx.Module):
    """The base class of communication channels. Pass a subclass as `--method.channel`.

    It is constructed as `CLASS(spec, key, **options)`, from the task's `Spec` and a
    random key. Its keyword arguments are the settings `method.channel_options`. Its
    arrays are trained by the gradient of the receivers' loss.
    """

    # By default, every stage transmits nothing. Besides `__call__`, built-in channels
    # have stages that are tied to one family:
    # - `share_observations` fills an inbox of raw observations for DDPG's actors.
    # - `embed_observations`, `receive_messages` and `send_messages` run in that order
    #   within `step_agents`: the first two before the network's core, the last after.

    positional_parameters: ClassVar[tuple[str, ...]] = ("spec", "key")
    has_noise: ClassVar[bool] = False
    """Whether `sample_noise` returns noise, which replay must then store."""
    uses_embeddings: ClassVar[bool] = False
    """Whether it reads or changes the agent network's embeddings."""
    stores_inbox: ClassVar[bool] = False
    """Whether `get_routing` includes the observations received."""

    def initial_carry(self) -> Carry:
        """Return the channel's recurrent state at the start of an episode.

        It is any pytree of arrays, and None by default.
        """
        return None

    def __call__(
        self,
        obs: Float[Array, "agent feature"],
        present: Bool[Array, " agent"],
        carry: Carry,
    ) -> tuple[Float[Array, "agent message"], Carry]:
        """Compute what each agent receives, on one step of one environment.

        Args:
            obs: The normalised observations, [agent, feature].
            present: Which agents can send and receive, [agent]. The others' rows are
                zeros in `obs`, and are set to zeros in the result.
            carry: The recurrent state from the previous step.

        Returns:
            The messages [agent, size], whose row i is appended to agent i's
            observation, and the next carry.
        """
        return obs[:, :0], carry

    def get_senders(
        self, obs: Float[Array, "agent feature"], present: Bool[Array, " agent"]
    ) -> Int[Array, "agent slot"]:
        """Return the agents from whom each agent receives; by default, all others.

        `watch` draws these links. If a subclass overrides this method and the task has
        an oracle route, evaluations report the routing accuracy.

        Args:
            obs: As for `__call__`.
            present: As for `__call__`.

        Returns:
            Sender indices, [agent, slot], with -1 in an empty slot.
        """
        return Routing.make_all_to_all(present).senders

    @property
    def selects_senders(self) -> bool:
        """Whether it selects a sender for each slot, so that routing can be scored."""
        return False

    @property
    def message_size(self) -> int:
        """The number of features that `append_messages` appends."""
        return 0

    def to_config(self) -> ChannelConfig:
        """Return the config from which this channel's structure is rebuilt."""
        return NoChannelConfig()

    def append_messages(
        self, obs: Obs, present: AgentMask, carry: Carry
    ) -> tuple[Float[Array, "*batch agent input"], Carry]:
        """Return a batch of `obs` with its messages appended, and the next carry."""
        return obs, carry

    def initial_state(self, spec: Spec) -> ChannelState:
        """Return the channel's state at the start of an episode."""
        return None

    def count_messages(self, spec: Spec) -> int:
        """Return the size of the message axis of `share_observations`' inbox."""
        return 0

    def share_observations(
        self, obs: Obs, state: ChannelState
    ) -> tuple[Inbox, ChannelState]:
        """Return the observations that each agent receives, and the next state.

        Args:
            obs: One environment's unnormalised observations, zero for absent agents.
            state: The channel's state from the previous step.
        """
        return obs[:, None][:, :0], state

    def embed_observations(
        self,
        embeddings: Embeddings,
        obs: Obs,
        present: AgentMask,
        channel_noise: ChannelNoise,
    ) -> Embeddings:
        """Add an embedding of other agents' normalised `obs` to `embeddings`."""
        return embeddings

    def receive_messages(
        self, embeddings: Embeddings, messages: ChannelState, present: AgentMask
    ) -> Embeddings:
        """Combine `embeddings` with the messages that each agent receives.

        `messages` is the previous step's result of `send_messages`.
        """
        return embeddings

    def sample_noise(
        self,
        features: Embeddings,
        present: AgentMask,
        epsilon: Scalar,
        key: PRNGKeyArray,
    ) -> ChannelNoise:
        """Sample the channel's training noise from `key`.

        It is stored in `Transitions.extras` and reused in updates.
        """
        return None

    def send_messages(
        self,
        features: Embeddings,
        present: AgentMask,
        channel_noise: ChannelNoise = None,
    ) -> ChannelState:
        """Return the messages for the next step. At execution there is no noise."""
        return None

    def get_routing(
        self, obs: Obs, alive: AgentMask, present: AgentMask, state: ChannelState
    ) -> Routing:
        """Return who received from whom at one step of execution, in one environment.

        Args:
            obs: The observations, as the controller passed them to the channel.
            alive: The task's `View.alive`.
            present: The living agents that were on the channel.
            state: The channel's state after the step.
        """
        return Routing.make_empty(len(alive))


class NoChannel(Channel):
    """No communication."""


class NoChannelConfig(ChannelConfig):
    """The stored config of `NoChannel`."""

    name: str = "none"

    def build(self, context: ChannelContext) -> Channel:
        return NoChannel()
