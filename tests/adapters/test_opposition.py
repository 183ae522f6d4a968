"""Opposed rewards are named, and cooperative ones are not."""

import numpy as np
import pytest
from python_envs import ScriptedEnv

import halfsight as hs
from halfsight.tasks.adapters.common.opposition import describe_opposed_rewards

STEP_COUNT = 1000


class CompetitiveEnv(ScriptedEnv):
    """a gains 1 when it copies b's action, and each of the others then loses 1."""

    def get_reward(self, agent):
        gain = float(self.action_history[-1]["a"] == self.action_history[-1]["b"])
        return gain if agent == "a" else -gain


def test_check_names_opposed_agents_and_still_lists_methods():
    result = hs.check(CompetitiveEnv, episodes=1)
    assert any("opposed: a against b, c." in warning for warning in result.warnings)
    assert "vdn" in result.methods


@pytest.mark.parametrize("shaping_std", [0, 0.1])
def test_rare_opposed_events_are_detected_despite_unrelated_penalties(shaping_std):
    rng = np.random.default_rng(0)
    rewards = rng.normal(0, shaping_std, (STEP_COUNT, 3))
    rewards[:, 2] -= rng.exponential(1, STEP_COUNT) * (rng.random(STEP_COUNT) < 0.3)
    rewards[25::50] += [10, 10, -10]
    warning = describe_opposed_rewards(["hunter_0", "hunter_1", "prey"], rewards)
    assert "opposed: hunter_0, hunter_1 against prey." in warning


def test_dense_partly_opposed_rewards_are_detected():
    first, second = np.random.default_rng(0).normal(size=(2, STEP_COUNT)).cumsum(1)
    rewards = np.stack([first - second, -first], 1)
    assert "a against b" in describe_opposed_rewards("ab", rewards)


@pytest.mark.parametrize(
    "make_rewards",
    [
        lambda rng: rng.normal(size=(STEP_COUNT, 3)).cumsum(0),
        lambda rng: rng.normal(size=(STEP_COUNT, 1)).repeat(3, 1),
        lambda rng: np.eye(8)[rng.integers(8, size=STEP_COUNT), :3] - 0.1,
        lambda rng: [1.0, 0, 0] - [0, 1, 1] * (rng.random((STEP_COUNT, 3)) < 0.3),
        lambda rng: np.full((STEP_COUNT, 3), np.nan),
    ],
    ids=["independent", "shared", "exclusive credit", "individual penalties", "absent"],
)
def test_cooperative_rewards_give_no_warning(make_rewards):
    for seed in range(20):
        rewards = make_rewards(np.random.default_rng(seed))
        assert describe_opposed_rewards("abc", rewards) is None
