import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    KEY,
    Cue,
    flatten_tree,
    identity_all_reduce,
    init_learner_state,
    make_learner,
    make_random_sequences,
    run_update,
)

import halfsight as hs
from halfsight.networks.agent_state import AgentState
from halfsight.networks.joint_values import JointActionResidual


def replace_leaf(tree, leaf, values):
    return jax.tree.map(lambda x: jnp.array(values) if x is leaf else x, tree)


@pytest.mark.parametrize(
    ("method", "settings", "next_value"),
    [
        ("elp", {}, 10),
        ("elp-plus", {"joint_teacher": False}, 2),
        ("elp-plus", {"joint_teacher": True}, 2),
    ],
)
def test_teacher_bootstraps_from_student_action_only_in_elp_plus(
    method, settings, next_value
):
    common_settings = {"mixer": "vdn", "td_lambda": 0, "discount": 0.5}
    learner = make_learner(method, Cue(), **common_settings, **settings)
    learner_state = jax.tree.map(jnp.zeros_like, init_learner_state(learner))
    # For both agents, the teacher's Q-values are (1, 5) and the student's action is 0.
    for model in (
        learner_state.teacher.model.online,
        learner_state.teacher.model.target,
    ):
        learner_state = replace_leaf(
            learner_state, model.network.agent.head.bias, [1.0, 5.0]
        )
    learner_state = replace_leaf(
        learner_state, learner_state.student.online.agent.head.bias, [3.0, 0.0]
    )
    sequences = make_random_sequences(learner)
    transitions = sequences.transitions._replace(
        actions=jnp.ones_like(sequences.transitions.actions),
        reward=0 * sequences.transitions.reward,
    )
    _, losses = run_update(
        learner, learner_state, sequences._replace(transitions=transitions)
    )
    assert losses["td_loss"] == pytest.approx((10 - 0.5 * next_value) ** 2)


def test_teacher_reads_student_hidden_state_without_training_student():
    learner = make_learner("elp-plus", Cue())
    learner_state, sequences = (
        init_learner_state(learner),
        make_random_sequences(learner),
    )
    baseline, _ = run_update(learner, learner_state, sequences)

    def shift_student_hidden(value):
        hidden, last_action, *_ = sequences.carry.student
        agent_state = AgentState(hidden + value, 0 * last_action)
        return sequences._replace(carry=sequences.carry._replace(student=agent_state))

    # With zero head weights, the student's action does not depend on its hidden state.
    head = learner_state.student.online.agent.head.weight
    zero_head_state = replace_leaf(
        learner_state, head, np.zeros(head.shape, np.float32)
    )
    losses, shifted_losses = (
        run_update(learner, zero_head_state, shift_student_hidden(x))[1] for x in (0, 1)
    )
    assert losses["td_loss"] != shifted_losses["td_loss"]

    transitions = sequences.transitions._replace(
        reward=100 + sequences.transitions.reward
    )
    other_rewards, _ = run_update(
        learner, learner_state, sequences._replace(transitions=transitions)
    )
    np.testing.assert_array_equal(
        flatten_tree(baseline.student), flatten_tree(other_rewards.student)
    )


def test_counterfactual_values_match_joint_action_with_one_agent_changed():
    spec = hs.Spec(agents=3, obs_size=1, state_size=1, actions=4, limit=1)
    residual = JointActionResidual(spec, 5, 6, key=KEY)
    residual = replace_leaf(residual, residual.readout, np.arange(6, dtype=np.float32))
    features, actions = jax.random.normal(KEY, (3, 5)), jnp.array([2, 0, 3])
    expected = [
        [residual(features, actions.at[agent].set(action)) for action in range(4)]
        for agent in range(3)
    ]
    np.testing.assert_allclose(
        residual.evaluate_counterfactuals(features, actions), expected, atol=1e-5
    )


def test_joint_teacher_learns_non_monotonic_payoff():
    payoff = jnp.array([[1.0, -1.0], [-1.0, 1.0]])
    learner = make_learner("elp-plus", Cue(), learning_rate=0.01, discount=0)
    view, transitions, carry = make_random_sequences(learner, steps=16)
    shape = view.obs.shape[:-1]
    # The action mask fixes the student's joint action at (0, 1).
    view = view._replace(
        obs=jnp.zeros((*shape, 2 + 8)),
        state=0 * view.state,
        legal=jnp.broadcast_to(jnp.eye(2, dtype=bool), (*shape, 2)),
    )
    transitions = transitions._replace(
        reward=payoff[transitions.actions[..., 0], transitions.actions[..., 1]]
    )
    sequences = make_random_sequences(learner)._replace(
        view=view, transitions=transitions, carry=carry.teacher
    )
    update_teacher = jax.jit(
        lambda learner_state: learner.teacher.update_on_batch(
            learner_state, sequences, identity_all_reduce
        )
    )
    learner_state = init_learner_state(learner).teacher
    for _ in range(300):
        learner_state, _, q_values = update_teacher(learner_state)
    # Each agent gains 2 by matching the other's action.
    np.testing.assert_allclose(
        np.diff(q_values[:-1]).mean((0, 1))[:, 0], [2, -2], atol=0.1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"collector": "teacher"}, "collector must be student"),
        ({"mixer": "qtran"}, "joint-teacher false"),
    ],
)
def test_incompatible_collector_or_mixer_is_rejected(settings, message):
    with pytest.raises(hs.UsageError, match=message):
        make_learner("elp-plus", Cue(), **settings)
