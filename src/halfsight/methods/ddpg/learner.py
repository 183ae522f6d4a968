"""DDPG, MADDPG, the Meta-agent and DDPG-OC: one learner, with different inputs."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Num, PRNGKeyArray

from halfsight.core.capabilities import SupportsOracleRoute
from halfsight.core.learner import (
    ActorOutput,
    AllReduce,
    Learner,
    Losses,
    Sampler,
    SequenceBatch,
)
from halfsight.core.task import Task
from halfsight.core.types import View
from halfsight.methods.ddpg.actor_critic import (
    ActorCritic,
    ActorCriticBatch,
    ActorCriticInputs,
    ActorCriticState,
)
from halfsight.methods.ddpg.settings import DdpgSettings
from halfsight.methods.input_normalisers import make_input_normalisers
from halfsight.methods.optimisers.optimiser import interpolate_linearly
from halfsight.methods.rewards import estimate_horizon, scale_rewards
from halfsight.networks.action_heads import ExplorationNoise, make_action_head
from halfsight.networks.agent_mlp import AgentMlp
from halfsight.networks.auxiliary_loss import PluginAuxiliaryLoss
from halfsight.networks.communication.channel import (
    Channel,
    Inbox,
    NoChannel,
    mask_off_channel,
)
from halfsight.networks.communication.observation_channels import (
    AllToAllChannel,
    OracleMedium,
)
from halfsight.networks.communication.plugin_channel import PluginChannel, make_channel
from halfsight.networks.communication.presence import Obs, mask_absent
from halfsight.networks.controllers.ddpg import DdpgController, make_actor_inputs
from halfsight.networks.critics import CentralCritic, CriticInputs, LocalCritic
from halfsight.networks.normalisation import InputNormalisers, Normaliser
from halfsight.networks.plugin_actor import (
    Actor,
    CompositeActor,
    apply_actor,
    check_no_carry,
    make_actor_network,
    split_actor,
)
from halfsight.networks.pooling import NO_POOLING, PoolingSizes
from halfsight.utils.trees import batch_apply, tree_index

NoiseState = Float[Array, "agent action"]


class DdpgState(NamedTuple):
    """The learner state of `DdpgLearner`."""

    normalisers: InputNormalisers
    actor_critic: ActorCriticState
    reward_normaliser: Normaliser | None = None


class DdpgLearner(Learner):
    """DDPG (Lillicrap et al., 2016) and MADDPG (Lowe et al., 2017).

    An actor reads its agent's observation and inbox. MADDPG's
    central critic also reads every agent's observation and action.

    Args:
        task: The task to train on.
        settings: The method's settings.
        channel: The channel that fills each inbox. None selects no communication.
        external_message_count: The size of an inbox that the caller fills in place of
            a channel, and passes to `sample_actions` and `update_on_steps`.
    """

    is_on_policy = False

    def __init__(
        self,
        task: Task,
        settings: DdpgSettings,
        channel: Channel | None = None,
        external_message_count: int = 0,
    ) -> None:
        self.spec = task.spec
        self.settings = settings
        self.channel = channel or NoChannel()
        channel_message_count = self.channel.count_messages(task.spec)
        self._message_count = external_message_count + channel_message_count
        self.actor_critic = ActorCritic(make_action_head(task.spec), settings)
        self.losses = self.actor_critic.losses

    def init(self, key: PRNGKeyArray) -> DdpgState:
        spec, settings = self.spec, self.settings
        actor_key, critic_key = jax.random.split(key)
        normalisers = make_input_normalisers(spec, settings)
        legal = jnp.ones((1, spec.agents, spec.actions), bool)
        obs, state = jnp.zeros((1, spec.agents, spec.obs_size)), jnp.zeros((1, 0))
        inbox = jnp.zeros((1, spec.agents, self._message_count, spec.obs_size))
        inputs = self.make_inputs(
            normalisers, View(obs, state, legal, legal[..., 0]), inbox
        )
        pooling = PoolingSizes(1 + self._message_count, settings.set_width)
        actor = self._make_actor(pooling, actor_key)
        is_central = settings.critic == "central"
        critic_input_size = spec.actions * (spec.agents if is_central else 1)
        critic_input_size += sum(x.shape[-1] for x in inputs.critic)
        network = self.make_network(
            critic_input_size, settings.critic_width, 1, critic_key, pooling
        )
        critic = CentralCritic(network) if is_central else LocalCritic(network)
        return DdpgState(
            normalisers,
            self.actor_critic.init(actor, critic),
            Normaliser.initial_state(1) if settings.scale_rewards else None,
        )

    def _make_actor(self, pooling: PoolingSizes, key: PRNGKeyArray) -> Actor:
        spec, settings = self.spec, self.settings
        get_factory = settings.get_plugin_factory
        channel_key, loss_key = jax.random.split(jax.random.fold_in(key, 4))
        channel = make_channel(get_factory("channel"), spec, channel_key)
        network = make_actor_network(
            spec,
            settings.get_network(),
            settings.width,
            pooling,
            channel.message_size,
            shared=settings.share_weights,
            key=key,
        )
        factory = get_factory("auxiliary_loss")
        loss = factory and PluginAuxiliaryLoss(factory, spec, network.width, loss_key)
        if isinstance(channel, PluginChannel):
            check_no_carry(channel.channel)
        elif loss is None:
            return network
        return CompositeActor(network, channel, loss)

    def make_network(
        self,
        input_size: int,
        width: int,
        output_size: int,
        key: PRNGKeyArray,
        pooling_sizes: PoolingSizes = NO_POOLING,
    ) -> AgentMlp:
        """Return an `AgentMlp` whose weights are shared as `settings` specifies."""
        sizes, shared = (input_size, width, output_size), self.settings.share_weights
        return AgentMlp(
            self.spec, *sizes, shared=shared, pooling_sizes=pooling_sizes, key=key
        )

    def reset(self) -> NoiseState:
        return jnp.zeros((self.spec.agents, self.spec.actions))

    def select_actions(
        self,
        learner_state: DdpgState,
        view: View,
        carry: NoiseState,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        inbox, noise = self.compute_inbox(mask_absent(view)), self.compute_noise(step)
        return ActorOutput(
            *self.sample_actions(learner_state, view, inbox, carry, noise, key)
        )

    def compute_noise(self, step: Int[Array, ""]) -> ExplorationNoise:
        """Return the noise parameters after `step` environment steps of annealing."""
        settings = self.settings
        scale = interpolate_linearly(
            1.0, settings.noise_memory_to, settings.anneal_steps, step
        )
        decay = scale * settings.noise_memory
        return ExplorationNoise(settings.noise, settings.noise_chance, decay)

    def sample_actions(
        self,
        learner_state: DdpgState,
        view: View,
        inbox: Inbox,
        noise_state: NoiseState,
        noise: ExplorationNoise,
        key: PRNGKeyArray,
    ) -> tuple[Num[Array, " agent ..."], NoiseState]:
        """Return exploratory actions given `inbox`, and the next `noise_state`."""
        inputs = make_actor_inputs(learner_state.normalisers.obs, view.obs, inbox)
        actor = learner_state.actor_critic.actor.online
        logits = apply_actor(actor, inputs, mask_off_channel(self.spec, view).alive)
        return self.actor_critic.head.sample_actions(
            logits, view.legal, noise_state, noise, key
        )

    def update_normaliser(
        self, learner_state: DdpgState, view: View, all_reduce_sum: AllReduce
    ) -> DdpgState:
        normalisers = learner_state.normalisers.update_normaliser(view, all_reduce_sum)
        return learner_state._replace(normalisers=normalisers)

    def update(
        self,
        learner_state: DdpgState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[DdpgState, Losses]:
        steps = sampler.windows(1, lambda transitions: transitions.valid)
        reward = steps.transitions.reward[0, :, None]
        inbox = self.compute_inbox(mask_absent(steps.view))
        return self.update_on_steps(
            learner_state, steps, inbox, reward, sampler, all_reduce_sum, key
        )

    def update_on_steps(
        self,
        learner_state: DdpgState,
        steps: SequenceBatch,
        inbox: Float[Array, "2 batch agent message feature"],
        reward: Float[Array, "batch #agent"],
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[DdpgState, Losses]:
        """Update on sequences of length 1, given the inbox before and after each."""
        view, transitions = steps.view, tree_index(steps.transitions, 0)
        normalisers = learner_state.normalisers
        inputs, next_inputs = (
            self.make_inputs(normalisers, tree_index(view, time), inbox[time])
            for time in (0, 1)
        )
        reward, reward_normaliser = scale_rewards(
            reward,
            jnp.broadcast_to(transitions.valid[:, None], reward.shape),
            learner_state.reward_normaliser,
            estimate_horizon(self.spec, self.settings.discount),
            all_reduce_sum,
        )
        batch = ActorCriticBatch(
            inputs,
            transitions.actions,
            reward,
            next_inputs,
            transitions.terminated,
            transitions.valid,
            sampler.sample_gumbel(key, inputs.legal.shape[1:]),
            steps._replace(view=normalisers(view)),
        )
        actor_critic, losses = self.actor_critic.update(
            learner_state.actor_critic, batch, all_reduce_sum
        )
        return DdpgState(normalisers, actor_critic, reward_normaliser), losses

    def get_controller(self, learner_state: DdpgState) -> DdpgController:
        normaliser = learner_state.normalisers.obs
        actor = split_actor(learner_state.actor_critic.actor.online)
        channel = actor.channel if actor.channel.message_size else self.channel
        return DdpgController(
            normaliser, actor.network, channel, self.spec, self.settings.width
        )

    def compute_inbox(self, obs: Obs) -> Inbox:
        """Return the inboxes that the channel fills from its initial state."""
        state = self.channel.initial_state(self.spec)
        return batch_apply(
            lambda obs: self.channel.share_observations(obs, state)[0], obs.shape[:-2]
        )(obs)

    def make_inputs(
        self, normalisers: InputNormalisers, view: View, inbox: Inbox
    ) -> ActorCriticInputs:
        """Return the networks' inputs for a batch of unnormalised views."""
        actor_inputs = make_actor_inputs(normalisers.obs, view.obs, inbox)
        critic_inputs = (actor_inputs,)
        # An all-to-all inbox already holds every observation.
        has_all_obs = isinstance(self.channel, AllToAllChannel)
        if self.settings.critic == "central" and not has_all_obs:
            critic_inputs = make_central_inputs(actor_inputs, normalisers.obs(view.obs))
        present = mask_off_channel(self.spec, view).alive
        return ActorCriticInputs(actor_inputs, critic_inputs, view.legal, present)


def make_central_inputs(
    local_inputs: Float[Array, "batch agent local"], *shared: Float[Array, "batch ..."]
) -> CriticInputs:
    """Return `local_inputs`, then each `shared` array flattened to [batch, 1, size]."""
    return local_inputs, *(x.reshape(len(x), 1, -1) for x in shared)


class MetaAgentLearner(DdpgLearner):
    """The Meta-agent baseline: every actor reads every observation."""

    def __init__(self, task: Task, settings: DdpgSettings) -> None:
        super().__init__(task, settings, AllToAllChannel())


class DdpgOcLearner(DdpgLearner):
    """DDPG with optimal communication: the task's `oracle_route` fills the medium."""

    def __init__(self, task: Task, settings: DdpgSettings) -> None:
        oracle_route = cast(SupportsOracleRoute, task).oracle_route
        medium = OracleMedium.from_oracle_route(oracle_route, task.spec)
        super().__init__(task, settings, medium)
