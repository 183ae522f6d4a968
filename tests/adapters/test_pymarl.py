"""PyMARL environments, and fakes of the wrappers of SMACv2 and EPyMARL."""

import pytest
from adapters.episode_helpers import get_episode_end, run_episode
from adapters.fake_smac import EPISODE_LIMIT, StarCraft2Env
from toys import KEY

import halfsight as hs
from halfsight.tasks.vector.subprocess_env import derive_seed


class OneStepEnv:
    def __init__(self, info=None):
        self.info = info or {}

    def get_env_info(self):
        return {"n_agents": 1, "obs_shape": 1, "n_actions": 2, "episode_limit": 3}

    def reset(self, seed=None):
        self.seed = seed

    def step(self, actions):
        return 1.0, True, self.info

    def get_obs(self):
        return [[1.0]]

    def get_state(self):
        return [self.seed % 1000, 7]

    def get_avail_actions(self):
        return [[1, 1]]


class CapabilityWrapper:
    """Takes only keyword arguments and forwards every attribute, as SMACv2's does."""

    def __init__(self, **kwargs):
        self.kwargs, self.env = kwargs, StarCraft2Env(**kwargs)

    def __getattr__(self, name):
        return getattr(self.env, name)


class EpymarlWrapper:
    """Returns five values, forwards few methods, and passes an argument to a getter."""

    def __init__(self, map_name, seed, **kwargs):
        self.env = StarCraft2Env(map_name=map_name, seed=seed, **kwargs)
        for name in ("get_env_info", "get_obs", "get_state", "get_avail_actions"):
            setattr(self, name, getattr(self.env, name))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()[0], {}

    def step(self, actions):
        reward, is_done, info = self.env.step(actions)
        is_timeout = info.get("episode_limit", False)
        return self.get_obs(), reward, is_done and not is_timeout, is_timeout, info


def make_epymarl_v2(map_name, seed, **kwargs):
    """EPyMARL's SMACv2 wrapper accepts keyword arguments, and does not use them."""
    return EpymarlWrapper(map_name, seed)


@pytest.mark.parametrize("key", ["won", "battle_won", "is_success"])
@pytest.mark.parametrize("value", [False, True])
def test_each_documented_key_reports_a_win(key, value):
    assert run_episode(hs.make_task(OneStepEnv, info={key: value})).won[-1] == value


def test_environment_without_a_win_key_has_no_win_rate():
    assert not hs.make_task(OneStepEnv).can_win


def test_state_is_used_when_its_shape_is_not_declared_and_reset_gets_the_seed():
    state = hs.make_task(OneStepEnv).reset(KEY)[1].state
    assert state.tolist() == [int(derive_seed(KEY)) % 1000, 7]


def test_keyword_arguments_factory_gets_seed_and_continuing_episode():
    task = hs.make_task(f"pymarl/{__file__}:CapabilityWrapper")
    assert get_episode_end(run_episode(task)) == (EPISODE_LIMIT, False, True)
    expected = {"seed": int(derive_seed(KEY)), "continuing_episode": True}
    assert task.runner.adapter.env.kwargs == expected


def test_rejected_adapter_defaults_are_dropped_but_user_options_are_not():
    def make_env(**kwargs):
        return OneStepEnv(**kwargs)

    assert run_episode(hs.make_task(make_env, info={"won": True})).won[-1]
    with pytest.raises(hs.UsageError, match="no option 'seed'"):
        hs.make_task(f"pymarl/{__file__}:OneStepEnv", seed=3)


@pytest.mark.parametrize("factory", ["EpymarlWrapper", "make_epymarl_v2"])
def test_epymarl_wrapper_runs_and_its_timeout_is_a_truncation(factory):
    task = hs.make_task(f"pymarl/{__file__}:{factory}", map_name="3m")
    for _ in range(2):
        assert get_episode_end(run_episode(task)) == (EPISODE_LIMIT, False, True)
    assert task.runner.adapter.env.env.games_started == 1


def test_lost_connection_within_a_wrapper_is_a_truncation():
    task = hs.make_task(
        f"pymarl/{__file__}:EpymarlWrapper", map_name="3m", disconnect_at=2
    )
    assert get_episode_end(run_episode(task)) == (2, False, True)
