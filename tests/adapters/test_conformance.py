"""Every adapter matches a plain loop over the same wrapped environment."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wrapped_jaxmarl as jaxmarl_envs
import wrapped_python_envs as python_envs

import halfsight as hs
from halfsight.tasks.vector.subprocess_env import derive_seed

STEP_COUNT = python_envs.EPISODE_LENGTH
# [environment, time]: the reset's key, and then each step's.
KEYS = jax.random.split(jax.random.key(7), (2, STEP_COUNT + 1))
# [environment, time, agent]
ACTIONS = jnp.array([[[0, 1], [2, 0], [1, 1]], [[2, 2], [1, 0], [0, 2]]])


class Record(NamedTuple):
    obs: Any
    state: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    legal: Any = True


def run_pettingzoo(env, keys, actions):
    obs, _ = env.reset(seed=int(derive_seed(keys[0])))
    yield Record(list(obs.values()), env.state())
    for action in actions:
        *results, _ = env.step(python_envs.key_by_agent(action))
        obs, rewards, terminated, truncated = (list(x.values()) for x in results)
        reward = np.mean(rewards)
        yield Record(obs, env.state(), reward, all(terminated), all(truncated))


def run_gym(env, keys, actions):
    get_state = env.get_wrapper_attr("state")
    obs, _ = env.reset(seed=int(derive_seed(keys[0])))
    yield Record(obs, get_state())
    for action in actions:
        obs, rewards, terminated, truncated, _ = env.step(tuple(action))
        yield Record(obs, get_state(), np.mean(rewards), terminated, truncated)


def run_pymarl(env, keys, actions):
    env.reset(seed=int(derive_seed(keys[0])))
    yield Record(env.get_obs(), env.get_state())
    for action in actions:
        reward, done, info = env.step(action)
        truncated = info["episode_limit"]
        terminated = done and not truncated
        yield Record(env.get_obs(), env.get_state(), reward, terminated, truncated)


def run_jaxmarl(env, keys, actions):
    """`step` replaces the final observation, so that comes from a longer episode."""
    is_smax = hasattr(env, "enemy_agents")
    longer_env = make_jaxmarl(is_smax, max_steps=STEP_COUNT + 1)

    def observe(obs, state):
        record = Record([obs[a] for a in env.agents], obs["world_state"].ravel())
        if not is_smax:
            return record
        masks = env.get_avail_actions(state.env_state.env_state)
        return record._replace(legal=[masks[agent] > 0 for agent in env.agents])

    obs, state = env.reset(keys[0])
    yield observe(obs, state)
    for key, action in zip(keys[1:], actions, strict=True):
        arguments = key, state, dict(zip(env.agents, action, strict=True))
        obs, state, rewards, dones, _ = env.step(*arguments)
        if dones["__all__"]:
            obs, state, *_ = longer_env.step(*arguments)
        reward = np.mean(list(rewards.values()))
        yield observe(obs, state)._replace(reward=reward, truncated=dones["__all__"])


@functools.cache
def make_jaxmarl(is_smax, max_steps=STEP_COUNT - 1):
    """Both end one step after `max_steps`."""
    if is_smax:
        return jaxmarl_envs.apply_wrappers(
            jaxmarl_envs.make_smax(max_steps), jaxmarl_envs.SMAXLogWrapper
        )
    return jaxmarl_envs.apply_wrappers(
        jaxmarl_envs.make_mpe(max_steps), jaxmarl_envs.MPELogWrapper
    )


def run_adapter(task, simulator, keys, actions):
    """Yield the records of a task, or of its vector env. Time is the first axis."""
    start, advance, observe = (
        jax.jit(method) if task.pure else method
        for method in (simulator.start, simulator.advance, simulator.observe)
    )
    env_state = start(keys[0])
    view = observe(env_state)
    yield Record(view.obs, view.state, legal=view.legal)
    for key, action in zip(keys[1:], actions, strict=True):
        env_state, outcome = advance(env_state, action, key)
        view = observe(env_state)
        yield Record(view.obs, view.state, *outcome[:3], view.legal)


PYTHON_CASES = {
    f"{name}-{'terminated' if terminates else 'truncated'}": (
        functools.partial(getattr(python_envs, f"make_{name}"), terminates),
        run_reference,
    )
    for name, run_reference in (
        ("pettingzoo", run_pettingzoo),
        ("gym", run_gym),
        ("pymarl", run_pymarl),
    )
    for terminates in (False, True)
}
CASES = PYTHON_CASES | {
    "jaxmarl": (functools.partial(make_jaxmarl, False), run_jaxmarl),
    "smax": (functools.partial(make_jaxmarl, True), run_jaxmarl),
}


@functools.cache
def make_case_task(case):
    options = {"workers": 1} if case in PYTHON_CASES else {}
    return hs.make_task(CASES[case][0], **options)


@functools.cache
def get_expected_records(case, env_index):
    make_env, run_reference = CASES[case]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return list(
            run_reference(make_env(), KEYS[env_index], np.asarray(ACTIONS[env_index]))
        )


@pytest.mark.parametrize("mode", ["single", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_adapter_matches_a_plain_loop_over_the_wrapped_environment(case, mode):
    task = make_case_task(case)
    if mode == "single":
        simulator, keys, actions = task, KEYS[0], ACTIONS[0]
    else:
        simulator, keys, actions = task.batched(2), KEYS.T, ACTIONS.swapaxes(0, 1)
    with contextlib.closing(simulator):
        records = jax.device_get(list(run_adapter(task, simulator, keys, actions)))

    for index in range(1 if mode == "single" else 2):
        expected = get_expected_records(case, index)
        assert expected[-1].terminated or expected[-1].truncated
        for time, pair in enumerate(zip(records, expected, strict=True)):
            for field, actual, value in zip(Record._fields, *pair, strict=True):
                is_batch = mode == "batched" and np.ndim(actual)
                np.testing.assert_allclose(
                    np.float64(actual[index] if is_batch else actual),
                    np.float64(value),
                    atol=1e-4,
                    err_msg=f"{field} of environment {index} at step {time}",
                )
