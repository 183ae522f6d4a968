"""Runs episodes of a Python environment's task, one step at a time."""

import jax
import numpy as np
from toys import KEY


def run_episode(task, actions=None, max_steps=99):
    """Return one episode's stacked steps. `actions` defaults to the first legal."""
    env_state, step = task.reset(KEY)
    steps = [step]
    while not (step.terminated or step.truncated) and len(steps) <= max_steps:
        joint_action = np.asarray(step.legal).argmax(1) if actions is None else actions
        env_state, step = task.step(env_state, joint_action, KEY)
        steps.append(step)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def get_episode_end(steps):
    """Return the episode's length, and its last terminated and truncated flags."""
    return len(steps.reward) - 1, bool(steps.terminated[-1]), bool(steps.truncated[-1])
