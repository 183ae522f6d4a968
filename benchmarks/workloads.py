"""The training commands that compare Halfsight with JaxMARL, on any hardware."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from process_usage import HALFSIGHT_COMMAND
from training_process import Command

PEER_WORKER = Path(__file__).with_name("peer_worker.py").resolve()
_ADAM_SETTINGS = {"optimiser": "adam", "quick_start": False}
MATCHED_SETTINGS = {
    "qmix": _ADAM_SETTINGS | {
        "envs": 16, "chunk": 128, "batch": 32, "update_every": 256, "width": 64,
        "mixer_width": 32, "hyper_width": 64, "replay": 65_536,
    },
    "mappo": _ADAM_SETTINGS | {
        "envs": 128, "chunk": 128, "epochs": 4, "minibatches": 4, "width": 128,
        "critic_width": 128, "recurrent": True, "central_critic_recurrent": True,
    },
}  # fmt: skip
_JAXMARL_QMIX = {
    "HIDDEN_SIZE": 64, "MIXER_EMBEDDING_DIM": 32, "MIXER_HYPERNET_HIDDEN_DIM": 64,
    "BUFFER_SIZE": 512, "LEARNING_STARTS": 0, "TEST_DURING_TRAINING": False,
}  # fmt: skip
_JAXMARL_NARROW_MAPPO = {
    "FC_DIM_SIZE": 64,
    "GRU_HIDDEN_DIM": 64,
    "NUM_ENVS": 64,
    "NUM_STEPS": 32,
}
CONTENDERS = {
    "mappo-narrow": ("MAPPO/mappo_rnn_smax.py", _JAXMARL_NARROW_MAPPO),
    "mappo": ("MAPPO/mappo_rnn_smax.py", {}),
    "pqn-narrow": (
        "QLearning/pqn_vdn_rnn.py",
        {"HIDDEN_SIZE": 128, "TEST_INTERVAL": 0.01},
    ),
}


class Workload(NamedTuple):
    command: Command
    first_timed_step: int = 6000
    """By this step, compilation has ended and updates have begun."""


def make_workload(
    method: str, task: str, settings: dict[str, Any], seed_count: int = 1
) -> Workload:
    """Return a workload that trains indefinitely, and evaluates only at step 0."""
    evaluation = {"every": 1e9, "episodes": 1}
    arguments = {
        "method": method,
        "task": task,
        "seeds": list(range(seed_count)),
        "seeds_per_device": seed_count,
        "settings": {"steps": 1e9, "eval": evaluation} | settings,
    }
    return Workload([sys.executable, PEER_WORKER, "halfsight", json.dumps(arguments)])


def make_race_command(map_name: str, seed: int) -> Command:
    return [*HALFSIGHT_COMMAND, "train", "mappo", f"smax/{map_name}", "--seeds", seed]


class JaxMarl(NamedTuple):
    """An interpreter that has JaxMARL, and a clone of its repository."""

    python: str
    clone: str

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--jaxmarl-python", type=os.path.abspath, default=sys.executable)
        add("--jaxmarl-clone", type=os.path.abspath, required=True)

    def make_command(
        self, script: str, map_name: str, seed: int = 0, **settings: Any
    ) -> Command:
        overrides = {"MAP_NAME": map_name, **settings}
        if script.startswith("QLearning"):
            config = "pqn_vdn_rnn_smax" if "pqn" in script else "ql_rnn_smax"
            arguments = [f"+alg={config}", "WANDB_MODE=offline", "SAVE_PATH=null"]
            arguments += [f"alg.{key}={value}" for key, value in overrides.items()]
        else:
            arguments = [f"{key}={value}" for key, value in overrides.items()]
        path = Path(self.clone, "baselines", script)
        return [self.python, PEER_WORKER, "jaxmarl", path, f"SEED={seed}", *arguments]

    def make_race_command(self, contender: str, map_name: str, seed: int) -> Command:
        script, settings = CONTENDERS[contender]
        return self.make_command(script, map_name, seed, **settings)

    def make_equal_workloads(
        self, method: str, seed_count: int = 1
    ) -> tuple[Workload, Workload]:
        """Return Halfsight's workload and JaxMARL's. Only QMIX batches seeds."""
        settings = {"method": MATCHED_SETTINGS[method]}
        workload = make_workload(method, "smax/2s3z", settings, seed_count)
        if method == "mappo":
            return workload, Workload(
                self.make_command("MAPPO/mappo_rnn_smax.py", "2s3z")
            )
        command = self.make_command("QLearning/qmix_rnn.py", "2s3z", **_JAXMARL_QMIX)
        # It makes no update until it has 32 rollouts.
        return workload, Workload([*command, f"NUM_SEEDS={seed_count}"], 70_000)


def get_versions(python: str, packages: str) -> str:
    command = [python, PEER_WORKER, "versions", *packages.split()]
    return subprocess.check_output(command, text=True).strip()
