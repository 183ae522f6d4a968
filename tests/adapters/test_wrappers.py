"""Optional methods come from the outermost layer that defines them."""

import gymnasium
import jax
import numpy as np
import pytest
from adapters.episode_helpers import get_episode_end, run_episode
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper
from python_envs import ScriptedEnv, TupleEnv, make_box
from toys import KEY

import halfsight as hs
from halfsight.tasks.vector.subprocess_env import derive_seed


class StatelessEnv(ScriptedEnv, ParallelEnv):
    """Inherits PettingZoo's default state(), and has no `metadata`."""


class ForwardingWrapper(BaseParallelWrapper):
    def state(self):
        return self.env.state()


class ZeroObsWrapper(BaseParallelWrapper):
    def reset(self, seed=None, options=None):
        observations, infos = self.env.reset(seed=seed)
        return {agent: 0 * obs for agent, obs in observations.items()}, infos


class PymarlWrapper:
    """Forwards only the required methods, to `env` or else to a one-step game."""

    def __init__(self, env=None):
        self.env = env

    def get_env_info(self):
        return {"n_agents": 2, "obs_shape": 3, "n_actions": 2}

    def reset(self):
        pass

    def step(self, actions):
        return 0.0, True, {}

    def get_obs(self):
        return np.ones((2, 3))

    def get_avail_actions(self):
        return np.ones((2, 2))


def add_members(env, value):
    vars(env).update(
        state=lambda: [value],
        get_state=lambda: [value],
        render=lambda: f"frame {value}",
        oracle_route=lambda obs: obs[:, 0] * 0 + value,
        intrinsic_reward=lambda obs, medium: obs[:, 0] * 0 + medium.shape[1],
        medium_slots=value,
    )
    return env


@pytest.mark.parametrize(
    ("make_inner", "wrap"),
    [
        (StatelessEnv, BaseParallelWrapper),
        (TupleEnv, gymnasium.Wrapper),
        (PymarlWrapper,) * 2,
    ],
)
def test_optional_members_of_a_middle_layer_override_the_innermost(make_inner, wrap):
    task = hs.make_task(
        lambda: wrap(wrap(add_members(wrap(add_members(make_inner(), 1)), 2))),
        step_limit=2,
    )
    env_state, step = task.reset(KEY)
    assert step.state.tolist() == [2]
    assert task.draw(env_state, env_state, np.zeros(0)) == "frame 2"
    assert set(task.oracle_route(step.obs).tolist()) == {2}
    medium_widths = task.intrinsic_reward(step, step.obs)
    assert set(medium_widths.tolist()) == {2 * task.spec.obs_size}


def test_state_follows_an_inner_environment_that_is_replaced_on_reset():
    class RecreatingWrapper(BaseParallelWrapper):
        def reset(self, seed=None, options=None):
            self.env = StatelessEnv(state=lambda: [seed % 1000])
            return self.env.reset()

    task = hs.make_task(lambda: RecreatingWrapper(StatelessEnv()))
    keys = [KEY, jax.random.key(5)]
    actual = [task.reset(key)[1].state.item() for key in keys]
    assert actual == [int(derive_seed(key)) % 1000 for key in keys]


@pytest.mark.parametrize(
    "make_env",
    [
        simple_spread_v4.parallel_env,
        simple_speaker_listener_v4.parallel_env,
        lambda: ZeroObsWrapper(simple_spread_v4.parallel_env()),
    ],
)
def test_mpe_state_equals_that_of_the_outermost_object(make_env):
    env = make_env()
    env.reset(seed=int(derive_seed(KEY)))
    np.testing.assert_array_equal(
        hs.make_task(make_env).reset(KEY)[1].state, env.state()
    )


@pytest.mark.parametrize("wrap", [lambda x: x, BaseParallelWrapper, ForwardingWrapper])
@pytest.mark.parametrize("members", [{}, {"state": {"a": 0}}])
def test_missing_or_non_callable_state_gives_concatenated_observations(wrap, members):
    task = hs.make_task(lambda: wrap(StatelessEnv(**members)))
    assert task.reset(KEY)[1].state.tolist() == [0, 1, 0, 2, 0, 3]
    assert "no state()" in task.setup_warnings[0]


def test_joined_state_option_never_calls_state():
    task = hs.make_task(lambda: ScriptedEnv(state=lambda: 1 / 0), joined_state=True)
    assert task.reset(KEY)[1].state.tolist() == [0, 1, 0, 2, 0, 3]


class ExpiringStateEnv(ScriptedEnv):
    def state(self):
        return [self.time] if self.time < self.expiry else self.missing_attribute


@pytest.mark.parametrize("terminates", [True, False])
def test_state_may_raise_after_the_last_step_and_is_not_bootstrapped(terminates):
    task = hs.make_task(ExpiringStateEnv, expiry=4, terminates=terminates)
    steps = run_episode(task)
    assert steps.state[:4, 0].tolist() == [0, 1, 2, 3]
    assert get_episode_end(steps) == (4, True, False)
    assert ("state() fails" in " ".join(task.setup_warnings)) == (not terminates)


@pytest.mark.parametrize("expiry", [0, 2])
def test_state_error_within_an_episode_is_reported(expiry):
    with pytest.raises(hs.TrainingError, match="missing_attribute"):
        hs.make_task(ExpiringStateEnv, expiry=expiry)


def test_observation_layout_lists_each_agents_fields_without_mask_or_padding():
    observation_spaces = {
        "a": make_box(2),
        "b": spaces.Dict(
            action_mask=spaces.MultiBinary(2),
            parts=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 1, (2, 3))]),
        ),
        "c": spaces.MultiDiscrete([2, 4]),
    }

    def sample_obs(agent):
        sample = observation_spaces[agent].sample()
        return sample | {"action_mask": [1, 1]} if agent == "b" else sample

    task = hs.make_task(
        lambda: ScriptedEnv(
            observation_space=observation_spaces.get, get_obs=sample_obs
        )
    )
    assert task.observation_layout == {
        "a": (("", (2,), "values"),),
        "b": (("parts.0", (), "one-hot of 1..3"), ("parts.1", (2, 3), "values")),
        "c": (("", (2,), "one-hot of 0..1, 0..3"),),
    }
    layout = hs.make_task(PymarlWrapper).observation_layout
    assert layout["agent_1"] == (("", (3,), "values"),)


LegacyBox = type("Box", (), {"__module__": "gym.spaces.box"})


@pytest.mark.parametrize(
    ("make_env", "members"),
    [
        (ScriptedEnv, {"observation_space": lambda _: LegacyBox()}),
        (ScriptedEnv, {"reset": lambda seed: {}}),
        (ScriptedEnv, {"step": lambda actions: ({}, {}, {}, {})}),
        (TupleEnv, {"observation_space": [LegacyBox()] * 2}),
        (TupleEnv, {"reset": lambda: None}),
        (TupleEnv, {"reset": lambda seed: (np.ones(1), 3)}),
        (TupleEnv, {"step": lambda actions: ((np.ones(1), 3), [0, 0], False, {})}),
    ],
)
def test_old_gym_api_is_rejected_with_a_hint(make_env, members):
    def make_legacy_env():
        env = make_env()
        vars(env).update(members)
        return env

    with pytest.raises(hs.UsageError, match=r"old (Gym API|API of Gym)"):
        hs.make_task(make_legacy_env)
