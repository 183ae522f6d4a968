"""Uses every dependency and extra through the product, in the working directory."""

import os
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnxruntime
from packaging.requirements import Requirement
from packaging.version import Version

import halfsight as hs
from halfsight.cli.main import main
from halfsight.studies import slurm

SETTINGS = {
    "method": {"width": 8, "envs": 4, "chunk": 4, "optimiser": "adam"},
    "eval": {"every": 100, "episodes": 2},
}


def check_versions_are_lowest() -> None:
    """A bound that another requirement overrides would never be exercised."""
    for requirement in map(Requirement, metadata.requires("halfsight") or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": "all"}):
            continue
        installed = Version(metadata.version(requirement.name))
        for bound in requirement.specifier:
            if bound.operator == ">=" and installed != Version(bound.version):
                sys.exit(f"{requirement} resolves to {installed}. Raise the bound.")


def run_command(*arguments: Any) -> None:
    assert main(list(map(str, arguments))) == 0, arguments


def train_resume_and_export() -> None:
    for method in ("elp", "mappo"):
        options = {"steps": 200, "tensorboard": True, "settings": SETTINGS}
        run = hs.train(method, "game/two-step", out=f"runs/{method}", **options)
        assert any(run.path.glob("tensorboard/*"))
        run_command("export", run.path, "--out", "policy.onnx")
        compare_exported_policy(hs.load_policy(run.path), "policy.onnx")
    run_command("resume", run.path, "--steps", 400)
    assert run.metrics[-1]["step"] >= 400


def compare_exported_policy(policy: Any, file: str) -> None:
    session, spec = onnxruntime.InferenceSession(file), policy.spec
    memory, carry = np.zeros(session.get_inputs()[2].shape, np.float32), policy.reset()
    legal = np.ones((spec.agents, spec.actions), bool)
    shape = (20, spec.agents, spec.obs_size)
    for obs in np.random.default_rng(0).standard_normal(shape, np.float32):
        inputs = {"obs": obs, "legal": legal, "memory": memory}
        actual, memory = session.run(None, inputs)
        expected, carry = policy.act(obs, legal, carry)
        np.testing.assert_array_equal(actual, expected)


def report_and_watch() -> None:
    run_command("report", "runs", "--out", "report")
    assert Path("report/index.html").exists()
    run_command("watch", "random", "battle/3m", "--out", "battle.gif")


class GymEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2)
    action_space = observation_space

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return (0, 1), {}

    def step(self, action: Any) -> Any:
        return (1, 0), 3.0, True, False, {}


def make_pettingzoo_env() -> Any:
    return hs.as_pettingzoo("game/two-step")


def use_adapters() -> None:
    hs.train("vdn", GymEnv, steps=100, out="gym", settings=SETTINGS)
    assert hs.evaluate("random", make_pettingzoo_env, episodes=1)["episode_length"] == 2
    scores = hs.evaluate("random", "jaxmarl/MPE_simple_spread_v3", episodes=1)
    assert scores["return"] < 0


def tune_settings() -> None:
    """Train enough trials for the sampler's model, and for the pruner, to be used."""
    settings = SETTINGS | {"eval": {"every": 20, "episodes": 2}}
    options = {"steps": 100, "out": "tuned", "parallel": 1, "settings": settings}
    result = hs.tune("vdn", "game/two-step", trials=10, **options)
    assert len(result.trials) == 10
    assert "learning_rate" in result.config_file.read_text()


def submit_study() -> None:
    """Submit through submitit to mock commands that accept a job and never run it."""
    (commands := Path("bin")).mkdir()
    for name in ("sbatch", "scontrol", "squeue", "srun"):
        output = "Submitted batch job 7" if name == "sbatch" else ""
        (commands / name).write_text(f"#!/bin/sh\necho {output}\n")
        (commands / name).chmod(0o755)
    os.environ["PATH"] = f"{commands.absolute()}{os.pathsep}{os.environ['PATH']}"
    Path("study.toml").write_text(
        'methods = ["vdn"]\ntasks = ["game/two-step"]\nslurm.sbatch.gres = "gpu:1"'
    )
    slurm._POLL_INTERVAL_SECONDS = 0
    try:
        hs.study("study.toml", out="study", slurm=True)
    except hs.TrainingError as error:
        assert "job 7 ended before its run did" in str(error), error  # noqa: PT017
    script = Path("study/logs/7_submission.sh").read_text()
    assert "--gres=gpu:1" in script
    assert "wckey" not in script


if __name__ == "__main__":
    # Later Pythons have no wheels of some of the lowest versions.
    if sys.version_info[:2] == (3, 11):
        check_versions_are_lowest()
    for stage in (
        train_resume_and_export,
        report_and_watch,
        use_adapters,
        tune_settings,
        submit_study,
    ):
        start_time = time.perf_counter()
        stage()
        print(f"{stage.__name__}: passed in {time.perf_counter() - start_time:.0f} s")
