"""The TD loss of a value factorisation, and the networks that it trains."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.actions import gather_action_values, select_greedy_actions
from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.core.types import Spec, View
from halfsight.methods.losses import compute_sequence_returns
from halfsight.methods.q_learning.mixer_factory import AnyMixer, make_mixer
from halfsight.methods.q_learning.settings import TdSettings
from halfsight.networks.agent_state import AgentOutput, AgentState
from halfsight.networks.mixers import MixerContext
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.trees import batch_apply, tree_index

# The `time` axis counts transitions, and `view_time` counts views, which is one more.
PerStepLoss = Float[Array, "time batch"]
QValues = Float[Array, "view_time batch agent action"]
MixedValues = Float[Array, "time batch value"]
CURRENT_STEPS, NEXT_STEPS = slice(None, -1), slice(1, None)


class ValueModel(NamedTuple):
    """The networks that a TD loss trains together."""

    network: MultiAgentNetwork
    mixer: AnyMixer
    joint: Any = None
    """The joint action-value network, whose type each `MixerLoss` subclass defines."""


class UnrollOutput(NamedTuple):
    """A model, and its agent networks' outputs on every view of a `SequenceBatch`."""

    model: ValueModel
    agent_output: AgentOutput
    central_q_values: QValues | None = None
    """In weighted QMIX, the per-agent utilities that are the inputs of Q*."""


def apply_mixer(
    mixer: AnyMixer,
    q_values: Float[Array, "time batch agent action"],
    actions: Int[Array, "time batch agent"],
    view: View,
) -> MixedValues:
    """Return the mixed value of `actions` at each step.

    The `value` axis has size 1, or the number of agents for a mixer such as IQL's.
    """
    max_q = gather_action_values(q_values, select_greedy_actions(q_values, view.legal))
    context = MixerContext(view.state, view.obs, actions, max_q)
    batch_shape = actions.shape[:2]
    chosen_q = gather_action_values(q_values, actions)
    return batch_apply(mixer, batch_shape)(chosen_q, context).reshape(*batch_shape, -1)


class MixerLoss:
    """The TD loss of IQL, VDN, QMIX, Qatten, QPLEX and custom mixers.

    L = (Mix(q) - y)², where the TD(λ) target y bootstraps from the target copy of the
    same mixer. Subclasses add networks and loss terms.

    Args:
        spec: The sizes of the agent networks' inputs and outputs.
        settings: They select the mixer and define the target.
    """

    def __init__(self, spec: Spec, settings: TdSettings) -> None:
        self.spec = spec
        self.settings = settings

    def make_model(self, network: MultiAgentNetwork, key: PRNGKeyArray) -> ValueModel:
        """Initialise the networks that are trained with the agents' `network`."""
        return ValueModel(network, make_mixer(self.spec, self.settings, key))

    def initial_state(self, model: ValueModel) -> AgentState:
        """Return the recurrent state at the start of an episode."""
        return model.network.initial_state()

    def step(
        self, model: ValueModel, view: View, agent_state: AgentState
    ) -> AgentOutput:
        """Apply the agent networks to one step of one environment."""
        return model.network(view, agent_state)

    def unroll(self, model: ValueModel, sequences: SequenceBatch) -> UnrollOutput:
        """Apply the agent networks to every view of `sequences`."""
        return UnrollOutput(model, model.network.unroll(*sequences))

    def compute_loss(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> PerStepLoss:
        """Return the loss of each transition, unmasked.

        Args:
            online: The outputs of the online model.
            target: The outputs of the target model, with gradients stopped.
            view: The normalised views, [view_time, batch, ...].
            transitions: The transitions between them, [time, batch, ...].
        """
        returns = self.compute_targets(online, target, view, transitions)
        q_tot = self.evaluate_actions(online, CURRENT_STEPS, transitions.actions, view)
        return ((q_tot - returns) ** 2).mean(-1)

    def compute_agent_q_values(self, online: UnrollOutput, view: View) -> QValues:
        """Return the value of each agent's actions, if the others act greedily."""
        return online.agent_output.outputs

    def evaluate_actions(
        self,
        unrolled: UnrollOutput,
        steps: slice,
        actions: Int[Array, "time batch agent"],
        view: View,
    ) -> MixedValues:
        """Return Q_tot of `actions`, at the `steps` of `unrolled` and `view`."""
        q_values = unrolled.agent_output.outputs[steps]
        mixer = unrolled.model.mixer
        return apply_mixer(mixer, q_values, actions, tree_index(view, steps))

    def compute_targets(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> MixedValues:
        """Return the TD(λ) target of each transition."""
        next_actions = self.select_bootstrap_actions(online, target, view)[1:]
        next_value = self.evaluate_actions(target, NEXT_STEPS, next_actions, view)
        return self.compute_td_lambda_returns(transitions, next_value)

    def select_bootstrap_actions(
        self, online: UnrollOutput, target: UnrollOutput, view: View
    ) -> Int[Array, "view_time batch _"]:
        """Return the greedy legal actions: the online model's, with `double_q`.

        Targets gather unmasked Q-values by these indices, so the constant that masks
        illegal actions never enters a target.
        """
        selector = online if self.settings.double_q else target
        return select_greedy_actions(selector.agent_output.outputs, view.legal)

    def compute_td_lambda_returns(
        self, transitions: Transitions, next_value: Float[Array, "time batch *value"]
    ) -> Float[Array, "time batch *value"]:
        """Return the λ-returns under the settings' `discount` and `td_lambda`."""
        return compute_sequence_returns(
            transitions, next_value, self.settings.discount, self.settings.td_lambda
        )
