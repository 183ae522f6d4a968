"""`hs.as_pettingzoo` follows PettingZoo's parallel API."""

import functools

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test
from toys import Cue

import halfsight as hs


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name", ["battle/3m", "spread/unicast-dynamic", "game/switch-riddle"]
)
def test_built_in_task_passes_pettingzoo_api_and_seed_tests(name):
    make_env = functools.partial(hs.as_pettingzoo, hs.make_task(name))
    parallel_api_test(env := make_env(), num_cycles=200)
    parallel_seed_test(iter([env, make_env()]).__next__)


def test_every_agent_gets_the_team_reward_and_the_win_flag():
    env = hs.as_pettingzoo(Cue(delay=0))
    cues = set()
    for seed in (3, None, None, None, None, None):
        observations, infos = env.reset(seed=seed)
        bits = {agent: int(obs[0] > 0) for agent, obs in observations.items()}
        cues.add(tuple(bits.values()))
        assert infos["agent_1"]["action_mask"].dtype == np.int8
        assert env.state()[:2].tolist() == [2 * bit - 1 for bit in bits.values()]
        _, rewards, terminated, _, infos = env.step(bits)
        assert rewards == {"agent_0": 2, "agent_1": 2}
        assert all(terminated.values())
        assert (infos["agent_0"]["won"], env.agents) == (True, [])
    assert len(cues) > 1
    with pytest.raises(hs.UsageError, match="Call reset"):
        env.step({})
