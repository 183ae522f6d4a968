import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    Clock,
    Cue,
    bool_array,
    collect_rollouts,
    flatten_tree,
    init_learner_state,
    make_learner,
    make_random_sequences,
    to_sequence_batch,
)

import halfsight as hs
from halfsight.methods.q_learning.learner import make_factorisation
from halfsight.methods.q_learning.settings import ValueSettings
from halfsight.networks.agents import Architecture
from halfsight.networks.mixers import MixerContext
from halfsight.networks.multi_agent import MultiAgentNetwork

SPEC = hs.Spec(agents=2, obs_size=1, state_size=4, actions=3, limit=1)
SMALL_WIDTHS = {"mixer_width": 4, "hyper_width": 4, "joint_width": 4}


@jax.jit(static_argnums=0)
def evaluate_mixer(name, seed):
    """Return random Q-values, and Q_tot and its gradient for each joint action."""
    mixer_key, q_key, state_key = jax.random.split(jax.random.key(seed), 3)
    settings = ValueSettings(mixer=name, head_layers=2, **SMALL_WIDTHS)
    network = MultiAgentNetwork(SPEC, Architecture(2, recurrent=False), key=mixer_key)
    mixer = make_factorisation(SPEC, settings).make_model(network, mixer_key).mixer
    q = 5 * jax.random.normal(q_key, (2, 3))
    state = 3 * jax.random.normal(state_key, (4,))

    def evaluate_actions(actions):
        context = MixerContext(state, state[:2, None], actions, q.max(1))
        return jax.value_and_grad(mixer)(q[jnp.arange(2), actions], context)

    joint_actions = jnp.array(list(itertools.product(range(3), repeat=2)))
    values, gradients = jax.vmap(evaluate_actions)(joint_actions)
    return q, values.reshape(3, 3), gradients


@pytest.mark.parametrize("name", ["qmix", "qatten", "qplex"])
@given(seed=st.integers(0, 2**31 - 1))
def test_mixer_is_monotonic_and_satisfies_igm(name, seed):
    q, values, gradients = evaluate_mixer(name, seed)
    assert gradients.min() >= 0
    assert values[tuple(q.argmax(1))] >= values.max() - 1e-5
    assert values.min() < values.max()


def test_qplex_utility_gradient_is_independent_of_joint_action():
    # λ depends on the joint action and w does not, so the gradients must be equal.
    _, _, gradients = evaluate_mixer("qplex", 0)
    np.testing.assert_allclose(
        gradients, np.broadcast_to(gradients[0], (9, 2)), rtol=1e-6
    )


@pytest.mark.parametrize("name", ["qmix", "qatten", "qplex"])
def test_mixer_gradient_is_nonzero_for_zero_state(name):
    learner = make_learner(name, Clock(), **SMALL_WIDTHS)
    context = MixerContext(
        jnp.zeros(1), jnp.zeros((2, 1)), jnp.zeros(2, int), jnp.ones(2)
    )
    mixer = init_learner_state(learner).model.online.mixer
    assert jax.jit(jax.grad(mixer))(jnp.ones(2), context).min() > 1e-3


@pytest.mark.parametrize(
    ("name", "q_tot", "returns", "greedy_q", "is_greedy", "expected"),
    [
        ("ow-qmix", 1, 2, 9, False, 1),
        ("ow-qmix", 2, 1, 0, True, 0.1),
        ("cw-qmix", 2, 1, 9, True, 1),
        ("cw-qmix", 2, 1, 0, False, 1),
        ("cw-qmix", 1, 2, 9, False, 0.1),
    ],
)
def test_weighted_qmix_weight_matches_definition(
    name, q_tot, returns, greedy_q, is_greedy, expected
):
    factorisation = make_factorisation(SPEC, ValueSettings(mixer=name, low_weight=0.1))
    values = (jnp.full((1, 1), x, float) for x in (q_tot, returns, greedy_q))
    weight = factorisation.compute_weight(*values, bool_array([is_greedy]))
    assert weight.item() == pytest.approx(expected)


def make_transition(learner, actions, reward):
    """Return a non-terminal transition, after which only action 0 is legal."""
    sequences = make_random_sequences(learner, steps=1, size=1)
    legal = sequences.view.legal.at[1, ..., 1].set(False)
    transitions = sequences.transitions._replace(
        actions=jnp.array([[actions]]), reward=jnp.full((1, 1), reward, float)
    )
    return sequences._replace(
        view=sequences.view._replace(legal=legal), transitions=transitions
    )


def fill_parameters(model, **values):
    """Return `model` with zero leaves, except those whose key paths are in `values`."""

    def fill_leaf(path, leaf):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        return jnp.broadcast_to(jnp.array(values.get(name, 0), float), leaf.shape)

    return jax.tree.map_with_path(fill_leaf, model)


def test_weighted_qmix_bootstraps_from_central_q_of_greedy_legal_action():
    learner = make_learner("ow-qmix", Clock(), discount=0.5, joint_width=1)
    # Q_tot is 7. Q* sums its agent network's utilities: 2 for action 0, and 5 for 1.
    identity_weights = {f"joint_mixer_joint_layers_{i}_weight": 1 for i in (1, 2, 3)}
    model = fill_parameters(
        init_learner_state(learner).model.online,
        network_agent_head_bias=[0, 1],
        mixer_second_bias_layers_1_bias=7,
        joint_network_agent_head_bias=[2, 5],
        joint_mixer_joint_layers_0_weight=[[0], [1], [1]],
        **identity_weights,
    )
    sequences = make_transition(learner, [1, 1], 1)
    (loss, _), _ = jax.jit(learner.compute_td_loss)(model, model, sequences)
    # y = 1 + 0.5 (2 + 2) = 3, which Q_tot exceeds: 0.1 (7 - 3)² + (10 - 3)².
    assert loss.item() == pytest.approx(50.6)


def test_qtran_loss_sums_td_opt_and_nopt_terms():
    learner = make_learner("qtran", Clock(), discount=0.5, shortfall_weight=0.1)
    model = fill_parameters(
        init_learner_state(learner).model.online,
        network_agent_head_bias=[0, 3],
        joint_joint_layers_2_bias=6,
        joint_state_value_layers_2_bias=1,
    )
    sequences = make_transition(learner, [0, 1], 1)

    def compute_loss(online):
        return learner.compute_td_loss(online, model, sequences)[0].main.sum()

    value, gradients = jax.jit(jax.value_and_grad(compute_loss))(model)
    # Q_jt is 6 and V is 1. td: (6 - 1 - 3)². opt: (6 - 6 + 1)². nopt: (3 - 6 + 1)².
    assert value == pytest.approx(4 + 1 + 0.1 * 4)
    # Only the TD loss has a gradient for Q_jt.
    assert gradients.joint.joint.layers[2].bias == pytest.approx(4)


def test_weighted_qmix_stores_central_network_hidden_state():
    task = Cue(delay=3)
    learner = make_learner("cw-qmix", task, epsilon_end=1.0, **SMALL_WIDTHS)
    learner_state = init_learner_state(learner)
    first, second = map(
        to_sequence_batch,
        collect_rollouts(task, learner, learner_state, length=2, count=2),
    )
    central_network = learner_state.model.online.joint.network
    # The first sequence's final hidden state is the second's initial one.
    zero_state = jax.tree.map(lambda x: x[None], central_network.initial_state())
    final_hidden = central_network.unroll(
        first.view, first.transitions, zero_state
    ).hidden[1]
    np.testing.assert_allclose(second.carry.hidden[..., 8:], final_hidden, atol=1e-6)
    assert learner.reset().hidden.shape == (2, 16)
    assert np.abs(final_hidden).max() > 0.01


def test_pqn_bootstraps_from_online_network_without_gradient():
    learner = make_learner("pqn", Clock(agents=1), discount=0.5)
    learner_state = init_learner_state(learner)
    assert learner_state.model.target is None
    model = fill_parameters(learner_state.model.online, network_agent_head_bias=[4, 9])
    sequences = make_transition(learner, [1], 1)
    compute_gradient = jax.grad(
        lambda m: learner.compute_td_loss(m, None, sequences)[0].main.sum()
    )
    gradients = jax.jit(compute_gradient)(model)
    # y = 1 + 0.5 * 4, so the gradient is 2 (9 - 3) for action 1, and 0 for action 0.
    np.testing.assert_allclose(gradients.network.agent.head.bias, [0, 12])


@pytest.mark.parametrize("method", ["cw-qmix", "qtran", "qplex"])
def test_illegal_action_q_value_does_not_affect_loss(method):
    learner = make_learner(method, Clock(), **SMALL_WIDTHS)
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner),
    )
    sequences = sequences._replace(
        view=sequences.view._replace(legal=sequences.view.legal.at[..., 1].set(False)),
        transitions=sequences.transitions._replace(
            actions=0 * sequences.transitions.actions
        ),
    )

    def raise_illegal_q(path, leaf):
        is_head = jax.tree_util.keystr(path).endswith("agent.head.bias")
        return leaf.at[1].set(1000.0) if is_head else leaf

    compute_loss = jax.jit(
        lambda model: learner.compute_td_loss(model, model, sequences)[0].main
    )
    model = learner_state.model.online
    perturbed = jax.tree.map_with_path(raise_illegal_q, model)
    assert flatten_tree(perturbed).max() == 1000
    np.testing.assert_array_equal(compute_loss(model), compute_loss(perturbed))
