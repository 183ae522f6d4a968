"""`stop_at` ends a run only after an update, and if new episodes confirm the goal."""

import jax
import pytest
from toys import SMALL, Clock

import halfsight as hs


class BernoulliRewardTask(Clock):
    """One step, with reward 1 with `probability`, independently of the actions."""

    def __init__(self, probability):
        super().__init__(limit=1, terminates=True)
        self.probability = probability

    def advance(self, time, actions, key):
        time, outcome = super().advance(time, actions, key)
        reward = jax.random.bernoulli(key, self.probability).astype(float)
        return time, outcome._replace(reward=reward)


def train_to_goal(task, directory, update_every, episode_count):
    settings = {
        "method": SMALL | {"update_every": update_every, "recurrent": False},
        "eval": {"every": 48, "episodes": episode_count},
    }
    options = {"steps": 1920, "stop_at": "return=1", "settings": settings}
    return hs.train("vdn", task, out=directory, **options)


def test_goal_met_by_an_untrained_policy_does_not_stop_the_run(tmp_path):
    run = train_to_goal(
        BernoulliRewardTask(1.0), tmp_path, update_every=100, episode_count=1
    )
    assert [row["step"] for row in run.metrics] == [0, 48, 96, 144]
    assert run.load_experiment().is_finished(run.metrics)
    assert not run.load_experiment().is_finished(run.metrics[:-1])


def test_unconfirmed_evaluation_does_not_stop_the_run(tmp_path):
    # Both episodes return 1 with probability 1/4, and eight more with 1/256.
    run = train_to_goal(
        BernoulliRewardTask(0.5), tmp_path, update_every=48, episode_count=2
    )
    returns = [row["return"] for row in run.metrics]
    assert run.metrics[-1]["step"] == 1920
    assert any(value not in (0, 0.5, 1) for value in returns)
    assert sum(returns) / len(returns) == pytest.approx(0.4, abs=0.15)
