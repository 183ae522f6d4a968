"""A PettingZoo environment whose agents have unequal Dicts, with a uint8 image."""

import numpy as np
from gymnasium import spaces

IMAGE = spaces.Box(0, 255, (2, 2, 3), np.uint8)
CLOCK = spaces.Box(0, 9, (1,), np.float32)


class Camera:
    possible_agents = ("camera", "blind")

    def observation_space(self, agent):
        if agent == "camera":
            return spaces.Dict({"image": IMAGE, "time": CLOCK})
        return spaces.Dict({"sound": spaces.Discrete(3), "time": CLOCK})

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time, self.agents = 0, list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        time = np.array([self.time], np.float32)
        image = self.rng.integers(256, size=IMAGE.shape, dtype=np.uint8)
        return {
            "camera": {"image": image, "time": time},
            "blind": {"sound": int(self.rng.integers(3)), "time": time},
        }

    def step(self, actions):
        self.time += 1
        agents, is_done = self.agents, self.time == 6
        self.agents = [] if is_done else agents
        reward = float(actions["camera"] + 0.3 * actions["blind"]) / self.time
        values = (reward, is_done, False, {})
        return self.observe(), *(dict.fromkeys(agents, value) for value in values)
