import jax
import jax.numpy as jnp
import pytest
from toys import SMALL, Clock, Cue, bool_array, init_learner_state, make_learner

import halfsight as hs
from halfsight.training.devices import make_mesh
from halfsight.training.evaluator import Evaluator, RandomController


class ShortOrLong(Clock):
    """Half the episodes have length 1 and return 0, and half length 50 and return 1."""

    def start(self, key):
        return jnp.where(jax.random.bernoulli(key), 0.0, -1.0)

    def advance(self, time, actions, key):
        is_rewarded = time >= 49
        terminated = is_rewarded | (time < 0)
        return time + 1, hs.Outcome(
            is_rewarded.astype(float), terminated, bool_array(0)[0]
        )


def evaluate_controller(task, controller, episodes, device_count=2, seed=0):
    evaluator = Evaluator(task, episodes, make_mesh(jax.devices()[:device_count]))
    return evaluator.evaluate([controller], seed)[0]


def test_short_episodes_are_not_over_counted():
    task = ShortOrLong(limit=50)
    scores = evaluate_controller(task, RandomController(task.spec), 1000)
    assert scores["return"] == pytest.approx(0.5, abs=0.05)
    assert scores["episode_length"] == pytest.approx(1 + 49 * scores["return"])


def test_episode_count_is_exact_for_any_device_count():
    task = ShortOrLong(limit=50)
    one_device, two_devices = (
        evaluate_controller(task, RandomController(task.spec), 67, count)
        for count in (1, 2)
    )
    assert one_device == two_devices
    # 67 is prime, so no other count gives a whole number of 67ths.
    return_sum = 67 * one_device["return"]
    assert 0 < return_sum < 67
    assert return_sum == pytest.approx(round(return_sum), abs=1e-9)


@pytest.mark.parametrize(
    ("method", "noise_settings"),
    [("vdn", ("epsilon_start", "epsilon_end")), ("ddpg", ("noise",))],
)
def test_evaluation_does_not_explore(method, noise_settings):
    task = Cue() if method == "vdn" else hs.make_task("spread/unicast-fixed")
    evaluator = Evaluator(task, 40, make_mesh(jax.devices()))
    noiseless, noisy = (
        make_learner(method, task, **dict.fromkeys(noise_settings, x)) for x in (0, 1)
    )
    learner_state = init_learner_state(noiseless)
    first, second = (
        evaluator.evaluate([learner.get_controller(learner_state)], 0)
        for learner in (noiseless, noisy)
    )
    assert first == second
    assert first != evaluator.evaluate([noiseless.get_controller(learner_state)], 1)


def test_oracle_medium_has_full_accuracy_and_intrinsic_return_equal_to_return():
    task = hs.make_task("spread/broadcast-dynamic")
    learner = make_learner("ddpg-oc", task)
    scores = evaluate_controller(
        task, learner.get_controller(init_learner_state(learner)), 20
    )
    assert scores["routing_accuracy"] == 1
    assert scores["intrinsic_return"] == pytest.approx(scores["return"], rel=1e-5)


def test_value_method_can_stop_at_routing_accuracy_only_with_a_medium(tmp_path):
    def train(slots):
        return hs.train(
            "vdn",
            "spread/unicast-fixed",
            steps=48,
            out=tmp_path / str(slots),
            stop_at={"routing_accuracy": 0.9},
            settings={
                "method": SMALL | {"slots": slots},
                "task": {"discrete": True},
                "eval": {"episodes": 2},
            },
        )

    assert all(0 <= row["routing_accuracy"] <= 1 for row in train(slots=1).metrics)
    with pytest.raises(hs.UsageError, match="routing_accuracy"):
        train(slots=0)


def test_compensated_sum_keeps_small_rewards_after_a_large_one():
    # At 4.5e6, float32 has a spacing of 0.5.
    task = Clock(limit=1001)
    task.reward = lambda time: jnp.where(time == 0, 4.5e6, 0.1)
    scores = evaluate_controller(task, RandomController(task.spec), 1, device_count=1)
    assert scores["return"] == pytest.approx(4.5e6 + 100, abs=0.5)
