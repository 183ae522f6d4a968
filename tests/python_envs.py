"""Small Python environments with known outputs.

Worker processes import this module, so it must not import JAX, which is slow to load.
"""

import os
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

ENV_FILE = Path(__file__).resolve()
UNIX_TIME = 1.7e9


def make_box(size, low=-9.0, high=9.0):
    return spaces.Box(low, high, (size,), np.float32)


class ScriptedEnv:
    """A PettingZoo environment in which agent i observes (time, i + 1).

    Every present agent gets `step_reward`. `overrides` replace attributes and methods.
    """

    possible_agents = ("a", "b", "c")

    def __init__(self, length=4, step_reward=-1.0, terminates=False, **overrides):
        self.length, self.step_reward, self.terminates = length, step_reward, terminates
        self.action_history = []
        vars(self).update(overrides)

    def observation_space(self, agent):
        return make_box(2, 0, 1e6)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def list_present_agents(self):
        return list(self.possible_agents)

    def get_obs(self, agent):
        return np.array([self.time, self.possible_agents.index(agent) + 1], np.float32)

    def get_info(self, agent):
        return {}

    def get_reward(self, agent):
        return self.step_reward

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, []
        self.agents = agents = self.list_present_agents()
        return map_agents(self.get_obs, agents), map_agents(self.get_info, agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.action_history.append(actions)
        self.time += 1
        is_last, present = self.time == self.length, self.list_present_agents()
        reported = [a for a in self.possible_agents if a in self.agents or a in present]
        terminations = {
            a: a not in present or (is_last and self.terminates) for a in reported
        }
        truncations = {a: is_last and not terminations[a] for a in reported}
        self.agents = [] if is_last else present
        return (
            map_agents(self.get_obs, reported),
            map_agents(self.get_reward, reported),
            terminations,
            truncations,
            map_agents(self.get_info, reported),
        )


def map_agents(function, agents):
    return {agent: function(agent) for agent in agents}


class ChangingAgentsEnv(ScriptedEnv):
    """b leaves at step 2, c joins at step 1, and the last step's reward is 5."""

    def list_present_agents(self):
        return ["a", *["b"] * (self.time < 2), *["c"] * (self.time >= 1)]

    def get_reward(self, agent):
        return 5.0 * (self.time == self.length)


class HeterogeneousEnv(ScriptedEnv):
    """Each agent gets 1 for the action that it observes as a one-hot vector.

    The observation sizes are 3 and 11, and the action counts are 3 and 5. Step
    `fail_at` raises. If `pid_directory` exists, the first reset starts a subprocess.
    """

    possible_agents = ("small", "large")

    def __init__(self, fail_at=None, pid_directory=None):
        super().__init__(length=2, terminates=True)
        self.fail_at, self.pid_directory, self.total_steps = fail_at, pid_directory, 0

    def observation_space(self, agent):
        return make_box(3 if agent == "small" else 11)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "small" else 5)

    def reset(self, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self.targets = {
            a: rng.integers(self.action_space(a).n) for a in self.possible_agents
        }
        directory = self.pid_directory
        if directory and not hasattr(self, "time") and Path(directory).is_dir():
            child = subprocess.Popen(["sleep", "99"])
            Path(directory, f"{os.getpid()}-{child.pid}").touch()
        return super().reset()

    def get_obs(self, agent):
        return np.eye(self.observation_space(agent).shape[0])[self.targets[agent]]

    def get_reward(self, agent):
        return float(self.action_history[-1][agent] == self.targets[agent])

    def step(self, actions):
        print("output of the environment")
        self.total_steps += 1
        assert all(self.action_space(a).contains(actions[a]) for a in actions)
        if self.total_steps == self.fail_at:
            self.raise_error()
        return super().step(actions)

    def raise_error(self):
        raise RuntimeError("simulated failure")


class TimestampEnv(ScriptedEnv):
    """Agents observe `centre` ± `amplitude` in float64, and get 1 for its sign."""

    possible_agents = ("a", "b")

    def __init__(self, centre=UNIX_TIME, amplitude=30.0):
        super().__init__(length=10, centre=centre, amplitude=amplitude)

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, seed=None, options=None):
        self.signs = np.random.default_rng(seed).integers(2, size=11)
        return super().reset()

    def get_obs(self, agent):
        return np.array([self.state()[0], 0.1])

    def state(self):
        sign = 2 * self.signs[self.time] - 1
        return np.array([self.centre + self.amplitude * sign])

    def get_reward(self, agent):
        return float(self.action_history[-1][agent] == self.signs[self.time - 1])

    def intrinsic_reward(self, obs, medium):
        return obs[:, 0] + medium[:, 0] - 2 * UNIX_TIME


class TupleEnv(gymnasium.Env):
    """Two agents with the individual rewards 1 and 3, and action masks in the info."""

    observation_space = spaces.Tuple([make_box(1), spaces.Discrete(3, start=1)])
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=-1)])

    def reset(self, seed=None, options=None):
        return (np.ones(1), 3), {"action_mask": [[0, 1], [1, 0, 1]]}

    def step(self, actions):
        assert actions in self.action_space
        obs = (np.array([actions[1]], float), 1)
        return obs, [1, 3], [False, False], [False, False], {}
