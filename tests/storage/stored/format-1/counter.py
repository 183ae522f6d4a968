"""A PettingZoo environment with a state of its own and no stated step limit."""

import numpy as np
from gymnasium import spaces


class Counter:
    """Each agent observes the step count and earns its action, for three steps."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(0, 3, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.eye(4, dtype=np.float32)[self.step_count]

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        return self.get_observations(), self.broadcast({})

    def step(self, actions):
        self.step_count += 1
        truncated = self.step_count == 3
        self.agents = [] if truncated else self.agents
        rewards = {agent: float(action) for agent, action in actions.items()}
        endings = self.broadcast(False), self.broadcast(truncated)
        return self.get_observations(), rewards, *endings, self.broadcast({})

    def get_observations(self):
        return self.broadcast(np.array([self.step_count], np.float32))

    def broadcast(self, value):
        return dict.fromkeys(self.possible_agents, value)
