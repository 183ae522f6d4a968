"""The adapter reproduces JaxMARL's steps, given the same keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wrapped_jaxmarl as envs
from toys import KEY

import halfsight as hs
from halfsight.core.layout import ObservationField
from halfsight.core.task import MAX_EPISODE_STEPS
from halfsight.utils.trees import eval_shapes


@pytest.fixture(autouse=True)
def _allow_implicit_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def test_heterogeneous_observations_are_padded_and_timeout_truncates():
    task = hs.make_task("jaxmarl/MPE_simple_speaker_listener_v4", max_steps=2)
    env, step_task = task.env, jax.jit(task.step)
    (env_state, _), (_, expected_state) = task.reset(KEY), env.reset(KEY)
    for time in range(3):
        env_state, step = step_task(env_state, np.array([2, 4]), KEY)
        actions = {"speaker_0": np.int32(2), "listener_0": np.int32(4)}
        expected_obs, expected_state, rewards, dones, _ = env.step_env(
            KEY, expected_state, actions
        )
        np.testing.assert_allclose(
            step.obs[0], np.pad(expected_obs["speaker_0"], (0, 8)), atol=1e-6
        )
        np.testing.assert_allclose(step.obs[1], expected_obs["listener_0"], atol=1e-6)
        assert step.reward == pytest.approx(float(rewards["speaker_0"]))
        assert bool(step.truncated) == bool(dones["__all__"]) == (time == 2)
    assert not step.terminated
    assert step.legal.sum(1).tolist() == [3, 5]
    assert task.draw(env_state, env_state, np.zeros((2, 2), bool)).std() > 0


def test_smax_state_and_masks_match_jaxmarl_and_a_win_terminates():
    task = hs.make_task("smax/3m")
    env_state, step = jax.jit(task.reset)(KEY)
    expected_obs, expected_state = task.env.reset(KEY)
    np.testing.assert_allclose(step.obs[1], expected_obs["ally_1"], atol=1e-5)
    np.testing.assert_allclose(step.state, expected_obs["world_state"], atol=1e-5)
    np.testing.assert_array_equal(
        step.legal[2], task.env.get_avail_actions(expected_state)["ally_2"]
    )

    step_task, battle_state = jax.jit(task.step), env_state.inner.state
    for health, won in (([9, 0, 9, 0, 0, 0], True), ([0, 0, 0, 9, 9, 9], False)):
        inner = env_state.inner.replace(
            state=battle_state.replace(unit_health=np.float32(health))
        )
        _, step = step_task(env_state._replace(inner=inner), np.full(3, 4), KEY)
        assert (step.terminated, step.truncated, step.won) == (True, False, won)
        assert step.alive.tolist() == [value > 0 for value in health[:3]]
    with pytest.raises(hs.UsageError, match="Did you mean '2s3z'"):
        hs.make_task("smax/2s3x")


def run_episode(task, max_steps=30):
    """Return the stacked steps of one episode in which every action is 0."""

    def step(env_state, _):
        return task.step(env_state, jnp.zeros(task.spec.agents, int), KEY)

    steps = jax.jit(lambda: jax.lax.scan(step, task.start(KEY), length=max_steps)[1])()
    length = np.flatnonzero(steps.terminated | steps.truncated)[0] + 1
    return jax.tree.map(lambda values: np.asarray(values)[:length], steps)


def get_episode_end(steps):
    return len(steps.reward), "terminated" if steps.terminated[-1] else "truncated"


def make_wrapped_task(make_env, **methods):
    """Return a task whose environment is in a wrapper with these methods."""
    wrapper = type("Wrapper", (envs.JaxMARLWrapper,), methods)
    return hs.make_task(lambda: wrapper(make_env()))


def test_reward_wrapper_sets_the_return():
    def set_rewards_to_one(rewards, done):
        return dict.fromkeys(rewards, jnp.float32(1))

    task = hs.make_task(lambda: envs.RewardWrapper(envs.make_mpe(), set_rewards_to_one))
    assert run_episode(task).reward.sum() == 26


@pytest.mark.parametrize(
    ("options", "length"), [({}, 100), ({"num_inner_steps": 150}, 1500)]
)
def test_coin_game_is_truncated_at_its_configured_length(options, length):
    task = hs.make_task("jaxmarl/coin_game", **options)
    assert (task.spec.limit, task.has_limit) == (length, True)
    assert get_episode_end(run_episode(task, length)) == (length, "truncated")


def test_wrapped_switch_riddle_terminates_at_its_deadline():
    task = hs.make_task(lambda: envs.LogWrapper(envs.jaxmarl.make("switch_riddle")))
    assert get_episode_end(run_episode(task)) == (6, "terminated")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3, "terminated")),
        ({"length": 1200}, (1200, "terminated")),
        ({"step_limit": 2}, (2, "truncated")),
        ({"step_limit": 3}, (3, "truncated")),
        ({"step_limit": 4}, (3, "terminated")),
    ],
)
def test_custom_environment_has_only_the_limit_that_the_user_sets(options, expected):
    task = hs.make_task(envs.CounterEnv, **options)
    steps = run_episode(task, 1200)
    assert task.has_limit == ("step_limit" in options)
    assert task.spec.limit == options.get("step_limit", MAX_EPISODE_STEPS)
    assert get_episode_end(steps) == expected
    assert (steps.obs[-1, 0, 0], steps.reward[-1]) == (expected[0], 2)


def test_subclass_that_overrides_step_is_stepped_and_keeps_its_final_observation():
    class DoubledObsEnv(envs.CounterEnv):
        def step(self, key, state, actions):
            obs, *results = super().step(key, state, actions)
            return jax.tree.map(lambda values: 2 * values, obs), *results

    steps = run_episode(hs.make_task(DoubledObsEnv, step_limit=3))
    assert (steps.obs[:, 0, 0].tolist(), steps.truncated[-1]) == ([2, 4, 6], True)


def test_wrapper_that_resets_by_itself_is_never_bootstrapped():
    def make_env():
        return envs.TimeLimitWrapper(envs.make_mpe())

    assert not hs.make_task(make_env).has_limit
    steps = run_episode(hs.make_task(make_env, step_limit=2))
    assert get_episode_end(steps) == (2, "terminated")


@pytest.mark.parametrize("inner_method", ["step_env", "step"])
def test_wrapper_that_defines_only_step_env_applies(inner_method):
    def step_env(self, key, state, actions):
        step = getattr(self._env, inner_method)
        obs, state, rewards, *results = step(key, state, actions)
        return obs, state, dict.fromkeys(rewards, 5.0), *results

    steps = run_episode(make_wrapped_task(lambda: envs.make_mpe(1), step_env=step_env))
    assert (steps.reward.tolist(), steps.truncated[-1]) == ([5, 5], True)


def test_smax_reward_changes_keep_the_checkpoint_fields_of_plain_smax():
    class ShapedRewardSmax(type(envs.make_smax())):
        def step_env(self, key, state, actions):
            obs, state, rewards, *results = super().step_env(key, state, actions)
            return obs, state, dict.fromkeys(rewards, 5.0), *results

    def make_wrapped_smax():
        return envs.RewardWrapper(envs.make_smax(), lambda rewards, done: rewards)

    expected = jax.tree.structure(eval_shapes(hs.make_task(envs.make_smax).start))
    for factory in (lambda: ShapedRewardSmax(**envs.SMAX_SIZES), make_wrapped_smax):
        assert jax.tree.structure(eval_shapes(hs.make_task(factory).start)) == expected


def test_smax_win_and_deaths_are_read_before_the_log_wrapper_resets():
    task = hs.make_task(envs.make_logged_smax)
    env_state, step_task = jax.jit(task.start)(KEY), jax.jit(task.step)
    smax = env_state.inner.env_state
    for health, won in (([9, 0, 0, 0], True), ([0, 0, 9, 9], False)):
        battle_state = smax.state.replace(unit_health=np.float32(health))
        inner = env_state.inner.replace(env_state=smax.replace(state=battle_state))
        _, step = step_task(env_state._replace(inner=inner), np.full(2, 4), KEY)
        assert (step.terminated, step.truncated, step.won) == (True, False, won)
        assert step.alive.tolist() == [won, False]
        assert (step.reward >= 1) == won


def test_optional_methods_come_from_the_outermost_layer_that_defines_them():
    class InnerEnv(envs.CounterEnv):
        def oracle_route(self, obs):
            return jnp.array([1, 0])

        def intrinsic_reward(self, obs, medium):
            return jnp.zeros(2)

        def get_world_state(self, count):
            return jnp.full(3, count + 7)

        def get_avail_actions(self, count):
            return dict.fromkeys(self.agents, jnp.array([count, 1]))

    task = make_wrapped_task(
        lambda: envs.LogWrapper(InnerEnv()),
        intrinsic_reward=lambda self, obs, medium: np.sum(obs + medium, axis=1),
    )
    view = task.observe(task.start(KEY))
    assert view.state.tolist() == [7, 7, 7]
    assert view.legal.tolist() == [[False, True]] * 2
    assert task.oracle_route(view.obs).tolist() == [1, 0]
    assert task.intrinsic_reward(view, jnp.ones((2, 5))).tolist() == [5, 7]


def test_mask_that_does_not_match_a_wrappers_action_space_is_rejected():
    with pytest.raises(hs.UsageError, match=r"ally_0 has 7 entries, .* has 3"):
        make_wrapped_task(
            envs.make_smax, action_space=lambda self, agent: envs.spaces.Discrete(3)
        )


def test_observation_layout_lists_each_agents_fields_in_flattening_order():
    task = hs.make_task(envs.CounterEnv)
    assert task.observation_layout == {
        "left": (ObservationField("", (1,)),),
        "right": (ObservationField("count", ()), ObservationField("map", (2, 2))),
    }
    assert task.reset(KEY)[1].obs[1].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("name", "teams"),
    [
        ("MPE_simple_tag_v3", "adversary_0, adversary_1, adversary_2 against agent_0"),
        ("MPE_simple_push_v3", "adversary_0 against agent_0"),
    ],
)
def test_notes_name_the_teams_of_a_competitive_environment(name, teams):
    [note] = hs.make_task(f"jaxmarl/{name}").setup_warnings
    assert f"opposed: {teams}." in note


def test_notes_name_agents_whose_rewards_a_wrapper_opposes():
    def make_env(sign):
        def transform(rewards, done):
            return {"0": rewards["0"], "1": sign * rewards["0"]}

        return envs.RewardWrapper(envs.jaxmarl.make("coin_game"), transform)

    assert "opposed: 0 against 1." in hs.make_task(make_env, sign=-1).setup_warnings[0]
    assert hs.make_task(make_env, sign=1).setup_warnings == ()


@pytest.mark.filterwarnings("ignore:OvercookedV2 is now released")
def test_overcooked_layout_is_selected_by_name():
    task = hs.make_task("jaxmarl/overcooked", layout="asymm_advantages")
    _, step = jax.eval_shape(task.step, eval_shapes(task.start), np.zeros(2, int), KEY)
    assert step.obs.shape == (2, 9 * 5 * 26)
    with pytest.raises(hs.UsageError, match="Did you mean 'asymm_advantages'"):
        hs.make_task("jaxmarl/overcooked", layout="asym_advantages")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("storm_2p", "InTheGrid_2p is not supported: its observations must be a dict"),
        ("LearnedPolicyEnemySMAX", "needs the enemy's policy and params"),
        ("JaxRobotarium_rware", "cannot make JaxRobotarium_rware: .* jaxrobotarium"),
    ],
)
def test_unsupported_environment_is_rejected_with_its_name(name, message):
    with pytest.raises(hs.UsageError, match=message):
        hs.make_task(f"jaxmarl/{name}")


def test_log_wrapped_environment_passes_check():
    name = f"jaxmarl/{envs.__file__}:make_logged_mpe"
    properties = hs.check(name, episodes=1).properties
    assert properties["episode lengths"].endswith(
        "at most 3; 0 terminated, 1 truncated"
    )
