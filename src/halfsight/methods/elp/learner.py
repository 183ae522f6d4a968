"""ELP: distillation of a state-conditioned TD learner into decentralised policies."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from halfsight.core.actions import (
    NO_ACTION,
    sample_epsilon_greedy,
    select_greedy_actions,
)
from halfsight.core.learner import (
    ActorOutput,
    AllReduce,
    Learner,
    Losses,
    Sampler,
    SequenceBatch,
)
from halfsight.core.task import Task
from halfsight.core.types import Controller, Spec, View
from halfsight.methods.elp.settings import ElpSettings
from halfsight.methods.losses import compute_logit_regression_loss, compute_reverse_kl
from halfsight.methods.optimisers.optimiser import LossTerms, Optimiser, TrainState
from halfsight.methods.plugin_roles import NONE
from halfsight.methods.q_learning.learner import (
    FactorisationFactory,
    TdLearner,
    TdState,
    make_architecture,
    make_factorisation,
    make_medium,
)
from halfsight.networks.agent_state import AgentOutput, AgentState
from halfsight.networks.communication.channel import mask_off_channel
from halfsight.networks.controllers.greedy import GreedyController
from halfsight.networks.multi_agent import MultiAgentNetwork, prepare_sequences
from halfsight.networks.normalisation import InputNormalisers
from halfsight.utils.trees import eval_shapes

_STUDENT_LOSSES = {
    "kl": compute_reverse_kl,
    "regression": compute_logit_regression_loss,
}


class ElpState(NamedTuple):
    """The learner state of `ElpLearner`. The student uses the teacher's normalisers."""

    teacher: TdState
    student: TrainState[MultiAgentNetwork]


class ElpCarry(NamedTuple):
    """The recurrent states. Both networks run on every step, whichever of them acts."""

    teacher: AgentState
    student: AgentState
    teacher_acts: Bool[Array, "*batch"]
    """With the mixed behaviour policy, whether the teacher acts in this episode."""


class TeacherController(eqx.Module):
    """The teacher's greedy policy, which is evaluated for reference and never saved."""

    normalisers: InputNormalisers
    network: MultiAgentNetwork

    def reset(self) -> AgentState:
        return self.network.initial_state()

    def select_actions(
        self, view: View, carry: AgentState, key: PRNGKeyArray
    ) -> tuple[Int[Array, " agent"], AgentState]:
        output = self.network(self.normalisers(view), carry)
        actions = select_greedy_actions(output.outputs, view.legal)
        return actions, output.to_state(actions)


class ElpLearner(Learner):
    """ELP, Explicitly Learning Policy (Yang et al., 2023).

    The teacher is a `TdLearner` whose agents are conditioned on the state. The student
    has only its local history, and minimises Σ_i KL(π_i ‖ softmax(Q_i / T)). They have
    separate parameters and optimisers.

    Args:
        task: The task to learn, with discrete actions.
        settings: The hyperparameters.
        extra_obs_size: The number of features that `make_teacher_view` appends to each
            observation.
        factorisation_factory: Builds the teacher's TD loss.
    """

    def __init__(
        self,
        task: Task,
        settings: ElpSettings,
        *,
        extra_obs_size: int = 0,
        factorisation_factory: FactorisationFactory = make_factorisation,
    ) -> None:
        self.spec = task.spec
        self.settings = settings
        self.is_on_policy = settings.is_on_policy
        teacher_overrides = {
            "width": settings.teacher_width,
            "recurrent": settings.teacher_recurrent,
            "channel": NONE,
            "slots": 0,
        }
        self.teacher = TdLearner(
            task,
            settings.model_copy(update=teacher_overrides),
            uses_state=settings.teacher_sees_state,
            extra_obs_size=extra_obs_size,
            factorisation_factory=factorisation_factory,
            role_prefix="teacher_",
        )
        self._optimiser = Optimiser(
            settings.student_loss,
            settings.student_learning_rate,
            settings,
            settings.get_auxiliary_weight(),
        )
        self.losses = (*self.teacher.losses, *self._optimiser.losses)

    def init(self, key: PRNGKeyArray) -> ElpState:
        teacher_key, student_key = jax.random.split(key)
        student = make_student(self.spec, self.settings, student_key)
        return ElpState(
            self.teacher.init(teacher_key), self._optimiser.init(student, target=False)
        )

    def reset(self) -> ElpCarry:
        student = eval_shapes(partial(make_student, self.spec, self.settings))
        return ElpCarry(self.teacher.reset(), student.initial_state(), jnp.array(False))

    def select_actions(
        self,
        learner_state: ElpState,
        view: View,
        carry: ElpCarry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        settings, student = self.settings, learner_state.student.online
        collector_key, action_key = jax.random.split(key)
        inputs = learner_state.teacher.normalisers(mask_off_channel(self.spec, view))
        student_output = student(inputs, carry.student)
        teacher_output = self.teacher.factorisation.step(
            learner_state.teacher.model.online,
            self.make_teacher_view(inputs, student_output),
            carry.teacher,
        )
        q_values, student_logits = teacher_output.outputs, student_output.outputs
        teacher_acts, teacher_logits = carry.teacher_acts, q_values
        if settings.collector_samples:
            # Gumbel-max: the argmax of the perturbed logits samples their softmax.
            gumbel_key = jax.random.fold_in(collector_key, 1)
            gumbel_noise = jax.random.gumbel(gumbel_key, student_logits.shape)
            teacher_logits = q_values / settings.temperature + gumbel_noise
            student_logits = student_logits + gumbel_noise
        if settings.collector == "mixed":
            is_first_step = carry.student.last_action[0] == NO_ACTION
            bernoulli_sample = jax.random.bernoulli(collector_key)
            teacher_acts = jnp.where(is_first_step, bernoulli_sample, teacher_acts)
            logits = jnp.where(teacher_acts, teacher_logits, student_logits)
        elif settings.collector == "teacher":
            # The branch is static, so XLA eliminates a forward pass that is unused.
            logits = teacher_logits
        else:
            logits = student_logits
        epsilon = self.teacher.get_epsilon(step)
        actions = sample_epsilon_greedy(logits, view.legal, epsilon, action_key)
        channel_key = jax.random.fold_in(action_key, 1)
        channel_noise = student.channel.sample_noise(
            student_output.features, view.alive, epsilon, channel_key
        )
        carry = ElpCarry(
            teacher_output.to_state(actions),
            student_output.to_state(actions),
            teacher_acts,
        )
        return ActorOutput(actions, carry, channel_noise)

    def update_normaliser(
        self, learner_state: ElpState, view: View, all_reduce_sum: AllReduce
    ) -> ElpState:
        teacher = self.teacher.update_normaliser(
            learner_state.teacher, view, all_reduce_sum
        )
        return learner_state._replace(teacher=teacher)

    def update(
        self,
        learner_state: ElpState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[ElpState, Losses]:
        view, transitions, carry = prepare_sequences(
            self.spec, learner_state.teacher.normalisers, sampler.sequences()
        )

        def compute_student_loss(
            student: MultiAgentNetwork,
        ) -> tuple[LossTerms, tuple[TdState, Losses]]:
            output = student.unroll(view, transitions, carry.student)
            # The teacher is updated here so that the student is unrolled only once.
            teacher_view = self.make_teacher_view(view, jax.lax.stop_gradient(output))
            teacher, td_losses, q_values = self.teacher.update_on_batch(
                learner_state.teacher,
                SequenceBatch(teacher_view, transitions, carry.teacher),
                all_reduce_sum,
            )
            temperature = self.settings.temperature
            loss = _STUDENT_LOSSES[self.settings.student_loss](
                output.outputs, q_values, view.legal, temperature=temperature
            )
            auxiliary_loss = student.compute_auxiliary_loss(output, view, transitions)
            return LossTerms(loss[:-1].sum(-1), auxiliary_loss), (teacher, td_losses)

        student, student_losses, (teacher, td_losses) = self._optimiser.step(
            compute_student_loss,
            transitions.valid,
            learner_state.student,
            all_reduce_sum,
        )
        return ElpState(teacher, student), td_losses | student_losses

    def make_teacher_view(self, view: View, student_output: AgentOutput) -> View:
        """Return the teacher's input, given the normalised `view`."""
        return view

    def get_controller(self, learner_state: ElpState) -> GreedyController:
        student = learner_state.student.online
        return GreedyController.from_network(
            learner_state.teacher.normalisers.obs, student
        )

    def get_reference_controllers(
        self, learner_state: ElpState
    ) -> Mapping[str, Controller]:
        teacher = learner_state.teacher
        network = teacher.model.online.network
        return {"teacher": TeacherController(teacher.normalisers, network)}


def make_student(
    spec: Spec, settings: ElpSettings, key: PRNGKeyArray
) -> MultiAgentNetwork:
    """Initialise the student's network."""
    return MultiAgentNetwork(
        spec,
        make_architecture(settings),
        channel=make_medium(spec, settings, jax.random.fold_in(key, 2)),
        auxiliary_loss=settings.get_plugin_factory("auxiliary_loss"),
        key=key,
    )
