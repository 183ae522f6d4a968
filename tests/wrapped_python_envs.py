"""A random walk in each Python interface, with wrappers that change every output."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

AGENTS = ["first", "second"]
EPISODE_LENGTH = 3
OBSERVATION_SPACE = Box(-np.inf, np.inf, (2,))


class RandomWalk:
    """Each agent observes its position, which its action and the seed apply_actions."""

    def __init__(self, terminates):
        self.terminates = terminates
        self.restart(0)

    def restart(self, seed):
        self.rng, self.step_count = np.random.default_rng(seed), 0
        self.positions = self.rng.random((2, 2), np.float32)

    def apply_actions(self, actions):
        """Return the agents' rewards, `terminated` and `truncated`."""
        self.step_count += 1
        noise = self.rng.random((2, 2), np.float32)
        self.positions = self.positions + noise + np.float32(actions)[:, None]
        done = self.step_count >= EPISODE_LENGTH
        rewards = self.positions.sum(axis=1)
        return rewards, done and self.terminates, done and not self.terminates

    def state(self):
        return np.append(self.positions, self.step_count)


class ParallelWalk(RandomWalk, ParallelEnv):
    possible_agents = AGENTS

    def observation_space(self, agent):
        return OBSERVATION_SPACE

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.restart(seed)
        self.agents = list(AGENTS)
        return key_by_agent(self.positions), key_by_agent([{}, {}])

    def step(self, actions):
        rewards, terminated, truncated = self.apply_actions(
            [actions[a] for a in AGENTS]
        )
        self.agents = [] if terminated or truncated else self.agents
        results = self.positions, rewards, [terminated] * 2, [truncated] * 2, [{}, {}]
        return tuple(map(key_by_agent, results))


class ParallelWrapper(BaseParallelWrapper):
    def reset(self, seed=None, options=None):
        obs, infos = self.env.reset(seed=seed, options=options)
        return {agent: -obs[agent] for agent in obs}, infos

    def step(self, actions):
        obs, rewards, *results = self.env.step(actions)
        return {a: -obs[a] for a in obs}, {a: 3 * rewards[a] for a in obs}, *results

    def state(self):
        return self.env.state() + 100


class GymWalk(RandomWalk, gymnasium.Env):
    observation_space = Tuple([OBSERVATION_SPACE] * 2)
    action_space = Tuple([Discrete(3)] * 2)

    def reset(self, seed=None, options=None):
        self.restart(seed)
        return tuple(self.positions), {}

    def step(self, actions):
        results = self.apply_actions(actions)
        return tuple(self.positions), *results, {}


class GymWrapper(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return tuple(-np.array(observation))

    def state(self):
        return self.unwrapped.state() + 100


class PymarlWalk(RandomWalk):
    def get_env_info(self):
        sizes = {"n_agents": 2, "obs_shape": 2, "state_shape": 5, "n_actions": 3}
        return sizes | {"episode_limit": EPISODE_LENGTH}

    def reset(self, seed=None):
        self.restart(seed)

    def step(self, actions):
        rewards, terminated, truncated = self.apply_actions(actions)
        return rewards.sum(), terminated or truncated, {"episode_limit": truncated}

    def get_obs(self):
        return self.positions

    def get_state(self):
        return self.state()

    def get_avail_actions(self):
        return np.ones((2, 3))


class PymarlWrapper:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, actions):
        reward, *results = self.env.step(actions)
        return 3 * reward, *results

    def get_obs(self):
        return -self.env.get_obs()

    def get_state(self):
        return self.env.get_state() + 100


def key_by_agent(values):
    return dict(zip(AGENTS, values, strict=True))


def make_pettingzoo(terminates):
    return ParallelWrapper(ParallelWalk(terminates))


def make_gym(terminates):
    """`state` is on an inner wrapper, which Gymnasium's wrappers do not forward to."""
    env = GymWrapper(GymWalk(terminates))
    return gymnasium.wrappers.TransformReward(env, lambda rewards: 3 * rewards)


def make_pymarl(terminates):
    return PymarlWrapper(PymarlWalk(terminates))
