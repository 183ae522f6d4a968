"""The deterministic policy gradient update (Lillicrap et al., 2016), for any inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num

from halfsight.core.learner import AllReduce, Losses, SequenceBatch
from halfsight.methods.ddpg.settings import DdpgSettings
from halfsight.methods.losses import huber_loss
from halfsight.methods.optimisers.optimiser import (
    LossTerms,
    Optimiser,
    TrainState,
    get_annealing_factor,
)
from halfsight.networks.action_heads import ActionHead
from halfsight.networks.critics import Critic, CriticInputs, LocalCritic
from halfsight.networks.plugin_actor import (
    Actor,
    append_messages,
    apply_actor,
    split_actor,
)
from halfsight.utils.settings import is_zero


class ActorCriticInputs(NamedTuple):
    """The networks' normalised inputs at one step, and the action mask."""

    actor: Float[Array, "batch agent actor_input"]
    critic: CriticInputs
    legal: Bool[Array, "batch agent output"]
    present: Bool[Array, "batch agent"]
    """The agents that are on the channel."""


class ActorCriticBatch(NamedTuple):
    """A batch of one-step transitions."""

    inputs: ActorCriticInputs
    actions: Num[Array, "batch agent ..."]
    reward: Float[Array, "batch #agent"]
    next_inputs: ActorCriticInputs
    terminated: Bool[Array, " batch"]
    mask: Bool[Array, " batch"]
    """The samples that count towards the losses."""
    gumbel_noise: Float[Array, "batch agent output"] | None = None
    """For resampling discrete actions in the actor's loss."""
    sequences: SequenceBatch | None = None
    """The same transitions with normalised views, for an auxiliary loss."""


class ActorCriticState(NamedTuple):
    """The online weights, target weights and optimiser state of both networks."""

    actor: TrainState[Actor]
    critic: TrainState[Critic]


class ActorCritic:
    """The losses and optimisers of an actor and its critic.

    Critic loss: (Q_i - r_i - γ (1 - terminated) Q_i⁻(target actors' next actions))².
    Actor loss: -Q_i with only agent i's action recomputed, plus a logit penalty.

    Args:
        head: The parameterisation of the actor's actions.
        settings: The discount, loss weights and optimiser settings.
        loss_prefix: The prefix of the names under which the losses are logged.
    """

    def __init__(
        self, head: ActionHead, settings: DdpgSettings, loss_prefix: str = ""
    ) -> None:
        self.head = head
        self._settings = settings
        self._critic_optimiser = Optimiser(
            f"{loss_prefix}critic", settings.learning_rate, settings
        )
        self._actor_optimiser = Optimiser(
            f"{loss_prefix}actor",
            settings.actor_learning_rate,
            settings,
            settings.get_auxiliary_weight(),
        )
        self.losses = (*self._critic_optimiser.losses, *self._actor_optimiser.losses)

    def init(self, actor: Actor, critic: Critic) -> ActorCriticState:
        """Return the training state of newly initialised networks."""
        return ActorCriticState(
            self._actor_optimiser.init(actor), self._critic_optimiser.init(critic)
        )

    def update(
        self,
        state: ActorCriticState,
        batch: ActorCriticBatch,
        all_reduce_sum: AllReduce,
    ) -> tuple[ActorCriticState, Losses]:
        """Update the critic, and then the actor against the updated critic."""
        td_targets = self.compute_td_targets(state, batch)
        actions = self.head.encode_actions(batch.actions)
        step = state.critic.updates * self._settings.update_every
        huber_delta = self._settings.huber / get_annealing_factor(self._settings, step)

        def compute_critic_loss(critic: Critic) -> tuple[Array, None]:
            td_error = critic(batch.inputs.critic, actions, actions) - td_targets
            # Pooled central critics could each absorb another agent's action's effect.
            if self._settings.pool_critics and isinstance(critic, LocalCritic):
                td_error = td_error.mean(-1, keepdims=True)
            return huber_loss(td_error, huber_delta).mean(-1), None

        critic, critic_losses, _ = self._critic_optimiser.step(
            compute_critic_loss, batch.mask, state.critic, all_reduce_sum
        )

        def compute_actor_loss(actor: Actor) -> tuple[LossTerms, None]:
            loss = self.compute_actor_losses(actor, critic.online, batch).mean(-1)
            return LossTerms(loss, _compute_auxiliary_loss(actor, batch)), None

        actor, actor_losses, _ = self._actor_optimiser.step(
            compute_actor_loss, batch.mask, state.actor, all_reduce_sum
        )
        return ActorCriticState(actor, critic), critic_losses | actor_losses

    def compute_td_targets(
        self, state: ActorCriticState, batch: ActorCriticBatch
    ) -> Float[Array, "batch _"]:
        """Return the critic's one-step targets, from the target networks."""
        if is_zero(self._settings.discount):
            return batch.reward
        inputs = batch.next_inputs
        actions = self.head.compute_greedy_actions(
            apply_actor(state.actor.target, inputs.actor, inputs.present), inputs.legal
        )
        actions = self.head.encode_actions(actions)
        next_value = state.critic.target(inputs.critic, actions, actions)
        next_value = jnp.where(batch.terminated[:, None], 0.0, next_value)
        return batch.reward + self._settings.discount * next_value

    def compute_actor_losses(
        self, actor: Actor, critic: Critic, batch: ActorCriticBatch
    ) -> Float[Array, "batch agent"]:
        """Return each agent's actor loss. No gradient reaches `critic`."""
        inputs = batch.inputs
        logits = apply_actor(actor, inputs.actor, inputs.present)
        actions = self.head.relax_actions(logits, inputs.legal, batch.gumbel_noise)
        frozen_critic = jax.lax.stop_gradient(critic)
        replayed_actions = self.head.encode_actions(batch.actions)
        q_values = frozen_critic(inputs.critic, actions, replayed_actions)
        return self._settings.logit_penalty * (logits**2).mean(-1) - q_values


def _compute_auxiliary_loss(
    actor: Actor, batch: ActorCriticBatch
) -> Float[Array, " batch"] | None:
    actor = split_actor(actor)
    if actor.auxiliary_loss is None or batch.sequences is None:
        return None
    inputs = append_messages(actor.channel, batch.inputs.actor, batch.inputs.present)
    features, outputs = actor.network.compute_features(inputs), actor.network(inputs)
    view, transitions, _ = batch.sequences
    return actor.auxiliary_loss(features[None], outputs[None], view, transitions)[0]
