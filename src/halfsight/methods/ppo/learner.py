"""The PPO learner: IPPO with a local critic, and MAPPO with a centralised one."""

from functools import cached_property

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from halfsight.core.learner import (
    ActorOutput,
    AllReduce,
    Learner,
    Losses,
    Sampler,
    SequenceBatch,
    Transitions,
)
from halfsight.core.task import Task
from halfsight.core.types import View
from halfsight.methods.input_normalisers import make_input_normalisers
from halfsight.methods.losses import (
    compute_clipped_surrogate,
    compute_gae_returns,
    huber_loss,
)
from halfsight.methods.optimisers.optimiser import LossTerms, Optimiser
from halfsight.methods.ppo.settings import PpoSettings
from halfsight.methods.ppo.state import Actor, PpoCarry, PpoExtras, PpoState
from halfsight.networks.agent_state import AgentState, encode_last_action
from halfsight.networks.agents import Architecture
from halfsight.networks.communication.channel import (
    Channel,
    mask_off_channel,
)
from halfsight.networks.communication.plugin_channel import make_channel
from halfsight.networks.controllers.greedy import GreedyController
from halfsight.networks.distributions import Distribution, make_distribution
from halfsight.networks.multi_agent import MultiAgentNetwork, prepare_sequences
from halfsight.networks.normalisation import Normaliser
from halfsight.utils.settings import is_zero
from halfsight.utils.trees import eval_shapes

AgentValues = Float[Array, "time batch agent"]
Logits = Float[Array, "time batch agent action"]
# The threshold of the critic's Huber loss, in standard deviations of the return.
_HUBER_DELTA = 10.0


class PpoLearner(Learner):
    """PPO (Schulman et al., 2017) with GAE and value normalisation.

    `settings.critic` makes it IPPO (de Witt et al., 2020) or MAPPO (Yu et al., 2022).
    The actor and the critic have separate parameters and optimisers.

    Args:
        task: The task to learn, with discrete or continuous actions.
        settings: The hyperparameters.
    """

    _records_logits = False

    def __init__(self, task: Task, settings: PpoSettings) -> None:
        self.spec = task.spec
        self.settings = settings
        self.is_on_policy = settings.is_on_policy
        self._actor_optimiser = Optimiser(
            "actor", settings.learning_rate, settings, settings.get_auxiliary_weight()
        )
        self._critic_optimiser = Optimiser(
            "critic", settings.critic_learning_rate, settings
        )
        self.losses = (*self._actor_optimiser.losses, *self._critic_optimiser.losses)

    def init(self, key: PRNGKeyArray) -> PpoState:
        actor, critic = self._make_networks(key)
        return PpoState(
            make_input_normalisers(self.spec, self.settings),
            Normaliser.initial_state(1),
            self._actor_optimiser.init(Actor(actor, make_distribution(self.spec))),
            self._critic_optimiser.init(critic),
        )

    def reset(self) -> PpoCarry:
        return PpoCarry(*(network.initial_state() for network in self._network_shapes))

    def select_actions(
        self,
        learner_state: PpoState,
        view: View,
        carry: PpoCarry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        view = learner_state.normalisers(mask_off_channel(self.spec, view))
        network, distribution = learner_state.actor.online
        actor_output = network(view, carry.actor)
        critic_output = learner_state.critic.online(view, carry.critic)
        logits, value = actor_output.outputs, critic_output.outputs
        sample, actions = distribution.sample(logits, view.legal, key)
        extras = PpoExtras(
            sample,
            distribution.log_prob(logits, view.legal, sample),
            _denormalise_values(learner_state.return_normaliser, value),
            logits if self._records_logits else None,
        )
        last_action = encode_last_action(self.spec, actions)
        carry = PpoCarry(
            actor_output.to_state(last_action),
            critic_output.to_state(last_action),
        )
        return ActorOutput(actions, carry, extras)

    def update_normaliser(
        self, learner_state: PpoState, view: View, all_reduce_sum: AllReduce
    ) -> PpoState:
        normalisers = learner_state.normalisers.update_normaliser(view, all_reduce_sum)
        return learner_state._replace(normalisers=normalisers)

    def update(
        self,
        learner_state: PpoState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[PpoState, Losses]:
        sequences = sampler.sequences()
        view, transitions, carry = prepare_sequences(
            self.spec, learner_state.normalisers, sequences
        )
        normaliser = learner_state.return_normaliser
        old_values = transitions.extras.value
        # The return continues after an agent dies, so only the actor masks dead agents.
        critic_mask = jnp.broadcast_to(transitions.valid[..., None], old_values.shape)
        critic, critic_losses, returns = self._critic_optimiser.step(
            lambda critic: self.compute_critic_loss(
                critic, normaliser, view, transitions, carry.critic
            ),
            critic_mask,
            learner_state.critic,
            all_reduce_sum,
        )
        actor_mask = critic_mask & sequences.view.alive[:-1]
        learner_state, actor_losses = self._update_policy(
            learner_state,
            SequenceBatch(view, transitions, carry),
            normalise_advantages(returns - old_values, actor_mask, all_reduce_sum),
            actor_mask,
            all_reduce_sum,
        )
        normaliser = normaliser.update_normaliser(
            returns[..., None], critic_mask, all_reduce_sum
        )
        return (
            learner_state._replace(return_normaliser=normaliser, critic=critic),
            actor_losses | critic_losses,
        )

    def compute_critic_loss(
        self,
        critic: MultiAgentNetwork,
        return_normaliser: Normaliser,
        view: View,
        transitions: Transitions,
        carry: AgentState,
    ) -> tuple[AgentValues, AgentValues]:
        """Return the unmasked value loss of each agent and step, and its GAE return."""
        settings, old_values = self.settings, transitions.extras.value
        outputs = critic.unroll(view, transitions, carry).outputs
        values = _denormalise_values(return_normaliser, outputs)
        # No value was recorded for the view after a sequence's last transition.
        returns = compute_gae_returns(
            transitions,
            old_values,
            jax.lax.stop_gradient(values[-1:]),
            discount=settings.discount,
            gae_lambda=settings.gae_lambda,
        )
        std = return_normaliser.std[0]
        loss = huber_loss((values[:-1] - returns) / std, _HUBER_DELTA)
        if not is_zero(settings.value_clip):
            bound = settings.value_clip * std
            clipped = old_values + jnp.clip(values[:-1] - old_values, -bound, bound)
            clipped_loss = huber_loss((clipped - returns) / std, _HUBER_DELTA)
            loss = jnp.maximum(loss, clipped_loss)
        return loss / 2, returns

    def compute_actor_loss(
        self,
        actor: Actor,
        advantages: AgentValues,
        view: View,
        transitions: Transitions,
        carry: AgentState,
    ) -> tuple[LossTerms, Logits]:
        """Return the unmasked policy loss of each agent and step, and the logits."""
        settings, distribution = self.settings, actor.distribution
        output = actor.network.unroll(view, transitions, carry)
        logits, legal = output.outputs[:-1], view.legal[:-1]
        ratio = compute_ratio(distribution, logits, legal, transitions.extras)
        entropy_bonus = settings.entropy_weight * distribution.entropy(logits, legal)
        surrogate = compute_clipped_surrogate(ratio, advantages, settings.clip)
        auxiliary_loss = actor.network.compute_auxiliary_loss(output, view, transitions)
        return LossTerms(-surrogate - entropy_bonus, auxiliary_loss), logits

    def get_controller(self, learner_state: PpoState) -> GreedyController:
        network = learner_state.actor.online.network
        return GreedyController.from_network(learner_state.normalisers.obs, network)

    def _update_policy(
        self,
        learner_state: PpoState,
        sequences: SequenceBatch,
        advantages: AgentValues,
        mask: Bool[Array, "time batch agent"],
        all_reduce_sum: AllReduce,
    ) -> tuple[PpoState, Losses]:
        view, transitions, carry = sequences
        actor, losses, _ = self._actor_optimiser.step(
            lambda actor: self.compute_actor_loss(
                actor, advantages, view, transitions, carry.actor
            ),
            mask,
            learner_state.actor,
            all_reduce_sum,
        )
        return learner_state._replace(actor=actor), losses

    def _make_channel(self, key: PRNGKeyArray) -> Channel:
        return make_channel(self.settings.get_plugin_factory("channel"), self.spec, key)

    @cached_property
    def _network_shapes(self) -> tuple[MultiAgentNetwork, MultiAgentNetwork]:
        return eval_shapes(self._make_networks)

    def _make_networks(
        self, key: PRNGKeyArray
    ) -> tuple[MultiAgentNetwork, MultiAgentNetwork]:
        spec, settings = self.spec, self.settings
        actor_key, critic_key, channel_key = jax.random.split(key, 3)
        actor = MultiAgentNetwork(
            spec,
            Architecture(
                settings.width,
                settings.recurrent,
                network=settings.get_network("network"),
            ),
            channel=self._make_channel(channel_key),
            auxiliary_loss=settings.get_plugin_factory("auxiliary_loss"),
            key=actor_key,
        )
        is_central = settings.critic == "central"
        critic_architecture = Architecture(
            settings.critic_width,
            settings.central_critic_recurrent if is_central else settings.recurrent,
            network=settings.get_network("critic_network"),
        )
        critic = MultiAgentNetwork(
            spec, critic_architecture, uses_state=is_central, outputs=1, key=critic_key
        )
        return actor, critic


def compute_ratio(
    distribution: Distribution,
    logits: Logits,
    legal: Bool[Array, "time batch agent action"],
    extras: PpoExtras,
) -> AgentValues:
    """Return PPO's probability ratio π(a) / π_old(a) of the actions in `extras`."""
    log_prob = distribution.log_prob(logits, legal, extras.sample)
    return jnp.exp(log_prob - extras.log_prob)


def normalise_advantages(
    advantages: Float[Array, "*step"],
    mask: Bool[Array, "*step"],
    all_reduce_sum: AllReduce,
) -> Float[Array, "*step"]:
    """Standardise `advantages` where `mask` is true, over all devices; 0 elsewhere."""
    moments = Normaliser.initial_state(1).update_normaliser(
        advantages[..., None], mask, all_reduce_sum
    )
    return jnp.where(mask, (advantages - moments.mean[0]) / moments.std[0], 0.0)


def _denormalise_values(
    return_normaliser: Normaliser, outputs: Float[Array, "*batch 1"]
) -> Float[Array, "*batch"]:
    return return_normaliser.mean[0] + return_normaliser.std[0] * outputs[..., 0]
