import inspect
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import tomli_w
from toys import (
    KEY,
    SMALL,
    Cue,
    drop_seconds,
    flatten_tree,
    identity_all_reduce,
    init_learner_state,
    make_learner,
    require_devices,
)

import halfsight as hs
from halfsight.cli.main import main
from halfsight.exporters.onnx_model import build_onnx_model
from halfsight.methods.registry import METHODS
from halfsight.storage import tensors
from halfsight.storage.logger import RunLogger
from halfsight.storage.policy_file import save_policy


def train_vdn(out, task=None, every=300, steps=1200, **options):
    settings = {
        "method": SMALL | {"update_every": 16},
        "eval": {"every": every, "episodes": 20},
    }
    task = task or Cue(delay=0)
    return hs.train_seeds(
        "vdn", task, steps=steps, out=out, settings=settings, **options
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_vdn(tmp_path_factory.mktemp("runs"))[0]


@pytest.fixture
def run_copy(run, tmp_path):
    return hs.Run(shutil.copytree(run.path, tmp_path / "copy"))


def test_run_opens_from_a_string_path(run):
    assert hs.Run(str(run.path)).metrics == run.metrics


def test_evaluation_interval_does_not_affect_training(run, tmp_path):
    other_run = train_vdn(tmp_path, every=500)[0]
    assert len(other_run.metrics) != len(run.metrics)
    first, second = (tensors.load(x.checkpoint_file).arrays for x in (run, other_run))
    # `loss_sums` covers only the updates since the last row.
    del first["loss_sums"], second["loss_sums"]
    np.testing.assert_array_equal(flatten_tree(first), flatten_tree(second))


def test_each_seed_gets_a_run_and_a_subset_of_the_devices(run, tmp_path):
    require_devices(2)
    queued_run, calls = hs.Run(tmp_path / "seed-0"), []

    def on_metrics(run, row):
        calls.append((run, row, queued_run.config["run"]["devices"]))

    runs = train_vdn(tmp_path, seeds=[1, 2, 0], on_metrics=on_metrics)
    assert [seed_run.config["run"]["devices"] for seed_run in runs] == [1, 1, 2]
    assert [row for source, row, _ in calls if source == runs[1]] == runs[1].metrics
    # A queued seed's device count is already recorded, so it survives an interrupt.
    assert {device_count for *_, device_count in calls} == {2}
    logs = [drop_seconds(seed_run.metrics) for seed_run in runs]
    assert logs[0] != logs[1]
    assert logs[2] == drop_seconds(run.metrics)


def test_train_has_the_keywords_of_train_seeds_and_forwards_them(monkeypatch):
    keywords = list(inspect.signature(hs.train).parameters)[3:]
    assert keywords == list(inspect.signature(hs.train_seeds).parameters)[3:]
    arguments = {name: {} for name in keywords} | {"steps": 5, "preset": "gpu"}
    module = sys.modules[hs.train.__module__]
    monkeypatch.setattr(module, "train_seeds", lambda *_, **forwarded: [forwarded])
    call = inspect.unwrap(hs.train)
    assert call("vdn", "task", seed=3, **arguments) == arguments | {"seeds": [3]}


def test_training_stops_at_the_first_evaluation_that_reaches_the_goal(tmp_path):
    run = train_vdn(tmp_path, steps=50_000, stop_at="win_rate=1")[0]
    *earlier, last = (row["win_rate"] for row in run.metrics)
    assert max(earlier) < last == 1


NAN_REWARD_TASK = """
import jax.numpy as jnp
from toys import Clock

import halfsight as hs


class NanReward(Clock):
    # The 100th training step has a NaN reward. Evaluation episodes end before it.

    def __init__(self):
        super().__init__(limit=10)

    def advance(self, time, actions, key):
        reward = jnp.where(time == 99, jnp.nan, 1.0)
        return time + 1, hs.Outcome(reward, time < 0, time < 0)
"""


def test_nan_reward_stops_the_run_and_keeps_the_last_finite_files(tmp_path, capsys):
    task_file, config_file = tmp_path / "nan_reward.py", tmp_path / "settings.toml"
    task_file.write_text(NAN_REWARD_TASK)
    settings = {"method": SMALL | {"envs": 1}, "eval": {"every": 50}}
    config_file.write_text(tomli_w.dumps(settings))
    options = ["--config", str(config_file), "--out", str(tmp_path)]
    assert main(["train", "vdn", f"jax/{task_file}:NanReward", *options]) == 1
    assert "step 100: the reward is NaN" in capsys.readouterr().err
    run = hs.Run.open(tmp_path)
    # Ten steps of a constant, unscaled reward.
    assert [row["return"] for row in run.metrics] == [10, 10]
    assert np.isfinite(flatten_tree(tensors.load(run.checkpoint_file).arrays)).all()
    assert np.isfinite(flatten_tree(hs.load_policy(run.path).controller)).all()


def test_best_policy_ranks_by_win_rate_and_then_return(run, tmp_path):
    controller = hs.load_policy(run.path).controller
    logger = RunLogger(hs.Run(tmp_path), "", 0.0)
    for index, (win_rate, episode_return) in enumerate(
        [(0.1, 9), (0.8, 2), (0.8, 3), (0.5, 9)]
    ):
        labelled_controller = jax.tree.map(
            lambda x, index=index: jnp.full_like(x, index), controller
        )
        logger.save_policies(
            labelled_controller,
            {"step": index, "win_rate": win_rate, "return": episode_return},
        )
    for name, index in (("best", 2), ("policy", 3)):
        assert set(
            flatten_tree(hs.load_policy(tmp_path / f"{name}.safetensors").controller)
        ) == {index}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("elp", {}),
        ("qmix", {"recurrent": False}),
        ("mappo", {}),
        ("dial", {"bits": 3}),
        ("rial", {}),
        ("commnet", {"exchanges": 1}),
        ("maddpg", {"share_weights": False}),
        ("meta-agent", {}),
        ("ddpg-oc", {}),
        ("maddpg-m", {"test_hold": 2, "medium": "broadcast"}),
        ("maddpg-m", {"slots": 2, "set_width": 3}),
        ("meta-agent", {"set_width": 3, "share_weights": False}),
        ("elp-plus", {"slots": 2}),
        ("qmix", {"slots": 1, "medium": "broadcast"}),
        ("elp-ppo", {}),
        ("elp", {"aim": True}),
    ],
)
def test_saved_and_exported_policies_match_the_controller(method, settings, tmp_path):
    task = hs.make_task(
        "spread/broadcast-dynamic",
        discrete="discrete" in METHODS[method].required_capabilities,
    )
    if "aim" in settings:
        task = hs.make_task("battle/2m1v_vs_3m")
    learner = make_learner(method, task, **settings)
    learner_state = learner.update_normaliser(
        init_learner_state(learner),
        hs.View(*task.batched(9).reset(KEY)[1][:4]),
        identity_all_reduce,
    )
    controller, path = (
        learner.get_controller(learner_state),
        tmp_path / "policy.safetensors",
    )
    save_policy(path, controller)
    assert not any(
        "teacher" in name or "critic" in name for name in tensors.load(path).arrays
    )
    policy = hs.load_policy(path, task=task)
    policy_memory, controller_memory = policy.reset(), controller.reset()
    act = jax.jit(lambda *arguments: controller.act(*arguments))
    model = build_onnx_model(policy.controller, method).SerializeToString()
    session, rng = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    memory = np.zeros(session.get_inputs()[2].shape, np.float32)
    for obs in rng.normal(size=(20, 3, task.spec.obs_size)):
        legal = rng.random((3, task.spec.actions)) < 0.7
        actions, policy_memory = policy.act(
            obs.tolist(), legal.astype(int), policy_memory
        )
        expected, controller_memory = act(obs, legal, controller_memory)
        np.testing.assert_allclose(actions, expected, atol=1e-6)
        feed = {"obs": obs.astype(np.float32), "legal": legal, "memory": memory}
        actions, memory = session.run(["actions", "next_memory"], feed)
        np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_policy_rejects_observations_of_the_wrong_shape(run):
    policy = hs.load_policy(run.path)
    with pytest.raises(hs.UsageError, match=r"obs of shape \(2, 2\)"):
        policy.act(np.zeros(2), None, policy.reset())


def test_evaluating_a_run_on_a_custom_task_requires_the_task(run):
    with pytest.raises(hs.UsageError, match=r"halfsight\.evaluate\("):
        hs.evaluate(run.path)
    assert hs.evaluate(run.path, Cue(delay=0), episodes=10)["episode_length"] == 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "corrupt"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'width\\":8', b'width\\":9'), "does not fit"),
        (
            lambda data: data.replace(b"greedy", b"os.cmd"),
            "does not hold a Halfsight policy",
        ),
        (
            lambda data: re.sub(rb'"format":"\d"', b'"format":"9"', data),
            "upgrade Halfsight",
        ),
    ],
)
def test_corrupt_policy_file_is_rejected(run_copy, corrupt, message):
    run_copy.policy_file().write_bytes(corrupt(run_copy.policy_file().read_bytes()))
    with pytest.raises(hs.UsageError, match=message):
        hs.load_policy(run_copy.path)


def test_import_and_make_task_do_not_configure_or_initialise_jax():
    program = """
import jax
initial_config = dict(jax.config.values)
import halfsight as hs
for name in hs.__all__:
    getattr(hs, name)
hs.make_task("battle/MMM2"), hs.make_task("spread/classic")
assert jax.config.values == initial_config
jax.config.update("jax_num_cpu_devices", 3)  # Raises if JAX has started.
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
