"""A fake of SMAC's StarCraft2Env that reproduces the quirks in its source."""

import numpy as np

EPISODE_LIMIT = 5


class StarCraft2Env:
    """Two agents. Action 2 wins on step 3, when agent 1 has been dead for a step."""

    def __init__(
        self,
        map_name="8m",
        continuing_episode=False,
        difficulty="7",
        seed=None,
        disconnect_at=None,
    ):
        {"3m": 0, "8m": 0}[map_name]
        assert isinstance(difficulty, str)
        assert isinstance(seed, int)
        self.continuing_episode, self.disconnect_at = continuing_episode, disconnect_at
        self._seed = seed
        self.games_started = self.max_reward = self._episode_count = 0

    def get_env_info(self):
        sizes = {"state_shape": 4, "obs_shape": 2, "n_actions": 3, "n_agents": 2}
        return sizes | {"episode_limit": EPISODE_LIMIT}

    def reset(self):
        if self._episode_count == 0:
            self.games_started += 1
            self.max_reward += 1
        self.time = 0
        return self.get_obs(), self.get_state()

    def seed(self):
        return self._seed

    def full_restart(self):
        self.disconnect_at = None

    def step(self, actions):
        for action, mask in zip(actions, self.get_avail_actions(), strict=True):
            assert mask[action] == 1, "a masked action"
        self.time += 1
        if self.time == self.disconnect_at:
            self.full_restart()
            return 0, True, {}
        won = self.time == 3 and actions[0] == 2
        info = {"battle_won": won, "dead_allies": int(self.time >= 2)}
        if not won and self.time == EPISODE_LIMIT and self.continuing_episode:
            info["episode_limit"] = True
        is_done = won or self.time == EPISODE_LIMIT
        self._episode_count += is_done
        return 20 * won / self.max_reward, is_done, info

    def get_obs(self):
        return [np.float32([1, self.time]), np.float32([1, 1]) * (self.time < 2)]

    def get_state(self):
        return np.full(4, self.time, np.float32)

    def get_avail_actions(self):
        return [[0, 1, 1], [0, 1, 1] if self.time < 2 else [1, 0, 0]]

    def close(self):
        pass
