"""The TD learner that all Q-learning methods share."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import jax
from jaxtyping import Array, Int, PRNGKeyArray, Scalar

from halfsight.core.actions import sample_epsilon_greedy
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
from halfsight.core.types import Spec, View
from halfsight.methods.input_normalisers import make_input_normalisers
from halfsight.methods.optimisers.optimiser import (
    LossTerms,
    Optimiser,
    TrainState,
    interpolate_linearly,
)
from halfsight.methods.q_learning.factorisations import (
    MixerLoss,
    PerStepLoss,
    QValues,
    UnrollOutput,
    ValueModel,
)
from halfsight.methods.q_learning.qtran import QtranLoss
from halfsight.methods.q_learning.settings import TdSettings
from halfsight.methods.q_learning.weighted_qmix import WeightedQmixLoss
from halfsight.methods.rewards import estimate_horizon, scale_rewards
from halfsight.networks.agent_state import AgentState
from halfsight.networks.agents import Architecture
from halfsight.networks.communication.channel import (
    Channel,
    mask_off_channel,
)
from halfsight.networks.communication.gumbel_medium import GumbelMedium
from halfsight.networks.communication.plugin_channel import make_channel
from halfsight.networks.communication.routing import count_receivers
from halfsight.networks.controllers.greedy import GreedyController
from halfsight.networks.multi_agent import MultiAgentNetwork, prepare_sequences
from halfsight.networks.normalisation import InputNormalisers, Normaliser
from halfsight.utils.trees import eval_shapes

FactorisationFactory = Callable[[Spec, TdSettings], MixerLoss]

_LOSS_CLASSES = {
    "cw-qmix": WeightedQmixLoss,
    "ow-qmix": WeightedQmixLoss,
    "qtran": QtranLoss,
}


def make_factorisation(spec: Spec, settings: TdSettings) -> MixerLoss:
    """Return the TD loss of `settings.mixer`."""
    return _LOSS_CLASSES.get(settings.mixer, MixerLoss)(spec, settings)


def make_architecture(settings: TdSettings, role: str = "network") -> Architecture:
    """Return the agent network that `settings` selects for `role`."""
    network = settings.get_network(role)
    return Architecture(settings.width, settings.recurrent, settings.aim, network)


def make_medium(spec: Spec, settings: TdSettings, key: PRNGKeyArray) -> Channel:
    """Initialise a `GumbelMedium` or, if `settings.slots` is 0, `settings.channel`."""
    if not settings.slots:
        return make_channel(settings.get_plugin_factory("channel"), spec, key)
    receiver_count = count_receivers(spec, settings.medium)
    return GumbelMedium(spec, settings.width, settings.slots, receiver_count, key=key)


class TdState(NamedTuple):
    """The learner state of `TdLearner`."""

    normalisers: InputNormalisers
    model: TrainState[ValueModel]
    reward_normaliser: Normaliser | None = None
    """None unless `scale_rewards` is set."""


class TdLearner(Learner):
    """Q-learning with TD(λ) targets and ε-greedy exploration.

    `settings.mixer` makes it IQL, VDN, QMIX, weighted QMIX, QTRAN, QPLEX or Qatten.
    With on-policy settings it has no target network, and is PQN (Gallici et al.).

    Args:
        task: The task to learn.
        settings: A `ValueSettings` or a `PqnSettings`.
        uses_state: Whether the agent network is conditioned on the state.
        extra_obs_size: The number of features that the caller of `update_on_batch`
            appends to each normalised observation.
        factorisation_factory: Builds the TD loss.
        role_prefix: The prefix of the settings that name its network and auxiliary
            loss.
    """

    def __init__(
        self,
        task: Task,
        settings: TdSettings,
        *,
        uses_state: bool = False,
        extra_obs_size: int = 0,
        factorisation_factory: FactorisationFactory = make_factorisation,
        role_prefix: str = "",
    ) -> None:
        self.spec = task.spec
        self.settings = settings
        self.is_on_policy = settings.is_on_policy
        self._network_spec = task.spec.extend_obs(extra_obs_size)
        self.factorisation = factorisation_factory(self._network_spec, settings)
        self._uses_state = uses_state
        self._architecture = make_architecture(settings, f"{role_prefix}network")
        loss_role = f"{role_prefix}auxiliary_loss"
        self._auxiliary_loss = settings.get_plugin_factory(loss_role)
        auxiliary_weight = settings.get_auxiliary_weight(loss_role)
        self._optimiser = Optimiser(
            "td", settings.learning_rate, settings, auxiliary_weight
        )
        self.losses = self._optimiser.losses

    def init(self, key: PRNGKeyArray) -> TdState:
        settings = self.settings
        model = self._optimiser.init(self._make_model(key))
        reward_normaliser = (
            Normaliser.initial_state(1) if settings.scale_rewards else None
        )
        normalisers = make_input_normalisers(self.spec, settings)
        return TdState(normalisers, model, reward_normaliser)

    def reset(self) -> AgentState:
        return self.factorisation.initial_state(self._model_shapes)

    def get_epsilon(self, step: Int[Array, ""]) -> Scalar:
        """Return the exploration rate ε after `step` environment steps."""
        settings = self.settings
        return interpolate_linearly(
            settings.epsilon_start, settings.epsilon_end, settings.epsilon_steps, step
        )

    def select_actions(
        self,
        learner_state: TdState,
        view: View,
        carry: AgentState,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        model, epsilon = learner_state.model.online, self.get_epsilon(step)
        view = learner_state.normalisers(mask_off_channel(self.spec, view))
        output = self.factorisation.step(model, view, carry)
        q_values, features = output.outputs, output.features
        actions = sample_epsilon_greedy(q_values, view.legal, epsilon, key)
        channel, channel_key = model.network.channel, jax.random.fold_in(key, 1)
        channel_noise = channel.sample_noise(features, view.alive, epsilon, channel_key)
        messages = channel.send_messages(features, view.alive, channel_noise)
        return ActorOutput(actions, output.to_state(actions, messages), channel_noise)

    def update_normaliser(
        self, learner_state: TdState, view: View, all_reduce_sum: AllReduce
    ) -> TdState:
        normalisers = learner_state.normalisers.update_normaliser(view, all_reduce_sum)
        return learner_state._replace(normalisers=normalisers)

    def update(
        self,
        learner_state: TdState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[TdState, Losses]:
        sequences = prepare_sequences(
            self.spec, learner_state.normalisers, sampler.sequences()
        )
        learner_state, losses, _ = self.update_on_batch(
            learner_state, sequences, all_reduce_sum
        )
        return learner_state, losses

    def update_on_batch(
        self,
        learner_state: TdState,
        sequences: SequenceBatch,
        all_reduce_sum: AllReduce,
    ) -> tuple[TdState, Losses, QValues]:
        """Take one gradient step on `sequences`, whose views are already normalised.

        Returns:
            The new learner state, the losses, and each agent's Q-values from before
            the step.
        """
        transitions = sequences.transitions
        reward, reward_normaliser = scale_rewards(
            transitions.reward,
            transitions.valid,
            learner_state.reward_normaliser,
            estimate_horizon(self.spec, self.settings.discount),
            all_reduce_sum,
        )
        sequences = sequences._replace(transitions=transitions._replace(reward=reward))
        compute_loss = partial(
            self.compute_td_loss, target=learner_state.model.target, sequences=sequences
        )
        model, losses, q_values = self._optimiser.step(
            compute_loss, transitions.valid, learner_state.model, all_reduce_sum
        )
        learner_state = TdState(learner_state.normalisers, model, reward_normaliser)
        return learner_state, losses, q_values

    def compute_td_loss(
        self, online: ValueModel, target: ValueModel | None, sequences: SequenceBatch
    ) -> tuple[LossTerms, QValues]:
        """Return the unmasked loss of each transition, and each agent's Q-values.

        Args:
            online: The model to differentiate.
            target: The model to bootstrap from. None bootstraps from `online`, without
                a gradient, as PQN does.
            sequences: A batch with normalised views and scaled rewards.
        """
        view, transitions, _ = sequences
        online_output = target_output = self.factorisation.unroll(online, sequences)
        if target is not None:
            target_output = self.factorisation.unroll(target, sequences)
        target_output = jax.lax.stop_gradient(target_output)
        loss = self._compute_loss_from_outputs(
            online_output, target_output, view, transitions
        )
        auxiliary_loss = online.network.compute_auxiliary_loss(
            online_output.agent_output, view, transitions
        )
        q_values = self.factorisation.compute_agent_q_values(online_output, view)
        return LossTerms(loss, auxiliary_loss), q_values

    def get_controller(self, learner_state: TdState) -> GreedyController:
        network = learner_state.model.online.network
        return GreedyController.from_network(learner_state.normalisers.obs, network)

    def _compute_loss_from_outputs(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> PerStepLoss:
        """Return the factorisation's loss. Subclasses may add terms."""
        return self.factorisation.compute_loss(online, target, view, transitions)

    def _make_channel(self, key: PRNGKeyArray) -> Channel:
        return make_medium(self.spec, self.settings, key)

    @cached_property
    def _model_shapes(self) -> ValueModel:
        return eval_shapes(self._make_model)

    def _make_model(self, key: PRNGKeyArray) -> ValueModel:
        network_key, mixer_key, channel_key = jax.random.split(key, 3)
        network = MultiAgentNetwork(
            self._network_spec,
            self._architecture,
            uses_state=self._uses_state,
            channel=self._make_channel(channel_key),
            auxiliary_loss=self._auxiliary_loss,
            key=network_key,
        )
        return self.factorisation.make_model(network, mixer_key)
