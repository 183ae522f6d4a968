import jax.numpy as jnp
import numpy as np
import pytest
from toys import Clock, Cue, flatten_tree, make_trainer, require_devices

import halfsight as hs
from halfsight.errors import TrainingError
from halfsight.methods.q_learning.settings import ValueSettings
from halfsight.storage import checkpoint
from halfsight.training.costs import estimate_run_memory
from halfsight.training.devices import select_mesh
from halfsight.utils.trees import count_bytes

ELP_SETTINGS = {"mixer": "vdn", "teacher_width": 8, "update_every": 24}


@pytest.fixture(scope="module")
def trainers():
    return {
        count: make_trainer("elp", Cue(), count, **ELP_SETTINGS) for count in (1, 2)
    }


def train_from_seed(trainer, steps, seed=0):
    return trainer.advance(trainer.init(seed), steps)


def test_the_device_count_changes_only_the_rounding(trainers):
    one_device, two_devices = (
        train_from_seed(trainer, 200) for trainer in trainers.values()
    )
    np.testing.assert_array_equal(
        flatten_tree(one_device.progress), flatten_tree(two_devices.progress)
    )
    np.testing.assert_array_equal(
        flatten_tree(one_device.replay.transitions),
        flatten_tree(two_devices.replay.transitions),
    )
    np.testing.assert_allclose(one_device.loss_sums, two_devices.loss_sums, rtol=1e-3)
    assert one_device.progress.updates == 10


def test_discrete_ddpg_losses_do_not_depend_on_the_device_count():
    one_device, two_devices = (
        train_from_seed(make_trainer("ddpg", Cue(), device_count, update_every=24), 48)
        for device_count in (1, 2)
    )
    assert one_device.progress.updates == 2
    np.testing.assert_allclose(one_device.loss_sums, two_devices.loss_sums, rtol=1e-4)


def test_seeds_give_different_parameters_and_episodes(trainers):
    first, second = (train_from_seed(trainers[1], 1, seed) for seed in (0, 1))
    assert (
        flatten_tree(first.learner_state) != flatten_tree(second.learner_state)
    ).any()
    assert (first.replay.snapshots.state != second.replay.snapshots.state).any()


def test_checkpoint_loads_on_a_different_device_count(trainers, tmp_path):
    run, state = hs.Run(tmp_path), train_from_seed(trainers[2], 200)
    checkpoint.Checkpointer(run).save(checkpoint.Checkpoint(state, 0, 0.0))
    loaded_state = checkpoint.load_latest(run, trainers[1]).state
    np.testing.assert_array_equal(flatten_tree(loaded_state), flatten_tree(state))
    assert trainers[1].advance(loaded_state, 700).progress.steps >= 700


def test_update_and_epsilon_schedules_do_not_depend_on_the_env_count():
    for envs in (1, 8):
        settings = {
            "envs": envs,
            "update_every": 16,
            "epsilon_steps": 960,
            "replay": 960,
        }
        trainer = make_trainer("vdn", Cue(), epsilon_end=0.0, **settings)
        state = train_from_seed(trainer, 480)
        assert (state.progress.steps, state.progress.updates) == (480, 30)
        assert trainer.learner.get_epsilon(state.progress.steps) == pytest.approx(0.5)


def test_whole_episodes_are_stored_from_their_start_with_a_zero_carry():
    trainer = make_trainer("vdn", Clock(limit=7), whole_episodes=True, chunk=2)
    replay = train_from_seed(trainer, 8 * 7 * 3).replay
    times = replay.snapshots.obs[:3, ..., 0, 0]
    np.testing.assert_array_equal(times, np.broadcast_to(np.arange(8), times.shape))
    assert replay.transitions.valid[:3].all()
    assert not replay.carry.hidden.any()


def test_nan_observation_error_reports_the_step():
    class NanObservation(Clock):
        def observe(self, time):
            view = super().observe(time)
            return view._replace(obs=jnp.where(time == 8, jnp.nan, view.obs))

    # Eight environments reach their ninth step together: 8 * 9 = 72.
    with pytest.raises(TrainingError, match="step 72: the observation is NaN"):
        train_from_seed(
            make_trainer("vdn", NanObservation(limit=20), 2, update_every=96), 1000
        )


def test_loss_overflow_error_reports_the_loss():
    class HugeReward(Clock):
        def reward(self, time):
            return jnp.float32(1e30)

    with pytest.raises(TrainingError, match="step 48: the td_loss is NaN or infinite"):
        train_from_seed(
            make_trainer("vdn", HugeReward(limit=20), update_every=48), 1000
        )


@pytest.mark.parametrize(
    ("envs", "batch", "expected_size"), [(32, 32, 2), (1, 32, 1), (32, 4, 1), (6, 9, 1)]
)
def test_mesh_size_is_limited_by_the_env_count_and_batch_size(
    envs, batch, expected_size
):
    assert (
        select_mesh(ValueSettings(envs=envs, batch=batch), require_devices(2)).size
        == expected_size
    )


@pytest.mark.parametrize("method", ["elp", "mappo", "dial", "maddpg"])
def test_memory_estimate_matches_the_training_state(method):
    trainer = make_trainer(method, Cue())
    memory = estimate_run_memory(trainer.task, trainer.learner, trainer.settings)
    shapes = trainer.get_state_shapes()
    assert memory.replay_bytes == count_bytes(shapes.replay)
    assert memory.learner_bytes == count_bytes(shapes.learner_state)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        (
            "vdn",
            {
                "learning_rate": 0.1,
                "discount": 0.5,
                "update_every": 12,
                "epsilon_steps": 9,
            },
        ),
        (
            "ippo",
            {"clip": 1e-3, "gae_lambda": 0.2, "anneal_to": 0.5, "anneal_steps": 9},
        ),
    ],
)
def test_new_traced_settings_reuse_the_program_and_match_a_new_trainer(method, changes):
    trainer, new_trainer = (make_trainer(method, Cue(), **x) for x in ({}, changes))

    def train(trainer):
        return flatten_tree(trainer.advance(trainer.init(0), 300).learner_state)

    original, executable = train(trainer), trainer.start_compilation()
    trainer.set_settings(new_trainer.settings)
    np.testing.assert_array_equal(changed := train(trainer), train(new_trainer))
    assert trainer.start_compilation() is executable
    assert not np.allclose(changed, original)
