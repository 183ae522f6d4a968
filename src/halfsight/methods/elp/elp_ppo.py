"""ELP-PPO: MAPPO with distillation from a state-conditioned guide policy."""

import jax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from halfsight.core.learner import ActorOutput, AllReduce, Losses, SequenceBatch
from halfsight.core.task import Task
from halfsight.core.types import View
from halfsight.methods.elp.settings import ElpPpoSettings
from halfsight.methods.losses import compute_clipped_surrogate
from halfsight.methods.optimisers.optimiser import LossTerms, Optimiser
from halfsight.methods.ppo.learner import AgentValues, Logits, PpoLearner, compute_ratio
from halfsight.methods.ppo.state import Actor, PpoCarry, PpoState
from halfsight.networks.agent_state import AgentState
from halfsight.networks.agents import Architecture
from halfsight.networks.communication.channel import mask_off_channel
from halfsight.networks.distributions import Distribution
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.trees import eval_shapes


class ElpPpoLearner(PpoLearner):
    """ELP-PPO, this library's policy-gradient form of ELP (Yang et al., 2023).

    The guide minimises PPO's loss + β KL(guide ‖ behaviour policy), and the actor
    PPO's loss + α KL(actor ‖ guide). The guide never acts: it is trained on the
    actor's transitions, with the same advantages.

    Args:
        task: The task to learn, with discrete or continuous actions.
        settings: The hyperparameters. β is `guide_penalty`, and α is `kl_weight`.
    """

    _records_logits = True

    def __init__(self, task: Task, settings: ElpPpoSettings) -> None:
        super().__init__(task, settings)
        self._guide_settings = settings
        self._guide_optimiser = Optimiser(
            "guide",
            settings.guide_learning_rate,
            settings,
            settings.get_auxiliary_weight("teacher_auxiliary_loss"),
        )
        self.losses = (*self.losses, *self._guide_optimiser.losses)

    def init(self, key: PRNGKeyArray) -> PpoState:
        guide = self._guide_optimiser.init(self._make_guide(jax.random.fold_in(key, 3)))
        return super().init(key)._replace(guide=guide)

    def reset(self) -> PpoCarry:
        guide_state = eval_shapes(self._make_guide).initial_state()
        return super().reset()._replace(guide=guide_state.hidden)

    def select_actions(
        self,
        learner_state: PpoState,
        view: View,
        carry: PpoCarry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        """Act as PPO does, and advance the guide's recurrent state."""
        assert learner_state.guide is not None
        output = super().select_actions(learner_state, view, carry, step, key)
        inputs = learner_state.normalisers(mask_off_channel(self.spec, view))
        hidden = learner_state.guide.online(inputs, _get_guide_state(carry)).hidden
        return output._replace(carry=output.carry._replace(guide=hidden))

    def compute_guide_loss(
        self,
        guide: MultiAgentNetwork,
        distribution: Distribution,
        advantages: AgentValues,
        sequences: SequenceBatch,
    ) -> tuple[LossTerms, Logits]:
        """Return the guide's unmasked loss for each agent and step, and its logits."""
        view, transitions, _ = sequences
        settings, extras, legal = (
            self._guide_settings,
            transitions.extras,
            view.legal[:-1],
        )
        output = guide.unroll(*sequences)
        logits = output.outputs[:-1]
        ratio = compute_ratio(distribution, logits, legal, extras)
        surrogate = compute_clipped_surrogate(ratio, advantages, settings.guide_clip)
        kl = distribution.compute_kl(logits, extras.outputs, legal)
        auxiliary_loss = guide.compute_auxiliary_loss(output, view, transitions)
        return LossTerms(
            settings.guide_penalty * kl - surrogate, auxiliary_loss
        ), logits

    def compute_guided_actor_loss(
        self,
        actor: Actor,
        guide_logits: Logits,
        advantages: AgentValues,
        sequences: SequenceBatch,
    ) -> LossTerms:
        """Return the actor's unmasked loss for each agent and step."""
        loss, logits = self.compute_actor_loss(actor, advantages, *sequences)
        legal = sequences.view.legal[:-1]
        kl = actor.distribution.compute_kl(logits, guide_logits, legal)
        return loss._replace(main=loss.main + self._guide_settings.kl_weight * kl)

    def _make_guide(self, key: PRNGKeyArray) -> MultiAgentNetwork:
        settings = self._guide_settings
        network = settings.get_network("teacher_network")
        return MultiAgentNetwork(
            self.spec,
            Architecture(settings.guide_width, recurrent=False, network=network),
            uses_state=True,
            auxiliary_loss=settings.get_plugin_factory("teacher_auxiliary_loss"),
            key=key,
        )

    def _update_policy(
        self,
        learner_state: PpoState,
        sequences: SequenceBatch,
        advantages: AgentValues,
        mask: Bool[Array, "time batch agent"],
        all_reduce_sum: AllReduce,
    ) -> tuple[PpoState, Losses]:
        assert learner_state.guide is not None
        distribution, carry = learner_state.actor.online.distribution, sequences.carry
        guide_sequences = sequences._replace(carry=_get_guide_state(carry))
        sequences = sequences._replace(carry=carry.actor)
        guide, guide_losses, guide_logits = self._guide_optimiser.step(
            lambda guide: self.compute_guide_loss(
                guide, distribution, advantages, guide_sequences
            ),
            mask,
            learner_state.guide,
            all_reduce_sum,
        )
        actor, actor_losses, _ = self._actor_optimiser.step(
            lambda actor: (
                self.compute_guided_actor_loss(
                    actor, guide_logits, advantages, sequences
                ),
                None,
            ),
            mask,
            learner_state.actor,
            all_reduce_sum,
        )
        learner_state = learner_state._replace(actor=actor, guide=guide)
        return learner_state, actor_losses | guide_losses


def _get_guide_state(carry: PpoCarry) -> AgentState:
    return AgentState(carry.guide, carry.actor.last_action)
