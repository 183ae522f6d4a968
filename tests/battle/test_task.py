"""The `Task` and `VectorEnv` interfaces of a battle."""

import collections
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from halfsight.core.types import View
from halfsight.errors import UsageError
from halfsight.tasks.battle.actions import FIRST_TARGET_ACTION, NO_OP, STOP
from halfsight.tasks.battle.rng import sample_uniform
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.battle.task import Battle

KEY = jax.random.key(0)
ENV_COUNT = 64


@pytest.fixture(scope="module")
def task():
    return Battle("3m")


def run_rollout(task, select_actions):
    """Return the final states and `spec.limit` stacked steps, with no reset."""
    vector_env = task.batched(ENV_COUNT)
    env_states, step = vector_env.reset(KEY)
    steps = []
    for key in jax.random.split(KEY, task.spec.limit):
        env_states, step = vector_env.step(env_states, select_actions(step), key)
        steps.append(step)
    return env_states, jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def make_focus_fire_policy(task):
    script = task.get_scripts()["focus-fire"]
    play = jax.jit(jax.vmap(script.select_actions, (0, 0, None)))
    carry = jnp.tile(script.reset()[None], (ENV_COUNT, 1))

    def select_actions(step):
        nonlocal carry
        actions, carry = play(View(*step[:4]), carry, KEY)
        return actions

    return select_actions


def test_win_on_marine_map_returns_twenty(task):
    _, steps = run_rollout(task, make_focus_fire_policy(task))
    won = steps.won.any(0)
    assert won.any()
    np.testing.assert_allclose(steps.reward.sum(0)[won], 20, atol=1e-4)


def test_sight_range_changes_masks_but_not_dynamics(task):
    short_sight_task = Battle("3m", BattleSettings(sight_range=3))
    (_, default_steps), (_, short_sight_steps) = (
        run_rollout(t, make_focus_fire_policy(t)) for t in (task, short_sight_task)
    )
    assert (default_steps.state == short_sight_steps.state).all()
    assert (default_steps.reward == short_sight_steps.reward).all()
    assert default_steps.legal[:10, ..., FIRST_TARGET_ACTION:].any()
    assert not short_sight_steps.legal[:10, ..., FIRST_TARGET_ACTION:].any()


def test_invalid_actions_and_terminal_states_stay_finite(task):
    rng = np.random.default_rng(0)
    env_states, steps = run_rollout(
        task, lambda _: rng.integers(-3, 14, (ENV_COUNT, 3))
    )
    assert steps.terminated[-2].any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((env_states, steps)))
    assert steps.legal.any(-1).all()


def test_enemy_moves_to_goal_in_formation_and_stops(task):
    env_state = task.start(KEY)
    env_state = env_state._replace(
        x=env_state.x.at[:3].add(19), y=env_state.y.at[:3].add(8)
    )
    offsets = env_state.x[3:] - env_state.x[3:].mean()
    for _ in range(20):
        env_state, _ = task.step(env_state, [STOP] * 3, KEY)
    np.testing.assert_allclose(env_state.x[3:], 9 + offsets, atol=1e-3)
    assert float(env_state.y[3:].mean()) == pytest.approx(16, abs=1e-3)


def test_3m_spawns_match_four_recorded_permutations(task):
    env_states = task.batched(2000).start(jax.random.split(KEY, 2000))
    positions = np.stack([env_states.x, env_states.y]).T
    assert (positions[:, :3] == [(9, 15.3125), (9, 16), (9.6875, 16)]).all()
    recorded_positions = np.array(
        [(22.859, 15.314), (23.548, 16.002), (22.859, 16.002)]
    )
    errors = np.abs(positions[:, 3:, None] - recorded_positions).max(-1)
    assert errors.min(-1).max() < 2e-3
    permutations = collections.Counter(
        "".join("pqr"[position_index] for position_index in permutation)
        for permutation in errors.argmin(-1)
    )
    quarter = pytest.approx(500, abs=60)
    assert permutations == dict.fromkeys(["pqr", "qpr", "rpq", "rqp"], quarter)


def test_unbatched_env_matches_batched_env(task):
    vector_env, keys = task.batched(ENV_COUNT), jax.random.split(KEY, ENV_COUNT)
    env_states, env_state = vector_env.start(keys), task.start(keys[5])
    actions = jnp.tile(FIRST_TARGET_ACTION + jnp.arange(3)[None], (ENV_COUNT, 1))
    for _ in range(12):
        env_states, _ = vector_env.advance(env_states, actions, keys)
        env_state, _ = task.advance(env_state, actions[5], keys[5])
    states = np.asarray(vector_env.observe(env_states).state)
    np.testing.assert_allclose(task.observe(env_state).state, states[5], atol=1e-4)
    assert len(np.unique(states, axis=0)) == ENV_COUNT


def test_snapshots_of_any_batch_shape_rebuild_identical_views(task):
    vector_env = task.batched(ENV_COUNT)
    env_states, _ = vector_env.reset(KEY)
    for _ in range(10):
        env_states, step = vector_env.step(
            env_states, jnp.full((ENV_COUNT, 3), FIRST_TARGET_ACTION), KEY
        )
    snapshots = vector_env.snapshot(env_states)
    assert snapshots.nbytes < step.obs.nbytes / 3
    rebuilt = vector_env.rebuild_views(snapshots[:6].reshape(2, 3, -1))
    for actual, expected in zip(rebuilt, step[:4], strict=True):
        np.testing.assert_array_equal(actual.reshape(expected[:6].shape), expected[:6])


def test_restart_resets_only_masked_envs(task):
    vector_env, keys = task.batched(ENV_COUNT), jax.random.split(KEY, ENV_COUNT)
    env_states, _ = vector_env.advance(
        vector_env.start(keys), jnp.full((ENV_COUNT, 3), STOP), keys
    )
    restart_mask = np.arange(ENV_COUNT) % 2 == 0
    restarted = vector_env.restart(env_states, jnp.asarray(restart_mask), keys)
    assert restarted.step_count.tolist() == (~restart_mask).tolist()


def test_legacy_prng_keys_match_typed_keys(task):
    steps = []
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        _, first_step = task.reset(key)
        env_state, _ = task.load_state(first_step.state.tolist(), key)
        for _ in range(9):
            env_state, step = task.step(env_state, [FIRST_TARGET_ACTION] * 3, key)
        steps.append(step)
    assert (steps[0].state == steps[1].state).all()


def test_samples_are_uniform_and_uncorrelated_for_consecutive_seeds():
    samples = np.asarray(sample_uniform(jax.vmap(jax.random.key)(jnp.arange(4000)), 8))
    counts, _ = np.histogram(samples, 10, (0, 1))
    assert counts.tolist() == pytest.approx([3200] * 10, rel=0.06)
    correlations = np.corrcoef(np.concatenate([samples[:, 1:], samples[:, :-1]]))
    assert np.abs(correlations - np.eye(16)).max() < 0.06


def test_focus_fire_keeps_target_and_skips_invalid_targets():
    task = Battle("MMM2")
    script, env_state = task.get_scripts()["focus-fire"], task.start(KEY)
    play = jax.jit(script.select_actions)
    marauder, marine, dead, heal_target, medivac = 0, 2, 3, 4, 9
    # Enemies 0 and 1 are Marines, and 11 is the Medivac.
    env_state = env_state._replace(
        x=env_state.x.at[10].set(14).at[21].set(11),
        health=env_state.health.at[dead].set(0),
    )
    actions, carry = play(task.observe(env_state), script.reset(), KEY)
    assert actions[marauder] == FIRST_TARGET_ACTION
    assert actions[marine] == FIRST_TARGET_ACTION + 11
    assert actions[dead] == NO_OP
    assert actions[medivac] == STOP

    env_state = env_state._replace(
        x=env_state.x.at[11].set(11),
        health=env_state.health.at[heal_target].set(40).at[21].set(0),
    )
    actions, _ = play(task.observe(env_state), carry, KEY)
    assert actions[marauder] == FIRST_TARGET_ACTION
    assert actions[marine] == FIRST_TARGET_ACTION + 1
    assert actions[medivac] == FIRST_TARGET_ACTION + heal_target


@pytest.mark.parametrize(
    ("state", "message"),
    [(np.zeros(47), r"shape \(48,\)"), (np.full(48, np.nan), "finite")],
)
def test_load_state_rejects_wrong_shape_or_nan(task, state, message):
    with pytest.raises(UsageError, match=message):
        task.load_state(state, KEY)


def test_load_state_rejects_wrong_unit_type_order():
    task = Battle("2s3z")
    state = np.array(task.reset(KEY)[1].state)
    state[[5, 6]] = state[[6, 5]]
    with pytest.raises(
        UsageError, match="unit 0 of the state vector: expected stalker"
    ):
        task.load_state(state, KEY)


def test_unknown_map_error_suggests_close_match():
    with pytest.raises(UsageError, match="Did you mean 'MMM2'"):
        Battle("mmm22")


def test_maps_and_settings_load_without_jax():
    code = (
        "import sys; from halfsight.tasks.battle import maps, settings;"
        "maps.get_descriptions(); sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
