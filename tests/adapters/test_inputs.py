"""Large offsets survive float32, and a state that no method reads is not stored."""

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from python_envs import UNIX_TIME, TimestampEnv
from toys import KEY, SMALL, Cue, make_trainer

import halfsight as hs
from halfsight.config.experiment import resolve_experiment
from halfsight.runner.training_task import build_training_task


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    method = SMALL | {"recurrent": False, "update_every": 24, "td_lambda": 0}
    settings = {"method": method, "eval": {"episodes": 4, "every": 4000}}
    out = tmp_path_factory.mktemp("timestamp")
    return hs.train("vdn", TimestampEnv, steps=4000, out=out, settings=settings)


def test_signal_under_a_large_offset_is_learned(run):
    assert run.metrics[-1]["return"] == 10


def test_evaluation_task_uses_the_offsets_of_the_policy(run):
    # The new task's probe would find an offset 300 lower, which hides the sign.
    scores = hs.evaluate(run, lambda: TimestampEnv(amplitude=190.0), episodes=4)
    assert scores["return"] == 10


def test_policy_and_export_take_raw_observations(run, tmp_path):
    policy = hs.load_policy(run)
    session = onnxruntime.InferenceSession(hs.export(run, out=tmp_path / "p.onnx"))
    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    for sign in (0, 1):
        obs = np.array([[UNIX_TIME + 60 * sign - 30, 0.1]] * 2)
        assert policy.act(obs, None, policy.reset())[0].tolist() == [sign, sign]
        inputs = {"obs": obs, "legal": np.ones((2, 2), bool), "memory": memory}
        assert session.run(None, inputs)[0].tolist() == [sign, sign]


def test_steps_and_user_methods_get_raw_observations():
    task = hs.make_task(TimestampEnv)
    env_state, step = task.reset(KEY)
    assert abs(step.obs[:, 0] - UNIX_TIME).tolist() == pytest.approx([30, 30], abs=1e-3)
    assert abs(step.state[0] - UNIX_TIME) == pytest.approx(30, abs=1e-3)
    view = task.observe(env_state)
    rewards = jax.jit(task.intrinsic_reward)(view, view.obs)
    assert abs(rewards).tolist() == pytest.approx([60, 60], abs=1e-3)


@pytest.mark.parametrize(("centre", "amplitude"), [(4.5e6, 10.0), (0.3, 0.1)])
def test_features_that_float32_resolves_have_no_offset(centre, amplitude):
    spec = hs.make_task(TimestampEnv, centre=centre, amplitude=amplitude).spec
    assert spec.obs_offsets == spec.state_offsets == ()


def test_method_without_a_mixer_network_stores_no_state(run):
    assert "replay.snapshots.state" not in safetensors.numpy.load_file(
        run.checkpoint_file
    )
    assert make_trainer("vdn", Cue()).get_state_shapes().replay.snapshots.state is None
    assert (
        make_trainer("qmix", Cue()).get_state_shapes().replay.snapshots.state
        is not None
    )


def test_state_is_not_read_if_the_method_does_not_need_it():
    def get_state(method):
        experiment = resolve_experiment(method, "custom/factory/TimestampEnv")
        return build_training_task(experiment, TimestampEnv).reset(KEY)[1].state[0]

    assert get_state("ippo") == 0
    assert get_state("mappo") == pytest.approx(UNIX_TIME, abs=31)


def test_whole_episodes_need_a_known_step_limit(tmp_path):
    settings = {"method": {"whole_episodes": True}}
    with pytest.raises(hs.UsageError, match=r"whole_episodes.*--task\.step-limit"):
        hs.train("vdn", TimestampEnv, out=tmp_path, settings=settings)
