"""MADDPG-M (Kilinc and Montana, 2018): two actor-critics, connected by a medium."""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from halfsight.core.capabilities import SupportsIntrinsicReward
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
from halfsight.methods.ddpg.actor_critic import (
    ActorCritic,
    ActorCriticBatch,
    ActorCriticInputs,
    ActorCriticState,
)
from halfsight.methods.ddpg.holds import aggregate_holds, find_complete_holds
from halfsight.methods.ddpg.learner import DdpgLearner, DdpgState, make_central_inputs
from halfsight.methods.ddpg.settings import MaddpgMSettings
from halfsight.methods.plugin_roles import NONE
from halfsight.networks.action_heads import ContinuousHead, SenderSelectionHead
from halfsight.networks.agent_mlp import AgentMlp
from halfsight.networks.communication.observation_channels import (
    LearnedMedium,
    MediumState,
)
from halfsight.networks.communication.presence import is_present, mask_absent
from halfsight.networks.communication.routing import (
    check_slot_count,
    count_receivers,
    select_senders,
)
from halfsight.networks.controllers.ddpg import DdpgController
from halfsight.networks.critics import CentralCritic, RouteCritic
from halfsight.networks.normalisation import InputNormalisers
from halfsight.utils.trees import tree_index


class MaddpgMState(NamedTuple):
    """The learner state of the action policies and of the communication policies."""

    action_level: DdpgState
    route_level: ActorCriticState


class MaddpgMCarry(NamedTuple):
    """The medium and the exploration noise, carried between the steps of a rollout."""

    medium: MediumState
    action_noise_state: Float[Array, "*batch agent action"]
    route_noise_state: Float[Array, "*batch sender receiver"]


class MaddpgMExtras(NamedTuple):
    """What replay stores of each step, in `Transitions.extras`."""

    medium: MediumState
    route_action: Float[Array, "*batch sender receiver"]
    """The communication policies' action. It takes effect only at a hold's start."""


class MaddpgMLearner(Learner):
    """MADDPG-M's two-level learner.

    The communication policies (the route level) select whose observations fill the
    medium, and learn from the task's reward. The action policies (the action level)
    learn from the intrinsic reward, which treats the medium's contents as accurate.

    Args:
        task: The task. With `settings.intrinsic`, it needs an `intrinsic_reward`.
        settings: The method's settings.

    Raises:
        UsageError: If `settings.slots` exceeds the number of agents.
    """

    is_on_policy = False
    # The intrinsic reward is computed from the view that follows a step.
    needs_final_obs = True

    def __init__(self, task: Task, settings: MaddpgMSettings) -> None:
        self.spec = task.spec
        self.settings = settings
        self._task = task
        self._receiver_count = count_receivers(task.spec, settings.medium)
        check_slot_count(task.spec, settings.slots)
        self.action_level = DdpgLearner(
            task, settings, external_message_count=settings.slots
        )
        route_overrides = {
            "optimiser": settings.route_optimiser,
            "learning_rate": settings.route_pace * settings.learning_rate,
            "actor_learning_rate": settings.route_pace * settings.actor_learning_rate,
            "discount": settings.route_discount,
            "logit_penalty": settings.route_logit_penalty,
            "huber": settings.hold * settings.huber,
            "auxiliary_loss": NONE,
        }
        if settings.route_critic == "route":
            head = SenderSelectionHead(settings.route_epsilon, settings.slots)
        else:
            head = ContinuousHead(((0.0, 1.0),) * self._receiver_count)
        route_settings = settings.model_copy(update=route_overrides)
        self.route_level = ActorCritic(head, route_settings, "route_")
        self.losses = (*self.action_level.losses, *self.route_level.losses)

    def init(self, key: PRNGKeyArray) -> MaddpgMState:
        spec, settings, receiver_count = self.spec, self.settings, self._receiver_count
        make_network = self.action_level.make_network
        action_level_key, actor_key, critic_key = jax.random.split(key, 3)
        actor = make_network(spec.obs_size, settings.width, receiver_count, actor_key)
        input_size = (1 + spec.agents) * spec.obs_size
        input_size += spec.state_size * settings.route_critic_sees_state
        width = settings.critic_width
        if settings.route_critic == "route":
            network = make_network(input_size, width, 1 + receiver_count, critic_key)
            critic = RouteCritic(network)
        else:
            input_size += spec.agents * receiver_count
            critic = CentralCritic(make_network(input_size, width, 1, critic_key))
        return MaddpgMState(
            self.action_level.init(action_level_key),
            self.route_level.init(actor, critic),
        )

    def reset(self) -> MaddpgMCarry:
        route_noise_state = jnp.zeros((self.spec.agents, self._receiver_count))
        medium = MediumState.initial_state(self.spec, self.settings.slots)
        return MaddpgMCarry(medium, self.action_level.reset(), route_noise_state)

    def select_actions(
        self,
        learner_state: MaddpgMState,
        view: View,
        carry: MaddpgMCarry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        route_key, action_key = jax.random.split(key)
        obs = learner_state.action_level.normalisers.obs(view.obs)
        sender_logits = _get_sender_network(learner_state)(obs)
        noise = self.action_level.compute_noise(step)
        eligible = self._get_eligible_senders(view)
        route_action, route_noise_state = self.route_level.head.sample_actions(
            sender_logits, eligible, carry.route_noise_state, noise, route_key
        )
        route = select_senders(route_action, eligible[:, 0], self.settings.slots)
        medium = carry.medium.advance(mask_absent(view), route, self.settings.hold)
        actions, action_noise_state = self.action_level.sample_actions(
            learner_state.action_level,
            view,
            medium.messages,
            carry.action_noise_state,
            noise,
            action_key,
        )
        # The route noise advances once for each hold.
        route_noise_state = jnp.where(
            medium.age == 1, route_noise_state, carry.route_noise_state
        )
        carry = MaddpgMCarry(medium, action_noise_state, route_noise_state)
        return ActorOutput(actions, carry, MaddpgMExtras(medium, route_action))

    def update_normaliser(
        self, learner_state: MaddpgMState, view: View, all_reduce_sum: AllReduce
    ) -> MaddpgMState:
        action_level = self.action_level.update_normaliser(
            learner_state.action_level, view, all_reduce_sum
        )
        return learner_state._replace(action_level=action_level)

    def update(
        self,
        learner_state: MaddpgMState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[MaddpgMState, Losses]:
        action_level, route_level = learner_state
        steps = sampler.windows(1, lambda transitions: transitions.valid)
        reward = self.compute_action_rewards(steps)
        messages = steps.transitions.extras.medium.messages[0]
        # The next value is taken under the same medium, even on a hold's last step.
        inbox = jnp.stack([messages, messages])
        action_level, action_losses = self.action_level.update_on_steps(
            action_level, steps, inbox, reward, sampler, all_reduce_sum, key
        )
        windows = sampler.windows(
            self.settings.hold, self.find_hold_starts, self.settings.route_thinning
        )
        batch = self.make_route_batch(action_level.normalisers, windows)
        route_level, route_losses = self.route_level.update(
            route_level, batch, all_reduce_sum
        )
        return MaddpgMState(action_level, route_level), action_losses | route_losses

    def compute_action_rewards(self, steps: SequenceBatch) -> Float[Array, "batch _"]:
        """Return the action level's rewards for sequences of length 1."""
        if not self.settings.intrinsic:
            return steps.transitions.reward[0, :, None]
        intrinsic_reward = cast(SupportsIntrinsicReward, self._task).intrinsic_reward
        inbox = steps.transitions.extras.medium.inbox[0]
        return jax.vmap(intrinsic_reward)(tree_index(steps.view, 1), inbox)

    def find_hold_starts(self, transitions: Transitions) -> Bool[Array, "time batch"]:
        """Return a mask of the steps at which a complete hold starts."""
        is_refresh = transitions.extras.medium.age == 1
        return find_complete_holds(transitions, is_refresh, self.settings.hold)

    def make_route_batch(
        self, normalisers: InputNormalisers, windows: SequenceBatch
    ) -> ActorCriticBatch:
        """Return the route level's batch, from `windows` that each start a hold."""
        holds, first_step = aggregate_holds(windows), tree_index(windows.transitions, 0)
        uses_sum = self.settings.route_reward == "sum"
        reward = holds.reward_sum if uses_sum else holds.reward_change
        return ActorCriticBatch(
            self._make_route_inputs(normalisers, holds.view),
            first_step.extras.route_action,
            reward[:, None],
            self._make_route_inputs(normalisers, holds.next_view),
            holds.terminated,
            first_step.valid,
        )

    def get_controller(self, learner_state: MaddpgMState) -> DdpgController:
        controller = self.action_level.get_controller(learner_state.action_level)
        sender_logits = _get_sender_network(learner_state)
        hold, slots = self.settings.test_hold, self.settings.slots
        medium = LearnedMedium(hold, slots, controller.normaliser, sender_logits)
        return dataclasses.replace(controller, channel=medium)

    def _make_route_inputs(
        self, normalisers: InputNormalisers, view: View
    ) -> ActorCriticInputs:
        normalised, legal = normalisers(view), self._get_eligible_senders(view)
        state = [normalised.state] if self.settings.route_critic_sees_state else []
        critic_inputs = make_central_inputs(normalised.obs, normalised.obs, *state)
        return ActorCriticInputs(normalised.obs, critic_inputs, legal, view.alive)

    def _get_eligible_senders(
        self, view: View
    ) -> Bool[Array, "*batch sender receiver"]:
        """Return the route level's action mask, from an unnormalised `view`."""
        present = is_present(mask_absent(view))
        shape = (*present.shape, self._receiver_count)
        return jnp.broadcast_to(present[..., None], shape)


def _get_sender_network(learner_state: MaddpgMState) -> AgentMlp:
    return cast(AgentMlp, learner_state.route_level.actor.online)
