"""Each example learns, resumes exactly, and exports with `load_policy`'s actions."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import toy_plugins
from toys import EXAMPLES, SMALL, Cue, bool_array, drop_seconds

import halfsight as hs
from halfsight.api.resume import Resumer
from halfsight.api.train import resolve_arguments
from halfsight.cli.main import main
from halfsight.storage.run_creation import create_run_directories
from halfsight.storage.run_directory import read_device_count

ATTENTION = f"{EXAMPLES}/attention.py:Attention"
PREDICT_STATE = f"{EXAMPLES}/predict_state.py:PredictState"
TOP_K = f"{EXAMPLES}/top_k.py:TopK"
HAPPO = f"{EXAMPLES}/happo.py:Happo"


def assert_export_matches_policy(run, path, **plugins):
    policy = hs.load_policy(run, **plugins)
    session = onnxruntime.InferenceSession(hs.export(run, out=path, **plugins))
    spec, rng = policy.spec, np.random.default_rng(0)
    carry, memory = policy.reset(), np.zeros(session.get_inputs()[-1].shape, np.float32)
    legal, all_actions = np.ones((spec.agents, spec.actions), bool), []
    for obs in rng.normal(size=(20, spec.agents, spec.obs_size)).astype(np.float32):
        expected, carry = policy.act(obs, legal, carry)
        actions, memory = session.run(
            None, {"obs": obs, "legal": legal, "memory": memory}
        )
        np.testing.assert_allclose(actions, expected, atol=1e-4)
        all_actions.append(actions)
    return all_actions


class TargetCue(Cue):
    """`Cue`, whose first feature is declared as a set of one entity."""

    def __init__(self):
        super().__init__(delay=2)
        self.spec = dataclasses.replace(self.spec, sets=[(0, 1, 1)])


class Relay(hs.Task):
    """One step. A random agent observes a bit, which all three must output."""

    spec = hs.Spec(agents=3, obs_size=2, state_size=1, actions=2, limit=1)

    def start(self, key):
        return jax.random.randint(key, 2, 0, jnp.array([2, 3]))

    def advance(self, env_state, actions, key):
        reward = (actions == env_state[0]).mean(dtype=float)
        return env_state, hs.Outcome(reward, *bool_array(1, 0))

    def observe(self, env_state):
        bit, observer = env_state
        sign, is_observer = 2 * bit.astype(float) - 1, jnp.arange(3) == observer
        obs = jnp.stack(
            [jnp.where(is_observer, sign, 0.0), jnp.where(is_observer, 1.0, -1.0)], 1
        )
        return hs.View(obs, sign[None], jnp.ones((3, 2), bool), bool_array(1, 1, 1))

    def oracle_route(self, obs):
        return jnp.full(3, obs[:, 1].argmax())


VALUE_SETTINGS = {
    "batch": 16,
    "replay": 2000,
    "update_every": 16,
    "epsilon_steps": 2000,
}
CASES = {
    "attention-predict_state": (
        "vdn",
        TargetCue(),
        {"network": ATTENTION, "auxiliary_loss": PREDICT_STATE},
        VALUE_SETTINGS | {"network_options": {"hidden_size": 16}},
        {"return": 2},
    ),
    "top_k": (
        "ippo",
        Relay(),
        {"channel": TOP_K},
        {"recurrent": False, "epochs": 4},
        {"return": 1, "routing_accuracy": 1},
    ),
    "happo": (HAPPO, Cue(delay=0), {}, {}, {"return": 2}),
}


@pytest.mark.parametrize("name", CASES)
def test_example_learns_resumes_exactly_and_exports(name, tmp_path):
    method, task, components, settings, minimum_scores = CASES[name]
    settings = settings | {"envs": 16, "chunk": 6, "width": 16, "anneal_steps": 1}
    settings |= {"optimiser": "adam", "learning_rate": 5e-3, "anneal_to": 1}
    layer = {"method": components | settings, "eval": {"every": 3000, "episodes": 32}}
    experiment, _ = resolve_arguments(method, task, None, layer)
    # One resumer compiles the program once for all three calls.
    resumer, runs = Resumer(lambda status: None), []
    for budgets in ([6000], [3000, 6000]):
        with create_run_directories(experiment, tmp_path / str(len(runs))) as [run]:
            runs.append(run)
        for steps in budgets:
            resumer.resume_runs([run], task, steps, experiment.plugins)
    assert read_device_count(run) == jax.device_count()
    first_row, *_, last_row = run.metrics
    assert first_row["return"] < minimum_scores["return"]
    assert all(last_row[key] >= score for key, score in minimum_scores.items()), (
        last_row
    )
    assert drop_seconds(run.metrics) == drop_seconds(runs[0].metrics)
    components = {k: x for k, x in components.items() if k != "auxiliary_loss"}
    plugins = {"method": method, "settings": {"method": components}}
    actions = assert_export_matches_policy(run, tmp_path / "policy.onnx", **plugins)
    assert len(np.unique(actions)) > 1


def test_every_example_is_tested_and_under_100_lines():
    files = list(EXAMPLES.glob("*.py"))
    assert {file.stem for file in files} == set("-".join(CASES).split("-"))
    assert max(file.read_text().count("\n") for file in files) < 100


def test_commands_need_each_plugin_again_and_never_import_it(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(toy_plugins.__file__, "parts.py")
    flags = [
        "--method.network=parts.py:FeedForward",
        "--method.channel=parts.py:Broadcast",
    ]
    small = [f"--method.{key}={value}" for key, value in SMALL.items()]
    train = [
        "train",
        "maddpg",
        "spread/classic",
        "--steps=400",
        "--out=run",
    ]
    options = [
        "--method.network-options.size=3",
        "--eval.every=400",
        "--eval.episodes=2",
    ]
    options += ["--method.optimiser=adam", "--method.share-weights=false"]
    assert main([*train, *flags, *small, *options]) == 0
    Path("parts.py").rename("moved.py")
    Path("parts.py").write_text("open('import_marker', 'w')")
    commands = [
        ["eval", "run", "--episodes=2"],
        ["watch", "run", "--out=episode.gif"],
        ["export", "run", "--out=policy.onnx"],
        ["resume", "run", "--steps=800"],
        ["train", *train[1:3], "--config=run/seed-0/config.toml"],
    ]
    for command in commands:
        capsys.readouterr()
        assert main(command) == 2
        assert (
            f"--method.channel {tmp_path}/parts.py:Broadcast" in capsys.readouterr().err
        )
    assert not Path("import_marker").exists()

    moved_flags = [flag.replace("parts", "moved") for flag in flags]
    for command in commands[:2]:
        assert main([*command, *moved_flags]) == 0
    assert "another version" not in capsys.readouterr().err
    assert main([*commands[0], moved_flags[0].replace("FeedForward", "Recurrent")]) == 2
    assert "FeedForward, not" in capsys.readouterr().err
    classes = {"network": toy_plugins.FeedForward, "channel": toy_plugins.Broadcast}
    assert_export_matches_policy("run", "policy.onnx", settings={"method": classes})


def test_batched_seeds_of_a_local_class_with_a_nested_carry(tmp_path):
    class Local(toy_plugins.Recurrent):
        pass

    classes = {"method": {"network": Local, "channel": toy_plugins.Delayed}}
    settings = {"method": classes["method"] | SMALL | {"update_every": 24}}
    settings["eval"] = {"every": 100, "episodes": 2}
    runs = hs.train_seeds(
        "ow-qmix",
        Cue(),
        seeds=range(4),
        seeds_per_device=2,
        steps=100,
        out=tmp_path,
        settings=settings,
    )
    assert len({run.metrics[-1]["td_loss"] for run in runs}) == 4
    with pytest.raises(hs.UsageError, match=r"Local.*\nPass the class itself"):
        hs.load_policy(runs[0])
    assert hs.load_policy(runs[0], settings=classes).reset().hidden["trace"].shape == (
        2,
        4,
    )
