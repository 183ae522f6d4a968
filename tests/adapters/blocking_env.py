"""A PettingZoo environment whose calls block, or slow down, once a file exists."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class BlockingEnv(ParallelEnv):
    """The file DIRECTORY/METHOD selects what METHOD does before it returns."""

    def __init__(self, directory):
        self.metadata = {}
        self.possible_agents = ["a", "b"]
        self._directory = Path(directory)
        (self._directory / f"{os.getpid()}.pid").touch()

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self._apply_behaviour("reset")
        self.agents, self._step_count = list(self.possible_agents), 0
        return self._make_agent_dict(np.zeros(1, np.float32)), self._make_agent_dict({})

    def step(self, actions):
        self._apply_behaviour("step")
        self._step_count += 1
        if done := self._step_count == 2:
            self.agents = []
        values = (np.zeros(1, np.float32), 1.0, done, False, {})
        return tuple(map(self._make_agent_dict, values))

    def close(self):
        self._apply_behaviour("close")

    def _make_agent_dict(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def _apply_behaviour(self, method):
        if not (file := self._directory / method).exists():
            return
        behaviour = file.read_text()
        # Workers lead their own sessions, and the command does not.
        is_worker = os.getsid(0) == os.getpid()
        if behaviour.startswith("worker:") and not is_worker:
            return
        behaviour = behaviour.removeprefix("worker:")
        if behaviour == "slow":
            time.sleep(0.3)
        elif behaviour == "crash":
            if os.fork():
                os._exit(3)
            time.sleep(600)
        elif behaviour == "hold_gil":
            child_process = subprocess.Popen(["sleep", "600"])
            (self._directory / f"{child_process.pid}.pid").touch()
            (self._directory / f"{method}.blocked").touch()
            while True:
                ctypes.PyDLL(None).sleep(600)
        elif behaviour == "block":
            (self._directory / f"{method}.blocked").touch()
            time.sleep(600)
