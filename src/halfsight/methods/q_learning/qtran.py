"""The loss of QTRAN."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from halfsight.core.actions import gather_action_values, select_greedy_actions
from halfsight.core.learner import Transitions
from halfsight.core.types import View
from halfsight.methods.q_learning.factorisations import (
    CURRENT_STEPS,
    NEXT_STEPS,
    MixerLoss,
    PerStepLoss,
    UnrollOutput,
    ValueModel,
)
from halfsight.networks.joint_values import QtranJointQ
from halfsight.networks.mixers import VdnMixer
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.trees import batch_apply, tree_index


class QtranLoss(MixerLoss):
    """The loss of QTRAN-base (Son et al., 2019): L_td + L_opt + λ_nopt L_nopt.

    L_td trains the joint action-value Q_jt. With D(a) = Σ_i Q_i(a_i) - Q_jt(a) + V,
    L_opt = D(greedy action)² and L_nopt = min(D(action taken), 0)². Neither of those
    trains Q_jt. λ_nopt is `shortfall_weight`.
    """

    def make_model(self, network: MultiAgentNetwork, key: PRNGKeyArray) -> ValueModel:
        joint_q = QtranJointQ(
            self.spec, network.agent.feature_size, self.settings.joint_width, key=key
        )
        return ValueModel(network, VdnMixer(), joint_q)

    def compute_loss(
        self,
        online: UnrollOutput,
        target: UnrollOutput,
        view: View,
        transitions: Transitions,
    ) -> PerStepLoss:
        shape = transitions.reward.shape
        bootstrap_actions = self.select_bootstrap_actions(online, target, view)
        next_features, next_actions = tree_index(
            (target.agent_output.features, bootstrap_actions), NEXT_STEPS
        )
        next_value = batch_apply(target.model.joint, shape)(
            next_features, next_actions, view.state[1:]
        )
        agent_output, view = tree_index((online.agent_output, view), CURRENT_STEPS)
        greedy_actions = select_greedy_actions(agent_output.outputs, view.legal)
        joint_q = online.model.joint
        evaluate_joint_q = partial(batch_apply(joint_q, shape), agent_output.features)
        chosen_q = evaluate_joint_q(transitions.actions, view.state)
        state_value = batch_apply(joint_q.state_value, shape)(view.state)[..., 0]

        def compute_gap(actions: Array, joint_value: Array) -> Array:
            utility_sum = gather_action_values(agent_output.outputs, actions).sum(-1)
            return utility_sum - jax.lax.stop_gradient(joint_value) + state_value

        nopt_error = jnp.minimum(compute_gap(transitions.actions, chosen_q), 0)
        returns = self.compute_td_lambda_returns(transitions, next_value)
        td_loss = (chosen_q - returns) ** 2
        greedy_q = evaluate_joint_q(greedy_actions, view.state)
        opt_loss = compute_gap(greedy_actions, greedy_q) ** 2
        return td_loss + opt_loss + self.settings.shortfall_weight * nopt_error**2
