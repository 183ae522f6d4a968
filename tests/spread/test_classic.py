import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpe2 import simple_spread_v4
from toys import KEY

import halfsight as hs
from halfsight.tasks.spread.task import SpreadState


def make_state(position, landmarks, velocity=None):
    position = jnp.array(position, float)
    velocity = (
        jnp.zeros_like(position) if velocity is None else jnp.array(velocity, float)
    )
    return SpreadState(position, velocity, jnp.array(landmarks, float), jnp.int32(0))


@pytest.mark.parametrize(("agents", "discrete"), [(3, True), (3, False), (6, True)])
def test_episodes_match_mpe2(agents, discrete):
    task = hs.make_task(
        "spread/classic", agents=agents, discrete=discrete, local_ratio=0.3
    )
    reference_env = simple_spread_v4.parallel_env(
        N=agents, local_ratio=0.3, continuous_actions=not discrete
    )
    jit_step, rng, has_collision = jax.jit(task.step), np.random.default_rng(0), False
    for seed in range(20):
        reference_env.reset(seed=seed)
        mpe_world = reference_env.unwrapped.world
        env_state = make_state(
            *(
                [entity.state.p_pos for entity in entities]
                for entities in (mpe_world.agents, mpe_world.landmarks)
            )
        )
        while reference_env.agents:
            names = list(reference_env.agents)
            if discrete:
                actions = rng.integers(5, size=agents)
            else:
                actions = rng.random((agents, 5), np.float32)
            obs, rewards, terminated, truncated, _ = reference_env.step(
                dict(zip(names, actions, strict=True))
            )
            env_state, step = jit_step(env_state, actions, KEY)
            # float32 drifts from float64 a little, since contact is stiff.
            np.testing.assert_allclose(
                step.obs, [obs[name] for name in names], atol=1e-3
            )
            np.testing.assert_allclose(step.state, reference_env.state(), atol=1e-3)
            assert step.reward == pytest.approx(
                np.mean(list(rewards.values())), abs=1e-3
            )
            assert (step.terminated, step.truncated) == (
                terminated[names[0]],
                truncated[names[0]],
            )
            has_collision |= len(set(rewards.values())) > 1
    assert has_collision


def test_control_changes_position_one_step_later():
    task = hs.make_task("spread/classic")
    env_state = make_state([(0, 0), (0.2, 0), (-0.5, 0.5)], [(0, 1), (1, 0), (-1, -1)])
    next_state, _ = task.step(env_state, [0, 4, 1], KEY)
    np.testing.assert_array_equal(next_state.position, env_state.position)
    # An overlap of 0.1 gives a force of 10, and an action 5, each for 0.1 s.
    np.testing.assert_allclose(
        next_state.velocity, [(-1, 0), (1, 0.5), (-0.5, 0)], atol=1e-5
    )


def test_agent_does_not_collide_with_itself():
    points = [(0, 0), (1, 0), (0, 1)]
    env_state, step = hs.make_task("spread/classic").step(
        make_state(points, points), [0] * 3, KEY
    )
    assert step.reward == 0
    assert not env_state.velocity.any()


def test_coincident_agents_stay_finite():
    points = [(0, 0), (0, 0), (0, 1)]
    _, step = hs.make_task("spread/classic").step(
        make_state(points, points), [0] * 3, KEY
    )
    assert np.isfinite(step.obs).all()
    # Two of three agents get -0.5 for a collision.
    assert step.reward == pytest.approx(-1 / 3)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -25), ("sum", -75)])
def test_team_reward_is_the_mean_or_sum_of_agent_rewards(reduction, expected):
    task = hs.make_task("spread/classic", team_reward=reduction, local_ratio=0)
    env_state = make_state([(0, 0), (3, 0), (0, 3)], [(1, 0), (3, 0), (0, 3)])
    episode_return, advance = 0, jax.jit(task.step)
    for _ in range(25):
        env_state, step = advance(env_state, np.zeros(3, int), KEY)
        episode_return += step.reward
    assert episode_return == pytest.approx(expected)
    assert task.origin[1]["team_reward"] == reduction
