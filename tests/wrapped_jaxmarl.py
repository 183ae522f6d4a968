"""Typical user-defined JaxMARL wrappers, and factories that apply them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from halfsight.tasks.adapters.jaxmarl.registry import import_jaxmarl

jaxmarl = import_jaxmarl()

from jaxmarl.environments import spaces  # noqa: E402
from jaxmarl.wrappers.baselines import (  # noqa: E402
    JaxMARLWrapper,
    LogWrapper,
    MPELogWrapper,
    SMAXLogWrapper,
)

SMAX_SIZES = {"num_allies": 2, "num_enemies": 2, "world_steps_per_env_step": 1}
jit_method = functools.partial(jax.jit, static_argnums=0)


class CounterState(NamedTuple):
    env_state: Any
    count: Any


class CounterEnv(jaxmarl.environments.MultiAgentEnv):
    """Observes its step count and ends at `length`. `left` gets 1 and `right` 3."""

    def __init__(self, length=3):
        super().__init__(2)
        self.agents, self.length = ["left", "right"], length
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
        self.max_steps = 1  # Unrelated to the length of an episode.

    def reset(self, key):
        return self.get_obs(jnp.int32(0)), jnp.int32(0)

    def get_obs(self, count):
        return {"left": count[None], "right": {"map": jnp.eye(2), "count": count}}

    def step_env(self, key, count, actions):
        dones = dict.fromkeys([*self.agents, "__all__"], count + 1 >= self.length)
        return (
            self.get_obs(count + 1),
            count + 1,
            {"left": 1.0, "right": 3.0},
            dones,
            {},
        )


class RewardWrapper(JaxMARLWrapper):
    """Replaces the rewards with `transform(rewards, done)`."""

    def __init__(self, env, transform):
        super().__init__(env)
        self.transform = transform

    @jit_method
    def step(self, key, state, actions):
        obs, state, rewards, dones, infos = self._env.step(key, state, actions)
        return obs, state, self.transform(rewards, dones["__all__"]), dones, infos


class ClockWrapper(JaxMARLWrapper):
    """Appends the step count to each observation, and restarts it when done."""

    @jit_method
    def reset(self, key):
        obs, state = self._env.reset(key)
        return self.append_count(obs, 0), CounterState(state, jnp.int32(0))

    @jit_method
    def step(self, key, state, actions):
        obs, inner, rewards, dones, _ = self._env.step(key, state.env_state, actions)
        count = jnp.where(dones["__all__"], 0, state.count + 1)
        state = CounterState(inner, count)
        return self.append_count(obs, count), state, rewards, dones, {}

    def append_count(self, obs, count):
        return {name: jnp.append(2 * values, count) for name, values in obs.items()}


class WorldStateWrapper(JaxMARLWrapper):
    """Gives each agent a row of `world_state`, as JaxMARL's MAPPO expects."""

    def reset(self, key):
        obs, state = self._env.reset(key)
        return self.add_state(obs), state

    def step(self, key, state, actions):
        obs, *results = self._env.step(key, state, actions)
        return self.add_state(obs), *results

    def add_state(self, obs):
        row = -jnp.concatenate(list(obs.values()))
        return obs | {"world_state": jnp.tile(row, (len(self.agents), 1))}


class TimeLimitWrapper(JaxMARLWrapper):
    """Ends an MPE episode after two steps, and resets it."""

    def step(self, key, state, actions):
        obs, state, rewards, dones, infos = self._env.step(key, state, actions)
        done = state.step >= 2
        select = functools.partial(jnp.where, done)
        obs, state = jax.tree.map(select, self.reset(key), (obs, state))
        return obs, state, rewards, dict.fromkeys(dones, done), infos


def make_mpe(max_steps=25):
    return jaxmarl.make("MPE_simple_spread_v3", num_agents=2, max_steps=max_steps)


def make_smax(max_steps=100):
    return jaxmarl.make("HeuristicEnemySMAX", max_steps=max_steps, **SMAX_SIZES)


def make_logged_mpe():
    return MPELogWrapper(make_mpe(max_steps=2))


def make_logged_smax():
    return SMAXLogWrapper(make_smax(max_steps=2))


def apply_wrappers(env, log_wrapper=LogWrapper):
    """Change the observations, the state and the rewards, including the last one."""

    def add_final_bonus(rewards, done):
        return {name: 3 * reward + 1 + 10 * done for name, reward in rewards.items()}

    wrapped = RewardWrapper(WorldStateWrapper(ClockWrapper(env)), add_final_bonus)
    return log_wrapper(wrapped)
