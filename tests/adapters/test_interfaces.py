"""How each adapter translates an environment's spaces, steps and errors."""

import functools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from adapters.episode_helpers import get_episode_end, run_episode
from gymnasium import spaces
from python_envs import (
    ENV_FILE,
    ChangingAgentsEnv,
    HeterogeneousEnv,
    ScriptedEnv,
    TupleEnv,
    make_box,
)
from toys import KEY

import halfsight as hs
from halfsight.cli.main import main


def make_factory(**overrides):
    return functools.partial(ScriptedEnv, **overrides)


def get_task_name(factory):
    return f"pettingzoo/{factory.__module__}:{factory.__name__}"


def test_agents_keep_their_indices_when_others_leave_or_join():
    # The environment asserts that exactly the present agents are sent actions.
    steps = run_episode(hs.make_task(ChangingAgentsEnv, terminates=True))
    assert steps.obs[:, :, 1].tolist() == [[1, 2, 0], [1, 2, 3], *[[1, 0, 3]] * 3]
    assert steps.alive[2].tolist() == [True, False, True]
    assert steps.legal[2, 1].tolist() == [True, False]
    assert steps.reward.tolist() == pytest.approx([0, 0, 0, 0, 2 * 5 / 3])
    assert steps.terminated.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -25), ("sum", -75)])
def test_team_reward_is_reduced_and_truncation_keeps_final_obs(reduction, expected):
    steps = run_episode(hs.make_task(ScriptedEnv, length=25, team_reward=reduction))
    assert steps.reward.sum() == expected
    assert get_episode_end(steps) == (25, False, True)
    assert steps.obs[-1, :, 0].tolist() == [25] * 3


def test_unequal_spaces_are_padded_and_missing_state_is_concatenated_obs():
    task = hs.make_task(HeterogeneousEnv)
    step = task.reset(KEY)[1]
    assert step.legal.astype(int).tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert step.obs.shape == (2, 11)
    assert (step.obs[0, :3].sum(), step.obs[0, 3:].any()) == (1, False)
    np.testing.assert_array_equal(step.state, step.obs.ravel())
    assert "no state()" in task.setup_warnings[0]


DICT_SPACE = spaces.Dict(cell=spaces.Discrete(3), speed=make_box(1))
MASKED_SPACE = spaces.Dict(observation=DICT_SPACE, action_mask=spaces.MultiBinary(2))
DICT_OBS = {"speed": np.array([0.5]), "cell": 1}


@pytest.mark.parametrize(
    ("space", "obs", "info"),
    [
        (MASKED_SPACE, {"observation": DICT_OBS, "action_mask": np.array([0, 1])}, {}),
        (make_box(4), {"observation": [0, 1, 0, 0.5], "action_mask": [0, 1]}, {}),
        (DICT_SPACE, DICT_OBS, {"action_mask": [0, 1]}),
    ],
)
def test_dicts_are_flattened_and_mask_is_read_from_obs_or_info(space, obs, info):
    factory = make_factory(
        observation_space=lambda _: space,
        get_obs=lambda _: obs,
        get_info=lambda _: info,
        state=lambda: {"x": np.ones((2, 2)), "y": 7},
    )
    steps = run_episode(hs.make_task(factory))
    assert (steps.obs == [0, 1, 0, 0.5]).all()
    assert (steps.legal == [False, True]).all()
    assert (steps.state == [1, 1, 1, 1, 7]).all()


def test_continuous_actions_are_within_each_agents_bounds():
    boxes = {
        "a": spaces.Box(np.float32([0, -2]), np.float32([1, 6])),
        "b": spaces.Box(0.1, 0.7, (1, 1), np.float64),
        "c": spaces.Box(np.float32([-np.inf, 3]), np.inf),
    }
    task = hs.make_task(make_factory(action_space=boxes.get), action_limit=4)
    assert task.spec.bounds == (
        ((0, 1), (-2, 6)),
        ((0.1, 0.7), (0, 0)),
        ((-4, 4), (3, 7)),
    )
    for bound in task.spec.box:
        run_episode(task, bound, max_steps=1)
        actions = task.runner.adapter.env.action_history[-1]
        assert all(boxes[agent].contains(action) for agent, action in actions.items())
    assert actions["a"].tolist() == [1, 6]


def test_tuple_spaces_are_per_agent_and_step_limit_truncates():
    steps = run_episode(hs.make_task(TupleEnv, step_limit=2, team_reward="sum"), [1, 0])
    assert steps.obs[:2].tolist() == [[[1, 0, 0], [0, 0, 1]], [[-1, 0, 0], [1, 0, 0]]]
    assert steps.legal[0].astype(int).tolist() == [[0, 1, 0], [1, 0, 1]]
    assert steps.reward.tolist() == [0, 4, 4]
    assert steps.truncated.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("gym/Foraging-8x8-2p-1f-v3", {"max_episode_steps": 7}, (2, 9, 6)),
        ("gym/lbforaging:Foraging-8x8-2p-1f-v3", {}, (2, 9, 6)),
        ("gym/rware-tiny-2ag-v2", {"max_steps": 7}, (2, 71, 5)),
        ("pettingzoo/mpe2.simple_spread_v4:env", {"N": 2, "max_cycles": 7}, (2, 12, 5)),
    ],
)
def test_step_limits_of_installed_packages_are_truncations(name, options, sizes):
    task = hs.make_task(name, **options)
    assert (task.spec.agents, task.spec.obs_size, task.spec.actions) == sizes
    assert get_episode_end(run_episode(task)) == (7 if options else 50, False, True)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (
            make_factory(action_space=lambda _: spaces.MultiDiscrete([2, 2])),
            "of a is a MultiDiscrete",
        ),
        (
            make_factory(action_space={"a": make_box(1), "b": spaces.Discrete(2)}.get),
            "all Discrete or all Box",
        ),
        (
            make_factory(observation_space=lambda _: spaces.Dict(log=spaces.Text(3))),
            "a, in field log, is a Text",
        ),
        (
            make_factory(get_obs=lambda agent: np.ones(2 + (agent == "b"))),
            r"of b has shape \(3,\)",
        ),
        (
            make_factory(get_obs=lambda a: np.array([1, np.nan if a == "c" else 1])),
            "of c contains a NaN",
        ),
        (
            make_factory(
                observation_space=lambda _: DICT_SPACE, get_obs=lambda _: {"cell": 1}
            ),
            "has no field speed",
        ),
        (
            make_factory(
                observation_space=lambda _: DICT_SPACE,
                get_obs=lambda _: DICT_OBS | {"cell": -1},
            ),
            "field cell, is -1",
        ),
        (
            make_factory(get_info=lambda _: {"action_mask": [1]}),
            "action_mask of a has 1 entries",
        ),
        (
            make_factory(get_info=lambda agent: {"action_mask": [agent != "b", 0]}),
            "action_mask of b allows no action",
        ),
        (make_factory(get_reward={"a": 1, "b": None}.get), "reward of b is None"),
        (
            make_factory(reset=lambda seed: {}),
            r"reset\(\) must return \(observations, infos\)",
        ),
        (
            make_factory(list_present_agents=lambda: ["a", "z"], get_obs=str),
            "z is in `agents`, but not in `possible",
        ),
    ],
)
def test_check_error_names_the_agent_and_the_field(factory, message):
    with pytest.raises(hs.UsageError, match=message):
        hs.check(factory, episodes=1)


def test_check_prints_properties_and_parses_command_line_options(capsys):
    task = f"pettingzoo/{ENV_FILE}:{ScriptedEnv.__name__}"
    options = "--task.length 6 --task.step-reward=0.5 --task.Team-Reward SUM"
    assert main(["check", task, *options.split()]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for expected in (
        "agents 3: a, b, c",
        "6 to 6 steps",
        "random return 9 ",
        "the sum of",
        "elp, elp-plus, elp-ppo, iql",
        "maddpg-m (with --method.intrinsic false)",
    ):
        assert expected in output


def test_check_warns_of_out_of_bounds_obs_and_an_ignored_seed():
    factory = make_factory(get_obs=lambda _: -1 - np.random.default_rng().random(2))
    warnings = " ".join(hs.check(factory, episodes=1).warnings)
    assert "of b is outside the bounds" in warnings
    assert "ignore its seed" in warnings


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check gym/CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("check gym/CartPole-v1 --task.gravity 3", "no option 'gravity'"),
        ("check gym/CartPole-v1 --task.render-mode none", "cannot record"),
        ("check pettingzoo/env.py", "not of the form pettingzoo/SOURCE:FACTORY"),
        ("check pettingzoo/absent.py:make", "There is no file"),
        (f"check {get_task_name(TupleEnv)}", "no `possible_agents`"),
        (f"check {get_task_name(make_box)}", "missing 1 required"),
        ("check smac/3m", "Install SMAC from its repository"),
    ],
)
def test_invalid_task_name_or_option_is_a_usage_error(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "task", "extra"),
    [
        ("pettingzoo", get_task_name(ScriptedEnv), "pettingzoo"),
        ("gymnasium", "gym/CartPole-v1", "gym"),
        ("jaxmarl", "smax/3m", "jaxmarl"),
    ],
)
def test_missing_package_error_names_the_extra(package, task, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(hs.UsageError, match=rf'pip install "halfsight\[{extra}\]"'):
        hs.make_task(task)


@pytest.fixture
def _install_fake_smac(tmp_path, monkeypatch):
    (tmp_path / "smac").mkdir()
    shutil.copy(Path(__file__).with_name("fake_smac.py"), tmp_path / "smac/env.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    del sys.modules["smac"], sys.modules["smac.env"]


@pytest.mark.usefixtures("_install_fake_smac")
class TestSmac:
    def test_timeout_is_a_truncation_and_dead_agents_have_only_the_noop(self):
        steps = run_episode(hs.make_task("smac/3m", difficulty=5))
        assert (*get_episode_end(steps), steps.won[-1]) == (5, False, True, False)
        assert steps.alive[:, 1].tolist() == [True] * 2 + [False] * 4
        assert steps.legal[2, 1].tolist() == [True, False, False]

    @pytest.mark.parametrize("steps_before_reset", [0, 1])
    def test_early_second_reset_does_not_rescale_rewards(self, steps_before_reset):
        task = hs.make_task("smac/3m")
        run_episode(task, max_steps=steps_before_reset)
        env_state, _ = task.reset(KEY)
        for actions in ([1, 1], [1, 1], [2, 0]):
            env_state, step = task.step(env_state, actions, KEY)
        assert (step.reward, step.won, step.terminated) == (20, True, True)

    def test_lost_connection_is_a_truncation(self):
        task = hs.make_task("smac/3m", disconnect_at=2)
        steps = run_episode(task)
        assert (*get_episode_end(steps), len(steps.won)) == (2, False, True, 3)
        task.reset(KEY)
        assert task.runner.adapter.env.max_reward == 1

    def test_evaluation_runs_in_workers_and_unknown_map_is_rejected(self):
        scores = hs.evaluate("random", "smac/3m", episodes=40)
        assert 0.2 < scores["win_rate"] < 0.8
        assert scores["return"] == pytest.approx(20 * scores["win_rate"])
        with pytest.raises(hs.UsageError, match="Unknown map '3n'"):
            hs.make_task("smac/3n")
