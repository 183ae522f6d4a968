"""The fields, grids and entities that adapters derive from an environment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wrapped_jaxmarl as envs
from gymnasium import spaces
from python_envs import ScriptedEnv, TupleEnv, make_box
from toys import KEY

import halfsight as hs


def make_task(observation_spaces, observations=None, options=None, **overrides):
    """Return a task whose agents observe `observations`, or samples of their spaces."""
    if not isinstance(observation_spaces, dict):
        observation_spaces = dict.fromkeys("ab", observation_spaces)
    observations = observations or {
        a: x.sample() for a, x in observation_spaces.items()
    }
    overrides = {
        "possible_agents": tuple(observation_spaces),
        "observation_space": observation_spaces.get,
        "get_obs": observations.get,
        "action_space": lambda agent: spaces.Discrete(5),
    } | overrides
    return hs.make_task(lambda: ScriptedEnv(**overrides), **(options or {}))


def make_image(*shape, dtype=np.float32):
    return spaces.Box(0, 255, shape, dtype)


@pytest.mark.parametrize(
    ("shape", "grid_axes", "expected"),
    [
        ((4, 5), "chw", (4, 5, 1, False)),
        ((7, 7, 3), "auto", (7, 7, 3, False)),
        ((3, 3, 8), "auto", (3, 3, 8, False)),
        ((3, 7, 7), "auto", (7, 7, 3, True)),
        ((20, 16, 3), "auto", (20, 16, 3, False)),
        ((4, 16, 20), "auto", (16, 20, 4, True)),
        ((4, 5, 26), "hwc", (4, 5, 26, False)),
        ((3, 3, 8), "chw", (3, 8, 3, True)),
    ],
)
def test_channel_axis_follows_the_documented_rule(shape, grid_axes, expected):
    task = make_task(make_image(*shape), options={"grid_axes": grid_axes})
    assert task.spec.grids == (hs.Grid(0, *expected),)


@pytest.mark.parametrize("shape", [(4, 5, 26), (3, 3, 3)])
def test_ambiguous_channel_axis_gives_a_warning_and_no_grid(shape):
    task = make_task(make_image(*shape))
    assert task.spec.grids == ()
    assert any("set --task.grid-axes" in warning for warning in task.setup_warnings)


def test_arrays_that_are_not_one_grid_for_all_agents_are_vectors():
    assert make_task({"a": make_image(2, 3), "b": make_image(3, 2)}).spec.grids == ()
    assert make_task(spaces.MultiDiscrete([[2, 2], [2, 2]])).spec.grids == ()


@pytest.mark.parametrize(
    ("value", "is_uint8"), [(255, True), (0.5, False), (-1, False)]
)
def test_grid_is_uint8_only_if_its_values_fit_its_space(value, is_uint8):
    observations = dict.fromkeys("ab", np.full((2, 2), value))
    task = make_task(make_image(2, 2, dtype=np.uint8), observations)
    assert task.spec.grids == (hs.Grid(0, 2, 2, is_uint8=is_uint8),)


def test_later_value_that_uint8_cannot_represent_is_an_error():
    image = np.ones((2, 2))
    task = make_task(make_image(2, 2, dtype=np.uint8), dict.fromkeys("ab", image))
    image[0, 0] = 256
    with pytest.raises(hs.UsageError, match="not an integer from 0 to 255"):
        task.reset(KEY)


UNEQUAL_SPACES = {
    "a": spaces.Dict({"goal": make_box(1), "map": make_image(2, 2, dtype=np.uint8)}),
    "b": spaces.Dict(
        {"fuel": spaces.Discrete(2), "goal": make_box(2), "map": make_image(1, 2)}
    ),
}
UNEQUAL_OBS = {
    "a": {"goal": np.array([1.0]), "map": np.array([[2, 3], [4, 5]])},
    "b": {"fuel": 1, "goal": np.array([6.0, 7.0]), "map": np.array([[8, 9]])},
}
CONCATENATED_ROWS = [[1, 2, 3, 4, 5, 0], [0, 1, 6, 7, 8, 9]]


def test_fields_of_unequal_dicts_have_one_position():
    task = make_task(UNEQUAL_SPACES, UNEQUAL_OBS)
    rows = [[1, 0, 2, 3, 4, 5, 0, 0, 0, 0], [6, 7, 0, 0, 0, 0, 0, 1, 8, 9]]
    step = task.reset(KEY)[1]
    assert (step.obs.tolist(), step.state.tolist()) == (rows, rows[0] + rows[1])
    assert task.spec.grids == (hs.Grid(2, 2, 2, is_uint8=True), hs.Grid(8, 1, 2))
    assert task.has_joined_state


def test_fields_are_concatenated_on_request_or_for_a_policy_trained_so():
    task = make_task(UNEQUAL_SPACES, UNEQUAL_OBS, {"align_fields": False})
    assert task.reset(KEY)[1].obs.tolist() == CONCATENATED_ROWS
    aligned_task = make_task(UNEQUAL_SPACES, UNEQUAL_OBS)
    aligned_task.adopt_inputs(task.spec)
    assert aligned_task.reset(KEY)[1].obs.tolist() == CONCATENATED_ROWS
    assert aligned_task.spec == task.spec


ENTITY_SPACE = spaces.Dict(
    {"allies": make_box(5), "enemies": make_image(3, 2), "map": make_image(2, 2)}
)


def test_check_shows_fields_entities_and_grids():
    declaration = [
        {"field": "enemies", "first_action": 2},
        {"field": "allies", "start": 1, "count": 2, "size": 2},
    ]
    task = make_task(ENTITY_SPACE, observation_entities=declaration)
    assert task.spec.sets == ((1, 2, 2), (5, 3, 2))
    assert task.spec.targets == ((2, 5, 3, 2),)
    properties = hs.check(task, episodes=1).properties
    assert properties["fields"] == "allies 0:5, enemies 5:11, map 11:15"
    assert properties["entities"].splitlines() == [
        "2 of size 2 at features 1:5",
        "3 of size 2 at features 5:11, targeted by actions 2:5",
    ]
    assert properties["grids"] == "2 x 2 cells of 1 channel at features 11:15"


def test_gymnasium_environment_declares_entities_by_index():
    env_class = type("Env", (TupleEnv,), {})
    env_class.observation_entities = [{"start": 1, "count": 2, "size": 1}]
    assert hs.make_task(env_class, step_limit=2).spec.sets == ((1, 2, 1),)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"field": "enemies"}, "must be a list of dicts"),
        (
            [{"field": "enemy"}],
            r"\[0\]: Unknown field 'enemy'.\nChoices: allies, enemies, map",
        ),
        ([{"field": "enemies", "cont": 2}], "Unknown key 'cont'. Did you mean 'count'"),
        ([{"field": "enemies", "count": 0}], "count must be an integer of at least 1"),
        ([{"field": "allies"}], r"count and size are required, as the shape \(5,\)"),
        ([{"field": "enemies", "start": 1}], "exceed the 6 features of enemies"),
        ([{"field": "enemies", "first_action": 3}], "exceed the 5 actions"),
        (
            [{"field": "enemies"}, {"count": 3, "size": 2}],
            r"\[1\]: The features 0:6 overlap those of entry 0",
        ),
    ],
)
def test_invalid_entity_declaration_is_rejected(declaration, message):
    with pytest.raises(hs.UsageError, match=message):
        make_task(ENTITY_SPACE, observation_entities=declaration)


def test_entities_need_one_position_and_targets_need_discrete_actions():
    declaration = [{"field": "map", "first_action": 0}]
    with pytest.raises(hs.UsageError, match="'map' must have one position"):
        make_task(UNEQUAL_SPACES, observation_entities=declaration)
    with pytest.raises(hs.UsageError, match="first_action needs discrete actions"):
        make_task(
            ENTITY_SPACE,
            observation_entities=declaration,
            action_space=lambda agent: make_box(2),
        )


class UnequalJaxEnv(envs.CounterEnv):
    observation_entities = ({"field": "units", "first_action": 0},)

    def get_obs(self, count):
        units = jnp.array([[3.0], [4.0]])
        image = jnp.array([[[1, 2]]], jnp.uint8)
        return {"left": {"units": units}, "right": {"image": image, "units": -units}}


def test_jaxmarl_fields_are_aligned_with_grids_and_declared_entities():
    task = hs.make_task(lambda: envs.LogWrapper(UnequalJaxEnv()))
    assert task.reset(KEY)[1].obs.tolist() == [[3, 4, 0, 0], [-3, -4, 1, 2]]
    assert task.spec.grids == (hs.Grid(2, 1, 1, 2, is_uint8=True),)
    assert (task.spec.sets, task.spec.targets) == (((0, 2, 1),), ((0, 0, 2, 1),))


def test_smax_sets_hold_the_units_that_the_targeting_actions_damage():
    task = hs.make_task(
        "jaxmarl/HeuristicEnemySMAX", **envs.SMAX_SIZES | {"num_enemies": 3}
    )
    # A unit has 7 features and 6 type bits. Actions 0 to 4 move or stop.
    assert task.spec.sets == ((0, 1, 13), (13, 3, 13))
    assert task.spec.targets == ((5, 13, 3, 13),)

    @jax.jit
    def attack_last_enemy():
        env_state = task.start(KEY)
        battle = env_state.inner.state.replace(
            unit_positions=jnp.array([[9.0, 9], [9, 8], [11, 9], [11, 10], [11, 11]]),
            unit_health=45 * jnp.array([1.0, 0.8, 0.6, 0.5, 0.4]),
        )
        env_state = env_state._replace(inner=env_state.inner.replace(state=battle))
        next_state, _ = task.advance(env_state, jnp.array([5 + 2, 4]), KEY)
        return task.observe(env_state).obs[0], task.observe(next_state).obs[0]

    before, after = (np.asarray(obs)[:52].reshape(4, 13) for obs in attack_last_enemy())
    # Health, then the offset over a marine's sight range of 9.
    expected = [[0.8, 0, -1], [0.6, 2, 0], [0.5, 2, 1], [0.4, 2, 2]]
    np.testing.assert_allclose(before[:, :3] * [1, 9, 9], expected, atol=1e-5)
    assert (after[1:, 0] < before[1:, 0]).tolist() == [False, False, True]


def test_smax_declares_no_entities_under_an_observation_wrapper():
    assert hs.make_task(lambda: envs.ClockWrapper(envs.make_smax())).spec.sets == ()
