from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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
)

import halfsight as hs
from halfsight.core.types import View
from halfsight.methods.ddpg.actor_critic import ActorCriticBatch
from halfsight.networks.action_heads import (
    ContinuousHead,
    DiscreteHead,
    ExplorationNoise,
)
from halfsight.utils.trees import tree_index

BOUNDS = ((0.0, 1.0), (-2.0, 6.0))


def make_batch(learner, learner_state, **changes):
    """Return one synthetic transition, with inputs that fit the networks."""
    spec = learner.spec
    obs = jax.random.normal(KEY, (1, spec.agents, spec.obs_size))
    legal = jnp.ones((1, spec.agents, spec.actions), bool)
    inbox = learner.compute_inbox(obs)
    inputs = learner.make_inputs(
        learner_state.normalisers, View(obs, obs[:, 0], legal, legal[..., 0]), inbox
    )
    actions = learner.actor_critic.head.compute_greedy_actions(
        jnp.zeros(legal.shape), legal
    )
    batch = ActorCriticBatch(
        inputs, actions, jnp.ones((1, 1)), inputs, bool_array(0), bool_array(1)
    )
    return batch._replace(gumbel_noise=jax.random.gumbel(KEY, legal.shape), **changes)


def test_saturated_logits_reach_both_action_bounds():
    logits = jnp.array([[-50.0, -50.0], [50.0, 50.0], [0.0, 0.0]])
    actions = ContinuousHead(BOUNDS).compute_greedy_actions(
        logits, jnp.ones((3, 2), bool)
    )
    np.testing.assert_allclose(actions, [[0, -2], [1, 6], [0.5, 2]], atol=1e-6)
    np.testing.assert_allclose(
        ContinuousHead(BOUNDS).encode_actions(actions),
        [[-1, -1], [1, 1], [0, 0]],
        atol=1e-6,
    )


def test_replay_stores_the_executed_noisy_action_clipped_to_bounds():
    class ActionAsReward(Clock):
        def advance(self, time, actions, key):
            time, outcome = super().advance(time, actions, key)
            return time, outcome._replace(reward=actions[0, 1])

    task = ActionAsReward(limit=50, bounds=BOUNDS)
    learner = make_learner("ddpg", task, noise=1.0)
    transitions = collect_rollouts(
        task, learner, init_learner_state(learner), length=50
    )[0].transitions
    np.testing.assert_array_equal(transitions.actions.min((0, 1, 2)), [0, -2])
    np.testing.assert_array_equal(transitions.actions.max((0, 1, 2)), [1, 6])
    np.testing.assert_array_equal(transitions.reward, transitions.actions[..., 0, 1])


def test_noise_probability_and_annealed_decay_match_settings():
    settings = {"noise_memory": 0.8, "noise_memory_to": 0.5, "anneal_steps": 100}
    learner = make_learner("ddpg", Clock(bounds=BOUNDS), noise_chance=0.25, **settings)
    ones = jnp.ones((4000, 2))
    for step, decay in ((0, 0.8), (50, 0.6), (500, 0.4)):
        noise = learner.compute_noise(jnp.int32(step))
        _, noise_state = ContinuousHead(BOUNDS).sample_actions(
            ones, ones > 0, ones, noise, KEY
        )
        unperturbed_fraction = np.isclose(noise_state, decay).all(1).mean()
        assert unperturbed_fraction == pytest.approx(0.75, abs=0.03)


def test_pool_critics_averages_td_errors_only_for_local_critics():
    def compute_loss(method, pool_critics):
        learner = make_learner(method, Clock(), discount=0, pool_critics=pool_critics)
        learner_state = jax.tree.map(jnp.zeros_like, init_learner_state(learner))
        batch = make_batch(learner, learner_state, reward=jnp.array([[3.0, -1.0]]))
        update = jax.jit(
            lambda state: learner.actor_critic.update(state, batch, identity_all_reduce)
        )
        return update(learner_state.actor_critic)[1]["critic_loss"]

    assert compute_loss("ddpg", True) == 1
    assert compute_loss("ddpg", False) == compute_loss("maddpg", True) == (9 + 1) / 2


def test_relaxed_discrete_actions_are_exact_one_hots_with_a_gradient():
    head, legal = DiscreteHead(3), jnp.tile(bool_array([1, 0, 1]), (200, 1))
    logits = jnp.zeros(legal.shape)
    noise = jax.random.gumbel(KEY, legal.shape)
    one_hots = head.relax_actions(logits, legal, noise)
    assert {tuple(one_hot) for one_hot in one_hots.tolist()} == {(1, 0, 0), (0, 0, 1)}
    sampled, _ = head.sample_actions(
        logits, legal, logits, ExplorationNoise(0.0, 0.0, 0.0), KEY
    )
    assert set(sampled.tolist()) == {0, 2}
    gradient = jax.grad(lambda x: head.relax_actions(x, legal, noise)[:, 0].sum())(
        logits
    )
    assert gradient[:, 0].min() > 0


@pytest.mark.parametrize(
    ("method", "expected"), [("ddpg", False), ("maddpg", True), ("meta-agent", True)]
)
def test_only_central_critic_depends_on_other_agents_actions(method, expected):
    learner = make_learner(method, Clock(bounds=BOUNDS))
    learner_state = init_learner_state(learner)
    inputs = make_batch(learner, learner_state).inputs.critic
    critic = learner_state.actor_critic.critic.online
    actions = jnp.zeros((1, 2, 2))
    changed = actions.at[0, 1].set(1.0)
    before, after = critic(inputs, actions, actions), critic(inputs, changed, changed)
    assert bool(before[0, 0] != after[0, 0]) == expected
    assert before[0, 1] != after[0, 1]


@pytest.mark.parametrize(
    "task", [Clock(bounds=BOUNDS), Cue()], ids=["continuous", "discrete"]
)
def test_actor_loss_has_no_gradient_for_other_actors_or_critic(task):
    learner = make_learner("maddpg", task, share_weights=False, logit_penalty=0)
    learner_state = init_learner_state(learner)
    batch = make_batch(learner, learner_state)

    def compute_first_actor_loss(actor, critic):
        return learner.actor_critic.compute_actor_losses(actor, critic, batch)[0, 0]

    networks = [state.online for state in learner_state.actor_critic]
    compute_gradients = jax.jit(jax.grad(compute_first_actor_loss, argnums=(0, 1)))
    actor_gradient, critic_gradient = compute_gradients(*networks)
    assert flatten_tree(tree_index(actor_gradient, 0)).any()
    assert not flatten_tree(tree_index(actor_gradient, 1)).any()
    assert not flatten_tree(critic_gradient).any()


@pytest.mark.parametrize(("terminated", "expected"), [(0, 10), (1, 1)])
def test_td_target_bootstraps_from_target_network_unless_terminated(
    terminated, expected
):
    learner = make_learner("maddpg", Clock(bounds=BOUNDS), discount=0.9)
    learner_state = init_learner_state(learner)
    state = learner_state.actor_critic
    target = jax.tree.map(jnp.zeros_like, state.critic.target)
    bias = target.network.mlp.layers[-1].bias
    target = jax.tree.map(lambda x: x + 10 if x is bias else x, target)
    state = state._replace(critic=replace(state.critic, target=target))
    batch = make_batch(learner, learner_state, terminated=bool_array(terminated))
    np.testing.assert_allclose(
        learner.actor_critic.compute_td_targets(state, batch), [[expected] * 2]
    )


@pytest.mark.parametrize(
    ("method", "receives_from"),
    [
        ("ddpg", [False, False]),
        ("maddpg", [False, False]),
        ("meta-agent", [True, True]),
        ("ddpg-oc", [True, False]),
    ],
)
def test_action_depends_on_other_observations_only_through_channel(
    method, receives_from
):
    task = hs.make_task("spread/broadcast-fixed")
    learner = make_learner(method, task)
    controller = learner.get_controller(init_learner_state(learner))
    obs, legal = jax.random.normal(KEY, (3, 14)), jnp.ones((3, 4), bool)

    def compute_last_agent_action(obs):
        return controller.act(obs, legal, controller.reset())[0][2].sum()

    influence = np.abs(jax.jit(jax.grad(compute_last_agent_action))(obs)).sum(1) > 0
    assert influence.tolist() == [*receives_from, True]
