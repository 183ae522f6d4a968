from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    KEY,
    Clock,
    collect_rollouts,
    init_learner_state,
    make_learner,
    make_sampler,
)

from halfsight.networks.action_heads import ExplorationNoise, SenderSelectionHead
from halfsight.networks.communication.routing import select_senders

SENDER_LOGITS = jnp.array([[0.1, 0.9, 0.2], [0.3, 0.2, 0.8], [0.7, 0.4, 0.1]])
ALL_PRESENT = jnp.ones(3, bool)


class IntrinsicRewardClock(Clock):
    def intrinsic_reward(self, view, medium):
        return -100 * view.obs[:, 0] - medium[:, 0]


def collect_rollout(length, *, terminates=False, **settings):
    """Collect `length` steps, with episodes of 12 steps and a hold of 5."""
    task = IntrinsicRewardClock(limit=12, terminates=terminates)
    learner = make_learner("maddpg-m", task, hold=5, **settings)
    learner_state = init_learner_state(learner)
    rollout = collect_rollouts(task, learner, learner_state, length)
    return learner, learner_state, rollout[0], make_sampler(task, rollout, size=64)


def sample_holds(learner, learner_state, sampler):
    """Return the route batch and its distinct (step, reward, next step, terminated)."""
    windows = sampler.windows(5, learner.find_hold_starts)
    batch = learner.make_route_batch(learner_state.action_level.normalisers, windows)
    time, next_time = batch.inputs.actor[:, 0, 0], batch.next_inputs.actor[:, 0, 0]
    columns = (time, batch.reward[:, 0], next_time)
    records = np.column_stack([*np.round(columns), batch.terminated])[batch.mask]
    return batch, {tuple(record) for record in records.tolist()}


def test_each_receiver_gets_the_sender_with_the_highest_logit():
    assert select_senders(SENDER_LOGITS, ALL_PRESENT, 1).tolist() == [[2], [0], [1]]
    route = SenderSelectionHead(0.0).compute_greedy_actions(
        SENDER_LOGITS, SENDER_LOGITS > 0
    )
    assert select_senders(route, ALL_PRESENT, 1).tolist() == [[2], [0], [1]]


def test_broadcast_has_one_sender_and_ties_go_to_the_lowest_index():
    logits = jnp.array([[0.2], [0.6], [0.6]])
    assert select_senders(logits, ALL_PRESENT, 1).tolist() == [[1]] * 3


def test_route_exploration_is_epsilon_greedy_over_senders():
    logits = jnp.broadcast_to(SENDER_LOGITS, (20_000, 3, 3))
    routes, _ = SenderSelectionHead(0.3).sample_actions(
        logits, logits > 0, logits, ExplorationNoise(0.0, 0.0, 0.0), KEY
    )
    expected = 0.1 + 0.7 * np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
    np.testing.assert_allclose(routes.mean(0), expected, atol=0.015)


def test_medium_is_frozen_during_a_hold_and_reset_with_the_episode():
    _, _, rollout, _ = collect_rollout(length=20)
    transitions = rollout.transitions
    inbox = transitions.extras.medium.inbox[:, 0, 0, 0][transitions.valid[:, 0]]
    assert inbox.tolist() == [0, 0, 0, 0, 0, 5, 5, 5, 5, 5, 10, 10, 0, 0, 0, 0, 0, 5, 5]


@pytest.mark.parametrize(
    ("test_hold", "expected"), [(1, [0, 1, 2, 3]), (3, [0, 0, 0, 3])]
)
def test_controller_refreshes_the_medium_every_test_hold_steps(test_hold, expected):
    learner = make_learner("maddpg-m", IntrinsicRewardClock(), test_hold=test_hold)
    controller = learner.get_controller(init_learner_state(learner))
    carry, actual = controller.reset(), []
    for time in range(4):
        _, carry = controller.act(
            jnp.full((2, 1), float(time)), jnp.ones((2, 2), bool), carry
        )
        actual.append(carry.inbox[0, 0].item())
    assert actual == expected


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("length", [12, 16])
def test_each_complete_hold_is_a_transition_with_its_summed_reward(length, terminates):
    # At 16 steps, the sequence ends within the second episode's first hold.
    learner, learner_state, _, sampler = collect_rollout(length, terminates=terminates)
    _, records = sample_holds(learner, learner_state, sampler)
    assert records == {(0, 5, 5, 0), (5, 5, 10, 0), (10, 2, 12, terminates)}


def test_route_reward_rise_is_last_reward_minus_first():
    task = IntrinsicRewardClock(limit=12)
    task.reward = lambda time: time**2
    learner = make_learner("maddpg-m", task, hold=5, route_reward="rise")
    learner_state = init_learner_state(learner)
    sampler = make_sampler(
        task, collect_rollouts(task, learner, learner_state, 12), size=64
    )
    _, records = sample_holds(learner, learner_state, sampler)
    assert {record[:2] for record in records} == {
        (0, 16),
        (5, 81 - 25),
        (10, 121 - 100),
    }


@pytest.mark.parametrize("critic", ["route", "willingness"])
def test_route_td_target_discounts_once_per_hold(critic):
    learner, learner_state, _, sampler = collect_rollout(
        5, route_discount=0.9, route_critic=critic
    )
    batch, _ = sample_holds(learner, learner_state, sampler)
    state = learner_state.route_level
    target = jax.tree.map(jnp.zeros_like, state.critic.target)
    bias = target.network.mlp.layers[-1].bias
    # The route critic sums a value from each of the two senders.
    value = 5.0 if critic == "route" else 10.0
    target = jax.tree.map(lambda x: x.at[0].set(value) if x is bias else x, target)
    state = state._replace(critic=replace(state.critic, target=target))
    td_targets = learner.route_level.compute_td_targets(state, batch)
    np.testing.assert_allclose(td_targets, 5 + 0.9 * 10)


@pytest.mark.parametrize("intrinsic", [True, False])
def test_action_reward_uses_the_medium_even_on_a_terminal_step(intrinsic):
    learner, _, _, sampler = collect_rollout(14, terminates=True, intrinsic=intrinsic)
    steps = sampler.windows(1, lambda transitions: transitions.valid)
    time = np.asarray(steps.view.obs[0, :, 0, 0])
    assert 11 in time
    expected = -100 * (time + 1) - time // 5 * 5 if intrinsic else 1
    np.testing.assert_allclose(learner.compute_action_rewards(steps)[:, 0], expected)
