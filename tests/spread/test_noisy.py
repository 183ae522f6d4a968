import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY

import halfsight as hs

TOPOLOGIES = ("broadcast", "unicast")
SCHEDULES = ("fixed", "alternating", "dynamic")
parametrize_scenarios = pytest.mark.parametrize(
    ("topology", "schedule"), list(itertools.product(TOPOLOGIES, SCHEDULES))
)
SEPARATED_POINTS = jnp.array([(-1.0, 0), (1, 0), (0, 1)])
ZERO_ACTIONS = np.zeros((3, 4))


def decode_landmarks(obs):
    agents = obs.shape[-2]
    offsets = obs[..., 4 : 4 + 2 * agents].reshape(*obs.shape[:-1], agents, 2)
    return offsets + obs[..., None, 2:4]


@functools.cache
def run_random_episodes(topology, schedule, agents=4):
    """Return the task, random episodes' observations, and landmark visibility."""
    task = hs.make_task(f"spread/{topology}-{schedule}", agents=agents)
    vector_env = task.batched(30)

    def step(env_state, key):
        env_state, step = vector_env.step(
            env_state, jax.random.uniform(key, (30, agents, 4)), key
        )
        return env_state, (step.obs, env_state.landmarks)

    episodes = jax.jit(
        lambda: jax.lax.scan(step, vector_env.reset(KEY)[0], jax.random.split(KEY, 25))
    )
    obs, landmarks = jax.device_get(episodes()[1])
    is_visible = np.abs(decode_landmarks(obs) - landmarks[:, :, None]).max(-1) < 1e-5
    return task, obs, is_visible  # [time, episode, agent, landmark]


def make_task_and_state(name, position, landmarks):
    task = hs.make_task(f"spread/{name}")
    return task, task.start(KEY)._replace(position=position, landmarks=landmarks)


@parametrize_scenarios
def test_each_landmark_is_visible_to_exactly_one_agent(topology, schedule):
    _, _, is_visible = run_random_episodes(topology, schedule)
    assert (is_visible.sum(2) == 1).all()
    expected_counts = [0, 0, 0, 4] if topology == "broadcast" else [1, 1, 1, 1]
    assert (np.sort(is_visible.sum(3)) == expected_counts).all()


@parametrize_scenarios
def test_roles_change_according_to_the_schedule(topology, schedule):
    _, _, is_visible = run_random_episodes(topology, schedule)
    assert (is_visible[0] != is_visible[0, :1]).any() == (schedule != "fixed")
    assert (is_visible != is_visible[:1]).any() == (schedule == "dynamic")


@parametrize_scenarios
def test_oracle_route_selects_the_agent_that_observes_the_landmark(topology, schedule):
    task, obs, is_visible = run_random_episodes(topology, schedule)
    route = jax.jit(jax.vmap(jax.vmap(task.oracle_route)))(obs)
    np.testing.assert_array_equal(route, is_visible.argmax(2))


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_role_cues_match_the_documentation(topology):
    landmarks = 1 if topology == "broadcast" else 4
    observers = run_random_episodes(topology, "fixed")[2][0, 0].argmax(0)
    assert observers.tolist() == ([0] * 4 if topology == "broadcast" else [3, 0, 1, 2])
    _, obs, is_visible = run_random_episodes(topology, "alternating")
    np.testing.assert_array_equal(obs[..., -landmarks:], is_visible[..., :landmarks])
    _, obs, is_visible = run_random_episodes(topology, "dynamic")
    nearest_first = np.linalg.norm(obs[..., 2:4], axis=-1).argsort(-1)
    np.testing.assert_array_equal(
        is_visible.argmax(2)[..., :landmarks], nearest_first[..., :landmarks]
    )


def test_integration_is_semi_implicit_and_actions_are_north_west_south_east():
    task, env_state = make_task_and_state(
        "broadcast-fixed", SEPARATED_POINTS, SEPARATED_POINTS
    )
    next_state, _ = task.step(
        env_state, [[1, 0, 0, 0], [0, 1, 0, 0.5], [0, 0, 9, 0]], KEY
    )
    # v = 0.1 * 5 * control, and p moves by 0.1 v. Magnitudes are clipped at 1.
    controls = np.array([(0, 1), (-0.5, 0), (0, -1)])
    np.testing.assert_allclose(
        next_state.position - SEPARATED_POINTS, 0.05 * controls, atol=1e-6
    )


@pytest.mark.parametrize(
    ("topology", "swapped_reward"), [("broadcast", 0), ("unicast", -4)]
)
def test_only_unicast_assigns_landmarks_to_agents(topology, swapped_reward):
    for landmarks, expected in (
        (SEPARATED_POINTS, 0),
        (SEPARATED_POINTS[np.array([1, 0, 2])], swapped_reward),
    ):
        task, env_state = make_task_and_state(
            f"{topology}-fixed", SEPARATED_POINTS, landmarks
        )
        assert task.step(env_state, ZERO_ACTIONS, KEY)[1].reward == pytest.approx(
            expected
        )


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_collision_costs_the_team_one(topology):
    colliding_points = jnp.array([(0.0, 0), (0.2, 0), (0, 1)])
    task, env_state = make_task_and_state(
        f"{topology}-fixed", colliding_points, colliding_points
    )
    np.testing.assert_allclose(task.compute_rewards(env_state), -1)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_intrinsic_reward_uses_the_message_after_its_sender_moves(topology):
    task, env_state = make_task_and_state(
        f"{topology}-fixed", 5 + SEPARATED_POINTS, 9 + SEPARATED_POINTS
    )
    false_points = jnp.broadcast_to(SEPARATED_POINTS, (3, 3, 2))
    env_state = env_state._replace(
        noise=env_state.noise._replace(false_landmarks=false_points)
    )
    # Each of these senders observes false positions for its receiver's goals.
    senders = np.array([1, 1, 1] if topology == "broadcast" else [0, 1, 2])
    messages = task.observe(env_state).obs[senders]
    final_state = env_state._replace(position=SEPARATED_POINTS)
    np.testing.assert_allclose(
        task.intrinsic_reward(task.observe(final_state), messages), 0, atol=1e-5
    )
    assert task.compute_rewards(final_state).max() < -30


def test_own_credit_is_the_difference_reward():
    task = hs.make_task("spread/broadcast-fixed", intrinsic_credit="own")
    # Agent 0 moved 0.1 towards its landmark, and agent 2 moved 0.2 away from its own.
    env_state = task.start(KEY)._replace(
        position=SEPARATED_POINTS + jnp.array([(0.3, 0), (0, 0), (0, 0.2)]),
        velocity=jnp.array([(-1.0, 0), (0, 0), (0, 2)]),
        landmarks=SEPARATED_POINTS,
    )
    view = task.observe(env_state)
    actual = task.intrinsic_reward(view, view.obs[np.zeros(3, int)])
    np.testing.assert_allclose(actual, [0.1, 0, -0.2], atol=1e-5)


def test_spec_sets_are_the_landmarks_and_the_other_agents():
    task, env_state = make_task_and_state(
        "broadcast-fixed", SEPARATED_POINTS, 2 * SEPARATED_POINTS
    )
    obs = task.observe(env_state).obs[0]
    landmarks, others = (
        obs[start : start + count * size].reshape(count, size) + SEPARATED_POINTS[:1]
        for start, count, size in task.spec.sets
    )
    np.testing.assert_allclose(landmarks, 2 * SEPARATED_POINTS)
    np.testing.assert_allclose(others, SEPARATED_POINTS[1:])
    # Unicast assigns each landmark to an agent, so their order matters.
    assert not hs.make_task("spread/unicast-fixed").spec.sets


def test_gaussian_false_landmarks_have_standard_normal_error():
    task = hs.make_task("spread/broadcast-fixed", wrong_landmarks="gaussian")
    env_states, step = jax.jit(task.batched(1000).reset)(KEY)
    errors = (
        decode_landmarks(np.asarray(step.obs))[:, 1:]
        - np.asarray(env_states.landmarks)[:, None]
    )
    assert (errors.mean(), errors.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_oracle_route_outperforms_own_observations(topology):
    task = hs.make_task(f"spread/{topology}-alternating")
    oracle = task.get_scripts()["oracle"]

    def run_episode(key, routed):
        def step(env_state, _):
            view = task.observe(env_state)
            senders = jnp.where(routed, task.oracle_route(view.obs), jnp.arange(3))
            goals = jnp.diagonal(decode_landmarks(view.obs)[senders]).T
            state = jnp.stack([env_state.position, env_state.velocity, goals]).ravel()
            actions, _ = oracle.select_actions(view._replace(state=state), None, key)
            env_state, outcome = task.advance(env_state, actions, key)
            return env_state, outcome.reward

        return jax.lax.scan(step, task.start(key), length=25)[1].sum()

    run_episodes = jax.jit(jax.vmap(run_episode, in_axes=(0, None)))
    routed_return, local_return = (
        run_episodes(jax.random.split(KEY, 200), x).mean() for x in (True, False)
    )
    assert local_return < 1.5 * routed_return < 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classic", {}),
        ("broadcast-dynamic", {"agents": 5}),
        ("unicast-fixed", {"discrete": True}),
        ("scattered", {}),
    ],
)
def test_oracle_outperforms_random_actions(name, options):
    oracle, random = (
        hs.evaluate(policy, f"spread/{name}", episodes=60, task_options=options)[
            "return"
        ]
        for policy in ("oracle", "random")
    )
    assert random < 1.5 * oracle < 0
