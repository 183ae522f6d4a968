"""Runs written by each released format must open, whole, in every later release.

The directories under `stored` are never regenerated. The release that wrote a run also
wrote its `actions.json`, the policy's actions on the observations below, and any
`expected.json`: its scores on two episodes, and its last row after 24 more steps.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

import halfsight as hs
from halfsight.config.experiment import read_config, resolve_experiment
from halfsight.methods.registry import find_method
from halfsight.storage import checkpoint
from halfsight.training.devices import make_mesh
from halfsight.training.trainer import Trainer

STORED = Path(__file__).with_name("stored")
FORMAT_1 = STORED / "format-1"
STUDY_CELL = "study/game-two-step/qmix,mixer=gated.py-Gated"
TASKS = {
    "vdn-pettingzoo": f"pettingzoo/{FORMAT_1}/counter.py:Counter",
    "qmix-unequal-dicts": f"pettingzoo/{FORMAT_1}/camera.py:Camera",
}
SETTINGS = {
    f"{STUDY_CELL}/seed-0": {"method": {"mixer": f"{FORMAT_1}/gated.py:Gated"}},
}
parametrise_oldest_runs = pytest.mark.parametrize(
    "name", [f"format-1/{method}" for method in ("elp", "maddpg-m", "mappo")]
)
parametrise_stored_runs = pytest.mark.parametrize(
    "name",
    sorted(
        file.parent.relative_to(FORMAT_1).as_posix()
        for file in FORMAT_1.rglob("expected.json")
        if file.parent.name != "seed-1"
    ),
)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def make_observations(spec):
    shape = (8, spec.agents, spec.obs_size)
    return np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape)


def compute_actions(policy):
    memory, all_actions = policy.reset(), []
    for obs in make_observations(policy.spec):
        actions, memory = policy.act(obs, None, memory)
        all_actions.append(actions.tolist())
    return all_actions


def run_exported_policy(path, spec):
    session = onnxruntime.InferenceSession(path)
    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    legal, all_actions = np.ones((spec.agents, spec.actions), bool), []
    for obs in make_observations(spec).astype(np.float32):
        inputs = {"obs": obs, "legal": legal, "memory": memory}
        actions, memory = session.run(None, inputs)
        all_actions.append(actions)
    return all_actions


@parametrise_stored_runs
def test_stored_run_evaluates_exports_and_resumes_as_in_its_release(name, tmp_path):
    run = hs.Run(shutil.copytree(FORMAT_1 / name, tmp_path / "run"))
    task, expected = TASKS.get(name), read_json(run.path / "expected.json")
    scores = hs.evaluate(run, task, episodes=2)
    if name == "cw-qmix-medium":
        # The release reported no routing accuracy for the value methods.
        assert 0 <= scores.pop("routing_accuracy") <= 1
    assert scores == pytest.approx(expected["eval"], rel=1e-3)

    exported = hs.export(run, out=tmp_path / "policy.onnx")
    np.testing.assert_allclose(
        run_exported_policy(exported, hs.load_policy(run).spec),
        read_json(run.path / "actions.json"),
        atol=1e-5,
    )

    stored_rows = run.metrics
    steps = stored_rows[-1]["step"] + 24
    hs.resume(run, task, steps=steps, settings=SETTINGS.get(name))
    assert run.metrics[: len(stored_rows)] == stored_rows
    # The losses of later updates depend on the optimiser state and on replay.
    actual = {key: run.metrics[-1][key] for key in expected["resumed"]}
    assert actual == pytest.approx(expected["resumed"], rel=1e-2, abs=1e-6)


@parametrise_oldest_runs
def test_stored_policy_gives_its_recorded_actions(name):
    expected = json.loads((STORED / name / "actions.json").read_text())
    np.testing.assert_allclose(
        compute_actions(hs.load_policy(STORED / name)), expected, atol=1e-5
    )


@parametrise_oldest_runs
def test_stored_checkpoint_loads_with_its_recorded_settings(name):
    run = hs.Run.open(STORED / name)
    method, task_name = (run.config["run"][key] for key in ("method", "task"))
    settings = resolve_experiment(
        method, task_name, read_config(run.config_file, method)
    ).method
    task = run.make_task()
    learner = find_method(method).learner(task, settings)
    trainer = Trainer(task, learner, settings, make_mesh(jax.devices()[:1]))
    state = checkpoint.load(run.checkpoint_file, trainer).state
    assert state.progress.steps == run.metrics[-1]["step"]
    controller = hs.load_policy(run.path).controller
    jax.tree.map(
        np.testing.assert_array_equal,
        learner.get_controller(state.learner_state),
        controller,
    )


def test_interrupted_stored_run_resumes_to_its_budget(tmp_path):
    stored = hs.Run(STORED / "format-1/mappo")
    [run] = hs.resume(shutil.copytree(stored, tmp_path / "copy"))
    assert run.metrics[: len(stored.metrics)] == stored.metrics
    assert stored.metrics[-1]["step"] < run.config["steps"] <= run.metrics[-1]["step"]


def test_setting_missing_from_a_stored_run_takes_its_default(tmp_path):
    run = hs.Run(shutil.copytree(STORED / "format-1" / "maddpg-m", tmp_path / "run"))
    config = run.config_file.read_text(encoding="utf-8")
    assert "set_width" not in config
    edited_config = config.replace("agents = 3", "agents = 6").replace(
        "spread/unicast", "spread/broadcast"
    )
    run.config_file.write_text(edited_config, encoding="utf-8")
    experiment = run.load_experiment()
    recipe = resolve_experiment(*run.get_method_and_task(), {"task": {"agents": 6}})
    assert (recipe.task.intrinsic_credit, experiment.task.intrinsic_credit) == (
        "own",
        "team",
    )
    assert recipe.method.set_width > experiment.method.set_width == 0


def test_stored_smax_episodes_restart_under_an_observation_wrapper():
    from jaxmarl.wrappers.baselines import JaxMARLWrapper

    class Doubled(JaxMARLWrapper):
        def reset(self, key):
            obs, state = self._env.reset(key)
            return jax.tree.map(lambda x: 2 * x, obs), state

        def step(self, key, state, actions):
            obs, *results = self._env.step(key, state, actions)
            return jax.tree.map(lambda x: 2 * x, obs), *results

    run = hs.Run(FORMAT_1 / "pqn-smax")
    task, settings = (
        hs.make_task(lambda: Doubled(run.make_task().env)),
        run.load_experiment().method,
    )
    learner = find_method("pqn").learner(task, settings)
    trainer = Trainer(task, learner, settings, make_mesh(jax.devices()[:1]))
    state = checkpoint.load(run.checkpoint_file, trainer).state
    assert state.collector_state.awaiting_final_obs.all()
    assert state.progress.steps == run.metrics[-1]["step"]
