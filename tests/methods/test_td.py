from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    Clock,
    Cue,
    bool_array,
    collect_rollouts,
    flatten_tree,
    identity_all_reduce,
    init_learner_state,
    make_learner,
    make_random_sequences,
    run_update,
    to_sequence_batch,
)

from halfsight.methods.optimisers.optimiser import Optimiser
from halfsight.methods.q_learning.settings import ValueSettings
from halfsight.utils.trees import tree_index


@pytest.fixture(scope="module")
def qmix():
    learner = make_learner("qmix", Cue(), mixer_width=4, hyper_width=4)
    return learner, init_learner_state(learner)


def make_constant_model(learner_state, *q):
    """Return the online model, modified to output the Q-values `q` for any input."""
    zero = jax.tree.map(jnp.zeros_like, learner_state.model.online)
    bias = zero.network.agent.head.bias
    return jax.tree.map(lambda x: jnp.array(q) if x is bias else x, zero)


def test_padding_affects_neither_loss_nor_gradient(qmix):
    learner, learner_state = qmix
    padded = make_random_sequences(learner, steps=8)
    time_index = jnp.arange(8)[:, None].repeat(3, 1)
    transitions = padded.transitions._replace(
        terminated=time_index == 3,
        valid=time_index < 4,
        reward=jnp.where(time_index < 4, padded.transitions.reward, 1e6),
    )
    padded = padded._replace(transitions=transitions)
    short = padded._replace(
        view=jax.tree.map(lambda x: x[:5], padded.view),
        transitions=jax.tree.map(lambda x: x[:4], transitions),
    )
    (padded_state, padded_losses), (short_state, short_losses) = (
        run_update(learner, learner_state, x) for x in (padded, short)
    )
    np.testing.assert_allclose(
        flatten_tree(padded_losses), flatten_tree(short_losses), rtol=1e-5
    )
    # Adam's first moment is a tenth of the gradient.
    gradients = [x.model.opt_state[1].mu for x in (padded_state, short_state)]
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_optimiser_averages_loss_over_valid_steps():
    optimiser = Optimiser("td", 0.1, ValueSettings())
    errors = jnp.array([1.0, 3.0, 500.0, -70.0])
    _, losses, _ = optimiser.step(
        lambda params: ((params + errors) ** 2, None),
        bool_array(1, 1, 0, 0),
        optimiser.init(jnp.zeros(())),
        identity_all_reduce,
    )
    # (1 + 9) / 2, and the gradient is (2 + 6) / 2.
    assert losses == pytest.approx({"td_loss": 5, "td_grad_norm": 4})


@pytest.mark.parametrize(("double_q", "expected"), [(True, 2), (False, 4)])
def test_td_targets_use_next_action_mask_and_double_q(double_q, expected):
    task = Clock(agents=1)
    learner = make_learner("vdn", task, discount=1.0, td_lambda=0.0, double_q=double_q)
    sequences = make_random_sequences(learner, steps=2, size=1)
    legal = bool_array([1, 0], [1, 1], [1, 0]).reshape(3, 1, 1, 2)
    sequences = sequences._replace(
        view=sequences.view._replace(legal=legal),
        transitions=sequences.transitions._replace(reward=jnp.zeros((2, 1))),
    )
    online_q = jnp.broadcast_to(jnp.array([1.0, 5.0]), legal.shape)
    factorisation = learner.factorisation
    target = factorisation.unroll(
        make_constant_model(init_learner_state(learner), 4.0, 2.0), sequences
    )
    online = target._replace(
        agent_output=target.agent_output._replace(outputs=online_q)
    )
    targets = factorisation.compute_targets(
        online, target, sequences.view, sequences.transitions
    )
    # The online network's argmax is action 1, which is legal only in the second view.
    np.testing.assert_allclose(targets.ravel(), [expected, 4])


@pytest.mark.parametrize(("method", "expected"), [("iql", 2.5), ("vdn", 4.0)])
def test_iql_and_vdn_losses_match_hand_computed_values(method, expected):
    learner = make_learner(method, Clock())
    sequences = make_random_sequences(learner, steps=1, size=1)
    transitions = sequences.transitions._replace(
        actions=jnp.array([[[0, 1]]]),
        reward=jnp.ones((1, 1)),
        terminated=bool_array([1]),
    )
    model = make_constant_model(init_learner_state(learner), 0.0, 3.0)
    (loss, _), _ = learner.compute_td_loss(
        model, model, sequences._replace(transitions=transitions)
    )
    # Against a reward of 1: IQL has ((0 - 1)² + (3 - 1)²) / 2, and VDN (0 + 3 - 1)².
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("method", ["qmix", "elp"])
def test_update_is_finite_with_empty_action_mask_after_truncation(method):
    learner = make_learner(method, Cue(), mixer_width=4, hyper_width=4)
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner, steps=2, size=1),
    )
    sequences = sequences._replace(
        view=sequences.view._replace(legal=sequences.view.legal.at[1:].set(False)),
        transitions=sequences.transitions._replace(
            truncated=bool_array([1], [0]), valid=bool_array([1], [0])
        ),
    )
    updated, losses = run_update(learner, learner_state, sequences)
    assert np.isfinite(flatten_tree(updated)).all()
    assert 0 < losses["td_loss"] < 100
    assert losses["td_grad_norm"] > 0


def test_sequence_loss_is_independent_of_rest_of_batch(qmix):
    learner, learner_state = qmix
    sequences = make_random_sequences(learner)
    large_rewards = sequences.transitions._replace(
        reward=sequences.transitions.reward.at[:, 1:].set(1000.0)
    )

    def compute_loss(sequences):
        return learner.compute_td_loss(
            learner_state.model.online, learner_state.model.target, sequences
        )[0].main

    baseline_loss, perturbed_loss = (
        jax.jit(compute_loss)(x)
        for x in (sequences, sequences._replace(transitions=large_rewards))
    )
    np.testing.assert_array_equal(baseline_loss[:, 0], perturbed_loss[:, 0])
    assert perturbed_loss[:, 1].min() > 1e5


@pytest.mark.parametrize(
    ("earlier_rewards", "expected"), [((3.0, -3.0), 4), ((0.0, 0.0), 36)]
)
def test_reward_scale_uses_only_earlier_batches(earlier_rewards, expected):
    learner = make_learner("vdn", Clock(), scale_rewards=True, discount=0)
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner, steps=1),
    )
    normaliser = learner_state.reward_normaliser.update_normaliser(
        jnp.array(earlier_rewards)[:, None], bool_array(1, 1), identity_all_reduce
    )
    model = replace(
        learner_state.model, online=make_constant_model(learner_state, 0.0, 0.0)
    )
    transitions = sequences.transitions._replace(reward=jnp.full((1, 3), 6.0))
    learner_state = learner_state._replace(model=model, reward_normaliser=normaliser)
    updated, losses = run_update(
        learner, learner_state, sequences._replace(transitions=transitions)
    )
    assert losses["td_loss"] == pytest.approx(expected)
    assert updated.reward_normaliser.mean[0] == pytest.approx(18 / 5)


def test_target_network_updates_every_target_period():
    learner = make_learner("qmix", Cue(), target_period=3, target_rate=1.0)
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner),
    )
    step = jax.jit(
        lambda state: learner.update_on_batch(state, sequences, identity_all_reduce)[0]
    )
    for count in range(1, 7):
        previous_target, learner_state = learner_state.model.target, step(learner_state)
        changed = jax.tree.map(
            lambda a, b: bool((a != b).any()),
            previous_target,
            learner_state.model.target,
        )
        assert set(jax.tree.leaves(changed)) == {count % 3 == 0}
    np.testing.assert_array_equal(
        flatten_tree(learner_state.model.target),
        flatten_tree(learner_state.model.online),
    )


def test_soft_target_update_uses_target_rate():
    optimiser = Optimiser("td", 0.1, ValueSettings(target_rate=0.01))
    train_state = replace(optimiser.init(jnp.ones(())), target=jnp.zeros(()))
    train_state, _, _ = optimiser.step(
        lambda params: (0 * params[None], None),
        bool_array(1),
        train_state,
        identity_all_reduce,
    )
    assert (train_state.online, train_state.target) == pytest.approx((1, 0.01))


def test_learning_rate_anneals_with_environment_steps():
    settings = ValueSettings(update_every=10, anneal_steps=20, anneal_to=0.5)
    optimiser = Optimiser("td", 0.1, settings)
    train_state, trajectory = optimiser.init(jnp.zeros(())), [0.0]
    for _ in range(4):
        train_state, _, _ = optimiser.step(
            lambda params: (-params[None], None),
            bool_array(1),
            train_state,
            identity_all_reduce,
        )
        trajectory.append(float(train_state.online))
    # With a constant gradient, Adam's step size equals its learning rate.
    np.testing.assert_allclose(np.diff(trajectory), [0.1, 0.075, 0.05, 0.05], rtol=1e-3)


@pytest.mark.parametrize("task", [Cue(delay=3), Clock(limit=4)])
def test_unroll_reproduces_step_by_step_q_values(task):
    learner = make_learner("vdn", task, epsilon_end=1.0)
    learner_state = init_learner_state(learner)
    network = learner_state.model.online.network
    # The second sequence starts in mid-episode, and continues into the next episode.
    sequences = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, length=7, count=2)[1]
    )
    assert sequences.transitions.restarts[:-1].any()
    assert np.abs(sequences.carry.hidden).max() > 0
    replayed = jax.jit(lambda sequences: network.unroll(*sequences).outputs)(sequences)

    act = jax.jit(lambda view, carry: network(view, carry))
    carry = tree_index(sequences.carry, 0)
    for time in range(7):
        q, _, hidden, _ = act(tree_index(tree_index(sequences.view, time), 0), carry)
        np.testing.assert_allclose(replayed[time, 0], q, atol=1e-5)
        carry = carry._replace(
            hidden=hidden, last_action=sequences.transitions.actions[time, 0]
        )
        if sequences.transitions.restarts[time, 0]:
            carry = learner.reset()
