import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY

import halfsight as hs
from halfsight.tasks.games.predator_prey import (
    CATCH,
    REMOVED,
    ROW_STRIDE,
    STAY,
    PredatorPreyState,
)

RIGHT, DOWN, LEFT, UP = range(4)


def estimate_return(task, policy, episodes=20_000):
    """Average the return of `policy(env_state, step, carry, key)` over episodes."""

    def run_episode(key):
        def run_step(scan_carry, key):
            env_state, step, carry, running = scan_carry
            actions, carry = policy(env_state, step, carry, key)
            env_state, step = task.step(env_state, actions, jax.random.fold_in(key, 1))
            reward = jnp.where(running, step.reward, 0.0)
            return (env_state, step, carry, running & ~step.terminated), reward

        start = (*task.reset(key), jnp.zeros(task.spec.agents + 1, bool), True)
        keys = jax.random.split(jax.random.fold_in(key, 2), task.spec.limit)
        return jax.lax.scan(run_step, start, keys)[1].sum()

    return float(jax.jit(jax.vmap(run_episode))(jax.random.split(KEY, episodes)).mean())


def enumerate_returns(task):
    """List the return of every open-loop sequence of joint actions."""
    spec, returns = task.spec, {}
    joint_actions = list(itertools.product(range(spec.actions), repeat=spec.agents))
    step = jax.jit(task.step)
    for sequence in itertools.product(joint_actions, repeat=spec.limit):
        (env_state, time_step), returns[sequence] = task.reset(KEY), 0
        for actions in sequence:
            assert not time_step.terminated
            env_state, time_step = step(env_state, jnp.array(actions), KEY)
            returns[sequence] += float(time_step.reward)
        assert time_step.terminated
    return list(returns.values())


def test_matrix_and_two_step_payoffs():
    qtran, qplex, two_step = (
        enumerate_returns(hs.make_task(f"game/{name}"))
        for name in ("qtran-matrix", "qplex-matrix", "two-step")
    )
    assert qtran == [8, -12, -12, -12, 0, 0, -12, 0, 0]
    assert qplex == [8, -12, -12, -12, 6, 0, -12, 0, 6]
    assert two_step == [7] * 8 + [0, 1, 1, 8] * 2


@pytest.mark.parametrize(("peek_action", "expected"), [(1, 0.9), (0, 0)])
def test_hidden_bit_is_observed_only_after_a_peek(peek_action, expected):
    def policy(env_state, step, carry, key):
        is_first_step, _, observation = step.obs.T
        return jnp.where(
            is_first_step > 0, peek_action, (observation > 0).astype(int)
        ), carry

    actual = estimate_return(hs.make_task("game/peek"), policy)
    assert actual == pytest.approx(expected, abs=1e-5 if peek_action else 0.03)


def test_one_bit_protocol_reaches_switch_riddle_bound():
    def policy(env_state, step, carry, key):
        is_visitor, has_visited, switch = step.obs[:, 0] > 0, carry[:-1], carry[-1]
        is_first_visit = (is_visitor & ~has_visited).any() & (env_state.day > 0)
        announces = is_visitor & is_first_visit & switch
        return announces.astype(int), jnp.append(
            has_visited | is_visitor, switch | is_first_visit
        )

    actual = estimate_return(hs.make_task("game/switch-riddle"), policy)
    assert actual == pytest.approx(20 / 27, abs=0.01)


def test_announcing_on_the_last_day_returns_13_over_27():
    def policy(env_state, step, carry, key):
        return (step.legal[:, 1] & (env_state.day == 5)).astype(int), carry

    actual = estimate_return(hs.make_task("game/switch-riddle"), policy)
    assert actual == pytest.approx(13 / 27, abs=0.02)


def test_lever_return_for_ranked_and_random_actions():
    def select_by_rank(env_state, step, carry, key):
        agent_ids = step.obs.argmax(1)
        return (agent_ids[None] < agent_ids[:, None]).sum(1), carry

    def select_randomly(env_state, step, carry, key):
        return jax.random.randint(key, 5, 0, 5), carry

    task = hs.make_task("game/levers")
    assert estimate_return(task, select_by_rank) == 1
    assert estimate_return(task, select_randomly) == pytest.approx(
        1 - 0.8**5, abs=0.005
    )


def test_lever_ids_are_uniform_for_every_agent_index():
    agent_ids, _ = hs.make_task("game/levers").batched(20_000).reset(KEY)
    assert (agent_ids.min(), agent_ids.max()) == (0, 499)
    np.testing.assert_allclose(np.mean(agent_ids, 0), 249.5, atol=4)


@pytest.fixture(scope="module")
def step_predator_prey():
    task = hs.make_task("game/predator-prey")
    step = jax.jit(jax.vmap(task.step, in_axes=(None, None, 0)))

    def run_step(agents, prey, actions, time=0):
        """Step from these (row, column) positions, once for each of 200 keys."""
        positions = (
            jnp.array(
                [ROW_STRIDE * row + column for row, column in cells]
                + [REMOVED] * (8 - len(cells))
            )
            for cells in (agents, prey)
        )
        actions = jnp.array([*actions] + [STAY] * (8 - len(actions)))
        return step(
            PredatorPreyState(*positions, jnp.int32(time)),
            actions,
            jax.random.split(KEY, 200),
        )

    return run_step


def to_coordinates(cells):
    return {divmod(cell, ROW_STRIDE) for cell in np.ravel(cells).tolist()}


def test_two_predators_catch_a_prey_and_are_removed(step_predator_prey):
    agents = [(4, 3), (3, 4), (4, 5), (9, 9)]
    env_state, step = step_predator_prey(
        agents, [(4, 4), (0, 0)], [CATCH, CATCH, STAY, STAY]
    )
    assert set(step.reward.tolist()) == {10}
    assert step.alive[0, :4].tolist() == [False, False, True, True]
    assert (env_state.prey[:, 0] == REMOVED).all()
    assert not step.obs[:, 0].any()
    assert step.legal[0, 0].tolist() == [False] * 4 + [True, False]
    assert not step.terminated.any()


def test_single_predator_is_penalised_and_prey_moves_to_a_free_cell(step_predator_prey):
    env_state, step = step_predator_prey([(0, 3)], [(0, 4)], [CATCH])
    assert set(step.reward.tolist()) == {-2}
    assert to_coordinates(env_state.prey[:, 0]) == {(0, 5), (1, 4)}


def test_predator_catches_at_most_one_prey(step_predator_prey):
    _, step = step_predator_prey([(0, 1), (1, 0)], [(0, 0), (1, 1)], [CATCH, CATCH])
    assert set(step.reward.tolist()) == {10}
    assert step.terminated.all()


def test_move_conflict_is_resolved_at_random_and_blocked_prey_stays(step_predator_prey):
    agents = [(5, 4), (5, 6), (0, 1), (1, 0)]
    env_state, _ = step_predator_prey(agents, [(0, 0)], [RIGHT, LEFT, LEFT, STAY])
    moved = env_state.agents[:, :2] == 5 * ROW_STRIDE + 5
    assert (moved.sum(1) == 1).all()
    assert 0.35 < np.mean(moved[:, 0].tolist()) < 0.65
    assert to_coordinates(env_state.prey[:, 0]) == {(0, 0)}


def test_observation_and_action_mask_at_the_grid_edge(step_predator_prey):
    # The prey cannot move. Agent 2 follows agent 0 in row-major order, but is distant.
    _, step = step_predator_prey([(1, 9), (0, 8), (2, 0)], [(0, 9)], [], time=199)
    observation = np.asarray(step.obs[0, 0]).reshape(2, 5, 5)
    assert np.argwhere(observation).tolist() == [[0, 1, 1], [0, 2, 2], [1, 1, 2]]
    assert step.legal[0, 0].tolist() == [False, True, True, True, True, True]
    assert step.legal[0, 2].tolist() == [True, True, False, True, True, False]
    assert np.flatnonzero(step.state[0]).tolist() == [8, 19, 20, 109]
    assert step.truncated.all()


def test_predator_prey_starts_on_sixteen_distinct_cells():
    _, step = hs.make_task("game/predator-prey").batched(200).reset(KEY)
    occupancy = step.state.reshape(200, 2, 100).max(1)
    assert set(occupancy.sum(1).tolist()) == {16}
    assert occupancy.max(0).all()
