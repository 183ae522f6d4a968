"""Weighted QMIX: centrally weighted (CW-QMIX) and optimistically weighted (OW-QMIX)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.core.types import Carry, View
from halfsight.methods.q_learning.factorisations import (
    CURRENT_STEPS,
    MixerLoss,
    PerStepLoss,
    UnrollOutput,
    ValueModel,
    apply_mixer,
)
from halfsight.networks.agent_state import AgentOutput, AgentState
from halfsight.networks.joint_values import CentralMixer
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.trees import tree_index


class CentralQ(NamedTuple):
    """The unrestricted joint action-value Q*, with a separate agent network."""

    network: MultiAgentNetwork
    mixer: CentralMixer


class WeightedQmixLoss(MixerLoss):
    """The loss of weighted QMIX (Rashid et al., 2020): w (Q_tot - y)² + (Q* - y)².

    The target y bootstraps from Q*, at the greedy actions of Q_tot. Both agent
    networks run during collection, and `AgentState.hidden` concatenates their states.
    """

    def make_model(self, network: MultiAgentNetwork, key: PRNGKeyArray) -> ValueModel:
        mixer_key, agent_key, central_key = jax.random.split(key, 3)
        central_network = MultiAgentNetwork(
            self.spec,
            network.architecture,
            uses_state=network.uses_state,
            key=agent_key,
        )
        mixer = CentralMixer(self.spec, self.settings.joint_width, key=central_key)
        model = super().make_model(network, mixer_key)
        return model._replace(joint=CentralQ(central_network, mixer))

    def initial_state(self, model: ValueModel) -> AgentState:
        agent_state = model.network.initial_state()
        central_hidden = model.joint.network.initial_state().hidden
        return agent_state._replace(
            hidden=_join_hidden(agent_state.hidden, central_hidden)
        )

    def step(
        self, model: ValueModel, view: View, agent_state: AgentState
    ) -> AgentOutput:
        qmix_state, central_state = _split_agent_state(model, agent_state)
        agent_output = model.network(view, qmix_state)
        central_hidden = model.joint.network(view, central_state).hidden
        return agent_output._replace(
            hidden=_join_hidden(agent_output.hidden, central_hidden)
        )

    def unroll(self, model: ValueModel, sequences: SequenceBatch) -> UnrollOutput:
        view, transitions, carry = sequences
        qmix_state, central_state = _split_agent_state(model, carry)
        central_output = model.joint.network.unroll(view, transitions, central_state)
        agent_output = model.network.unroll(view, transitions, qmix_state)
        return UnrollOutput(model, agent_output, central_output.outputs)

    def compute_loss(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> PerStepLoss:
        actions = transitions.actions
        greedy_actions = self.select_bootstrap_actions(online, target, view)
        greedy_q = _evaluate_central_q(target, slice(None), greedy_actions, view)
        returns = self.compute_td_lambda_returns(transitions, greedy_q[1:])
        q_tot = self.evaluate_actions(online, CURRENT_STEPS, actions, view)[..., 0]
        central_q = _evaluate_central_q(online, CURRENT_STEPS, actions, view)
        is_greedy = (actions == greedy_actions[:-1]).all(-1)
        weight = self.compute_weight(q_tot, returns, greedy_q[:-1], is_greedy)
        return weight * (q_tot - returns) ** 2 + (central_q - returns) ** 2

    def compute_weight(
        self,
        q_tot: Float[Array, "time batch"],
        returns: Float[Array, "time batch"],
        greedy_q: Float[Array, "time batch"],
        is_greedy: Bool[Array, "time batch"],
    ) -> Float[Array, "time batch"]:
        """Return the weight w of each transition: 1 or `low_weight`.

        Args:
            q_tot: Q_tot of the joint action taken.
            returns: The TD targets y.
            greedy_q: The target network's Q* of the greedy joint action.
            is_greedy: Whether the joint action taken is the greedy one.
        """
        if self.settings.mixer == "ow-qmix":
            has_full_weight = q_tot < returns
        else:
            has_full_weight = is_greedy | (returns > greedy_q)
        return jnp.where(has_full_weight, 1.0, self.settings.low_weight)


def _evaluate_central_q(
    unrolled: UnrollOutput,
    steps: slice,
    actions: Int[Array, "time batch agent"],
    view: View,
) -> Float[Array, "time batch"]:
    assert unrolled.central_q_values is not None
    q_values, view = tree_index((unrolled.central_q_values, view), steps)
    return apply_mixer(unrolled.model.joint.mixer, q_values, actions, view)[..., 0]


def _join_hidden(qmix_hidden: Carry, central_hidden: Carry) -> Carry:
    return jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves, -1), qmix_hidden, central_hidden
    )


def _split_agent_state(
    model: ValueModel, agent_state: AgentState
) -> tuple[AgentState, AgentState]:
    """Return the states of Q_tot's agent network and of Q*'s, which has no channel."""
    hidden = agent_state.hidden
    sizes = jax.tree.map(lambda x: x.shape[-1], model.network.initial_state().hidden)
    qmix_hidden = jax.tree.map(lambda x, size: x[..., :size], hidden, sizes)
    central_hidden = jax.tree.map(lambda x, size: x[..., size:], hidden, sizes)
    central_state = AgentState(central_hidden, agent_state.last_action)
    return agent_state._replace(hidden=qmix_hidden), central_state
