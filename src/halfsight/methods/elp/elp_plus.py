"""ELP-plus: ELP with a teacher that evaluates the student's policy."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from halfsight.core.actions import gather_action_values, select_greedy_actions
from halfsight.core.task import Task
from halfsight.core.types import Controller, View
from halfsight.methods.elp.learner import ElpLearner, ElpState, make_student
from halfsight.methods.elp.settings import ElpPlusSettings
from halfsight.methods.q_learning.factorisations import (
    MixedValues,
    MixerLoss,
    QValues,
    UnrollOutput,
    ValueModel,
    apply_mixer,
)
from halfsight.methods.q_learning.learner import make_factorisation
from halfsight.networks.agent_state import AgentOutput
from halfsight.networks.joint_values import JointActionResidual
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.trees import batch_apply, eval_shapes


class JointActionLoss(MixerLoss):
    """The TD loss of Mix(q) + `JointActionResidual`, which need not be monotonic.

    That sum cannot be maximised agent by agent, so it only evaluates given actions.
    """

    def make_model(self, network: MultiAgentNetwork, key: PRNGKeyArray) -> ValueModel:
        mixer_key, residual_key = jax.random.split(key)
        residual = JointActionResidual(
            self.spec,
            network.agent.feature_size,
            self.settings.mixer_width,
            key=residual_key,
        )
        return super().make_model(network, mixer_key)._replace(joint=residual)

    def evaluate_actions(
        self,
        unrolled: UnrollOutput,
        steps: slice,
        actions: Int[Array, "time batch agent"],
        view: View,
    ) -> MixedValues:
        evaluate_residual = batch_apply(unrolled.model.joint, actions.shape[:2])
        features = unrolled.agent_output.features[steps]
        residual = evaluate_residual(features, actions)[..., None]
        return super().evaluate_actions(unrolled, steps, actions, view) + residual

    def compute_agent_q_values(self, online: UnrollOutput, view: View) -> QValues:
        """Return the value of each agent's actions, if the others act greedily.

        The mixer is linearised at the greedy joint action, which avoids a forward pass
        for each action. The residual is exact.
        """
        model, (q_values, features, *_) = jax.lax.stop_gradient(online[:2])
        actions = select_greedy_actions(q_values, view.legal)
        grad_fn = jax.grad(lambda q: apply_mixer(model.mixer, q, actions, view).sum())
        gradient = grad_fn(q_values)
        evaluate = batch_apply(model.joint.evaluate_counterfactuals, actions.shape[:2])
        residuals = evaluate(features, actions)
        return gather_action_values(gradient, actions)[..., None] * q_values + residuals


class ElpPlusLearner(ElpLearner):
    """ELP-plus, this library's extension of ELP (Yang et al., 2023).

    The teacher is conditioned on the student's features and bootstraps from the
    student's greedy actions, so it values actions that gather information.

    Args:
        task: The task to learn, with discrete actions.
        settings: The hyperparameters.
    """

    def __init__(self, task: Task, settings: ElpPlusSettings) -> None:
        factory = JointActionLoss if settings.joint_teacher else make_factorisation
        student = eval_shapes(partial(make_student, task.spec, settings))
        super().__init__(
            task,
            settings,
            extra_obs_size=student.agent.feature_size,
            factorisation_factory=factory,
        )

    def make_teacher_view(self, view: View, student_output: AgentOutput) -> View:
        """Append the student's features, and mask all but its greedy actions.

        Any factorisation then bootstraps from the student's next actions.
        """
        student_actions = select_greedy_actions(student_output.outputs, view.legal)
        return view._replace(
            obs=jnp.concatenate([view.obs, student_output.features], -1),
            legal=jax.nn.one_hot(student_actions, self.spec.actions, dtype=bool),
        )

    def get_reference_controllers(
        self, learner_state: ElpState
    ) -> Mapping[str, Controller]:
        """Return none, because this teacher defines no policy."""
        return {}
