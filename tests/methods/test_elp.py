from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    KEY,
    Cue,
    flatten_tree,
    init_learner_state,
    make_learner,
    make_random_sequences,
    run_update,
)

from halfsight.utils.trees import tree_index


def make_view(learner):
    return tree_index(tree_index(make_random_sequences(learner).view, 0), 0)


def test_controller_ignores_state_and_other_agents_observations():
    learner = make_learner("elp", Cue())
    controller, view = (
        learner.get_controller(init_learner_state(learner)),
        make_view(learner),
    )
    act = jax.jit(lambda view: controller.select_actions(view, controller.reset(), KEY))
    baseline = act(view)
    with_nan_state = act(view._replace(state=view.state * jnp.nan))
    np.testing.assert_array_equal(flatten_tree(baseline), flatten_tree(with_nan_state))

    _, carry = act(view._replace(obs=view.obs.at[1].add(1.0)))
    np.testing.assert_array_equal(carry.hidden[0], baseline[1].hidden[0])
    assert np.abs(carry.hidden[1] - baseline[1].hidden[1]).max() > 1e-3


@pytest.mark.parametrize("uses_state", [True, False])
def test_teacher_q_values_depend_on_state_only_with_teacher_sees_state(uses_state):
    learner = make_learner("elp", Cue(), teacher_sees_state=uses_state)
    network = init_learner_state(learner).teacher.model.online.network
    view, carry = make_view(learner), learner.teacher.reset()
    q_values = network(view, carry).outputs
    perturbed_q_values = network(view._replace(state=-view.state), carry).outputs
    assert bool((q_values != perturbed_q_values).any()) == uses_state


def test_teacher_and_student_updates_are_independent():
    # With a shared optimiser, clipping to this norm would couple their updates.
    learner = make_learner("elp", Cue(), max_grad_norm=1e-3, teacher_recurrent=True)
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner),
    )
    baseline, _ = run_update(learner, learner_state, sequences)

    student = jax.tree.map(lambda x: 3 * x, learner_state.student.online)
    perturbed = learner_state._replace(
        student=replace(learner_state.student, online=student)
    )
    other_student, _ = run_update(learner, perturbed, sequences)
    np.testing.assert_array_equal(
        flatten_tree(baseline.teacher), flatten_tree(other_student.teacher)
    )

    transitions = sequences.transitions._replace(
        reward=100 + sequences.transitions.reward
    )
    other_rewards, _ = run_update(
        learner, learner_state, sequences._replace(transitions=transitions)
    )
    np.testing.assert_array_equal(
        flatten_tree(baseline.student), flatten_tree(other_rewards.student)
    )
    assert (flatten_tree(baseline.teacher) != flatten_tree(other_rewards.teacher)).any()
    assert (flatten_tree(baseline.student) != flatten_tree(learner_state.student)).any()


@pytest.mark.parametrize(
    ("collector", "expected_frequency"), [("student", 0.75), ("teacher", 0.9)]
)
def test_collector_samples_draws_actions_from_softmax(collector, expected_frequency):
    settings = {"collector_samples": True, "epsilon_start": 0, "temperature": 0.5}
    learner = make_learner("elp", Cue(), collector=collector, **settings)
    learner_state = jax.tree.map(jnp.zeros_like, init_learner_state(learner))
    teacher, student = (
        learner_state.teacher.model.online.network,
        learner_state.student.online,
    )
    bias_ids = {id(network.agent.head.bias) for network in (teacher, student)}
    logits = jnp.log(jnp.array([1.0, 3.0]))
    learner_state = jax.tree.map(
        lambda x: logits if id(x) in bias_ids else x, learner_state
    )
    arguments = (learner_state, make_view(learner), learner.reset(), jnp.int32(0))
    select_actions = jax.jit(
        jax.vmap(lambda key: learner.select_actions(*arguments, key).actions)
    )
    actions = np.asarray(select_actions(jax.random.split(KEY, 2000)))
    assert actions.mean() == pytest.approx(expected_frequency, abs=0.02)


@pytest.mark.parametrize(
    ("collector", "expected_teacher_fraction"),
    [("student", 0), ("teacher", 1), ("mixed", 0.5)],
)
def test_collector_selects_behaviour_policy_per_episode(
    collector, expected_teacher_fraction
):
    settings = {"collector": collector, "epsilon_start": 0, "epsilon_end": 0}
    learner = make_learner("elp", Cue(), **settings)
    learner_state = init_learner_state(learner)
    # The teacher always takes action 1, and the student action 0.
    biases = {
        id(learner_state.teacher.model.online.network.agent.head.bias): jnp.array(
            [0.0, 99]
        ),
        id(learner_state.student.online.agent.head.bias): jnp.array([99.0, 0]),
    }
    learner_state = jax.tree.map(lambda x: biases.get(id(x), x), learner_state)
    view = make_view(learner)

    def run_two_steps(keys):
        first = learner.select_actions(
            learner_state, view, learner.reset(), jnp.int32(0), keys[0]
        )
        second = learner.select_actions(
            learner_state, view, first.carry, jnp.int32(1), keys[1]
        )
        return first.actions, second.actions

    first, second = jax.jit(jax.vmap(run_two_steps))(jax.random.split(KEY, (400, 2)))
    np.testing.assert_array_equal(first, second)
    assert np.mean(np.asarray(first)) == pytest.approx(
        expected_teacher_fraction, abs=0.08
    )
