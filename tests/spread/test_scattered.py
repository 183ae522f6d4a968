import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY, init_learner_state, make_learner

import halfsight as hs
from halfsight.training import devices
from halfsight.training.evaluator import Evaluator

LANDMARKS = jnp.array([(0.0, 0), (2, 0), (2, 4), (0, 8), (-6, 0)])
GOALS = jnp.array([(2.0, 2), (1, 6), (-3, 4), (-3, 0), (1, 0)])


@pytest.fixture(scope="module")
def task():
    return hs.make_task("spread/scattered")


def test_each_goal_needs_two_other_agents_and_role_assignments_are_uniform(task):
    env_states, step = jax.device_get(jax.jit(task.batched(1300).reset)(KEY))
    observed = step.obs[..., 4:14].reshape(-1, 5, 5, 2) + step.obs[..., None, 2:4]
    is_visible = np.abs(observed - env_states.landmarks[:, None]).max(-1) < 1e-5
    np.testing.assert_array_equal(step.obs[..., -5:], is_visible)
    assert (is_visible.sum(2) == 1).all()

    assignments, counts = np.unique(is_visible.argmax(2), axis=0, return_counts=True)
    assert list(map(tuple, assignments)) == [
        permutation
        for permutation in itertools.permutations(range(5))
        if all(
            (landmark - agent) % 5 not in (1, 2)
            for agent, landmark in enumerate(permutation)
        )
    ]
    np.testing.assert_allclose(counts, 100, rtol=0.35)

    goal_landmarks = [[1, 2], [2, 3], [3, 4], [4, 0], [0, 1]]
    route = jax.vmap(task.oracle_route)(step.obs)
    np.testing.assert_array_equal(route, is_visible.argmax(1)[:, goal_landmarks])


def test_team_cost_is_the_sum_of_distances_to_midpoints(task):
    env_state = task.start(KEY)._replace(
        position=GOALS.at[0, 0].add(3), landmarks=LANDMARKS
    )
    np.testing.assert_allclose(task.compute_rewards(env_state), -3)


def test_intrinsic_goal_is_the_midpoint_of_the_sent_landmarks(task):
    view = task.observe(task.start(KEY)._replace(position=GOALS, landmarks=LANDMARKS))
    route = task.oracle_route(view.obs)
    for senders in (route, route[:, ::-1]):
        messages = view.obs[senders].reshape(5, -1)
        np.testing.assert_allclose(task.intrinsic_reward(view, messages), 0, atol=1e-5)
    # With one message, the goal's error is half of the other landmark's position.
    goal_errors = np.linalg.norm(np.roll(LANDMARKS, -2, 0), axis=-1) / 2
    actual = task.intrinsic_reward(view, view.obs[route[:, 0]])
    np.testing.assert_allclose(actual, -goal_errors, atol=1e-5)


@pytest.mark.parametrize(("slots", "accuracy"), [(5, 1), (0, 1), (1, 0.2)])
def test_routing_accuracy_is_the_fraction_of_required_senders_received(
    slots, accuracy, task
):
    settings = {"slots": slots} if slots else {}
    learner = make_learner("maddpg-m" if slots else "ddpg-oc", task, **settings)
    controller = learner.get_controller(init_learner_state(learner))
    if slots == 1:
        # All sender logits tie, so all receive agent 0, whose landmark two agents need.
        controller = jax.tree.map(jnp.zeros_like, controller)
    evaluator = Evaluator(task, 4, devices.make_mesh(jax.devices()[:1]))
    assert evaluator.evaluate([controller], 0)[0]["routing_accuracy"] == pytest.approx(
        accuracy
    )


def test_fewer_than_three_agents_are_rejected():
    with pytest.raises(hs.UsageError, match=r"task\.agents cannot be 2"):
        hs.make_task("spread/scattered", agents=2)
