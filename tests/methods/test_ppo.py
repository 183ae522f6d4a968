import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import (
    KEY,
    Clock,
    Cue,
    bool_array,
    collect_rollouts,
    flatten_tree,
    identity_all_reduce,
    init_learner_state,
    make_learner,
    make_trainer,
    run_update,
    to_sequence_batch,
)

import halfsight as hs
from halfsight.methods.losses import compute_clipped_surrogate
from halfsight.methods.ppo.learner import normalise_advantages
from halfsight.networks.distributions import Categorical, Gaussian
from halfsight.training.replay import MinibatchSampler, add_rollout, init_replay

BOUNDS = ((0.0, 1.0), (-2.0, 6.0))
SMALL_WIDTHS = {"critic_width": 8}


def test_clipped_surrogate_clips_only_in_direction_of_advantage():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5]), jnp.array([2.0, 2, -2, -2])
    actual = compute_clipped_surrogate(ratio, advantage, 0.2)
    np.testing.assert_allclose(actual, [2.4, 1, -3, -1.6], rtol=1e-6)


def test_advantage_normalisation_ignores_masked_steps():
    actual = normalise_advantages(
        jnp.array([1.0, 5.0, 900.0]), bool_array(1, 1, 0), identity_all_reduce
    )
    np.testing.assert_allclose(actual, [-1, 1, 0], atol=1e-5)


def test_categorical_has_support_on_legal_actions_only():
    distribution, legal = Categorical(), jnp.tile(bool_array([1, 0, 1]), (20_000, 1))
    outputs = jnp.tile(jnp.log(jnp.array([[1.0, 1e9, 3.0]])), (20_000, 1))
    sample, _ = distribution.sample(outputs, legal, KEY)
    frequencies = np.bincount(sample, minlength=3) / len(sample)
    assert frequencies[1] == 0
    assert frequencies[2] == pytest.approx(0.75, abs=0.01)
    probabilities = np.exp(distribution.log_prob(outputs, legal, sample))
    np.testing.assert_allclose(
        probabilities, np.where(sample == 2, 0.75, 0.25), rtol=1e-5
    )
    assert distribution.entropy(outputs, legal)[0] == pytest.approx(
        stats.entropy([1, 3])
    )


def test_gaussian_matches_scipy_and_actions_span_bounds():
    std, mean = np.array([4.0, 9.0]), np.array([0.5, -1.0])
    distribution = Gaussian(jnp.log(jnp.array(std)), Clock(bounds=BOUNDS).spec)
    outputs, legal = jnp.tile(jnp.array(mean), (5000, 1)), jnp.ones((5000, 2), bool)
    sample, actions = distribution.sample(outputs, legal, KEY)
    normal = stats.multivariate_normal(mean, std**2)
    actual = distribution.log_prob(outputs, legal, sample)
    np.testing.assert_allclose(actual, normal.logpdf(sample), rtol=1e-5)
    assert distribution.entropy(outputs, legal)[0] == pytest.approx(normal.entropy())
    np.testing.assert_allclose(sample.std(0), std, rtol=0.05)
    np.testing.assert_allclose(actions.min(0), [0, -2], atol=1e-3)
    np.testing.assert_allclose(actions.max(0), [1, 6], atol=1e-3)


@pytest.mark.parametrize(
    ("method", "task"),
    [("ippo", Clock(limit=4, bounds=BOUNDS)), ("commnet", Cue(delay=3))],
)
def test_replayed_behaviour_policy_has_unit_ratio_and_recorded_values(method, task):
    learner = make_learner(method, task, entropy_weight=0, **SMALL_WIDTHS)
    learner_state = init_learner_state(learner)
    view, transitions, carry = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, 7, count=2)[1]
    )
    view = view._replace(alive=(view.obs != 0).any(-1))
    ones = jnp.ones(transitions.extras.value.shape)
    compute_loss = jax.jit(learner.compute_actor_loss)
    (loss, _), _ = compute_loss(
        learner_state.actor.online, ones, view, transitions, carry.actor
    )
    np.testing.assert_allclose(loss, -ones, atol=1e-5)
    values = learner_state.critic.online.unroll(
        view, transitions, carry.critic
    ).outputs[:-1, ..., 0]
    np.testing.assert_allclose(values, transitions.extras.value, atol=1e-5)


@pytest.mark.parametrize("value_clip", [0, 0.1])
def test_returns_equal_old_values_plus_gae(value_clip):
    task = Clock(limit=2, agents=1)
    settings = {"discount": 0.5, "gae_lambda": 0.5, "value_clip": value_clip}
    learner = make_learner("mappo", task, **settings, **SMALL_WIDTHS)
    learner_state = init_learner_state(learner)
    view, transitions, carry = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, 3)[0]
    )
    old_values = jnp.array([20.0, 8.0, 12.0]).reshape(3, 1, 1)
    transitions = transitions._replace(
        extras=transitions.extras._replace(value=old_values)
    )
    critic = jax.tree.map(jnp.zeros_like, learner_state.critic.online)
    compute_loss = jax.jit(learner.compute_critic_loss)
    loss, returns = compute_loss(
        critic, learner_state.return_normaliser, view, transitions, carry.critic
    )
    # Truncation bootstraps: 1 + 0.5 * 12 = 7, and then 1 + 0.5 (8 + 7) / 2.
    np.testing.assert_allclose(returns.ravel()[:2], [4.75, 7])
    # The value is 0, or 19.9 if clipped. That error is larger, and exceeds Huber's δ.
    expected = 10 * (15.15 - 5) if value_clip else 4.75**2 / 2
    assert loss.ravel()[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("method", "uses_state"), [("ippo", False), ("mappo", True)])
def test_only_mappo_critic_depends_on_state(method, uses_state):
    learner = make_learner(method, Cue(), **SMALL_WIDTHS)
    learner_state, view = init_learner_state(learner), hs.View(*Cue().reset(KEY)[1][:4])
    select_actions = jax.jit(learner.select_actions)
    extras, perturbed_extras = (
        select_actions(learner_state, inputs, learner.reset(), jnp.int32(0), KEY).extras
        for inputs in (view, view._replace(state=view.state + 1))
    )
    assert bool((extras.value != perturbed_extras.value).any()) == uses_state
    np.testing.assert_array_equal(extras.log_prob, perturbed_extras.log_prob)


def test_dead_agent_steps_update_critic_but_not_actor():
    task = Cue()
    learner = make_learner("ippo", task, **SMALL_WIDTHS)
    learner_state = init_learner_state(learner)
    sequences = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, 6, envs=3)[0]
    )
    view = sequences.view._replace(alive=sequences.view.alive.at[..., 1].set(False))
    extras = sequences.transitions.extras
    perturbed_extras = extras._replace(value=extras.value.at[..., 1].add(50.0))
    baseline, perturbed = (
        run_update(
            learner,
            learner_state,
            sequences._replace(view=view, transitions=transitions),
        )[0]
        for transitions in (
            sequences.transitions,
            sequences.transitions._replace(extras=perturbed_extras),
        )
    )
    np.testing.assert_array_equal(
        flatten_tree(baseline.actor), flatten_tree(perturbed.actor)
    )
    assert (flatten_tree(baseline.critic) != flatten_tree(perturbed.critic)).any()


def test_epoch_samples_each_environment_once():
    task = Clock()
    learner = make_learner("ippo", task, **SMALL_WIDTHS)
    (rollout,) = collect_rollouts(
        task, learner, init_learner_state(learner), 1, envs=12
    )
    labelled = rollout.transitions._replace(reward=jnp.arange(12.0)[None])
    replay = add_rollout(
        init_replay(rollout, 1), rollout._replace(transitions=labelled), jnp.int32(0)
    )
    minibatches = [
        MinibatchSampler(
            replay, jnp.int32(1), task.batched(12), 4, KEY, minibatch_index=index
        ).sequences()
        for index in range(3)
    ]
    labels = flatten_tree([batch.transitions.reward for batch in minibatches])
    assert sorted(labels) == list(range(12))


def test_on_policy_updates_are_independent_of_device_count():
    settings = SMALL_WIDTHS | {"envs": 16, "epochs": 3, "minibatches": 2}
    trainers = (make_trainer("mappo", Cue(), count, **settings) for count in (1, 2))
    one_device, two_devices = (
        trainer.advance(trainer.init(0), 2 * 16 * 6) for trainer in trainers
    )
    assert (
        int(one_device.progress.updates)
        == int(two_devices.progress.updates)
        == 2 * 3 * 2
    )
    np.testing.assert_allclose(
        one_device.loss_sums, two_devices.loss_sums, rtol=1e-2, atol=1e-4
    )


def test_minibatches_must_divide_envs():
    with pytest.raises(hs.UsageError, match=r"does not divide method\.envs"):
        make_learner("ippo", Cue(), minibatches=3)
