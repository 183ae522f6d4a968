"""Runs one library in its own interpreter, and prints its progress as JSON lines.

python peer_worker.py halfsight ARGUMENTS_AS_JSON
python peer_worker.py jaxmarl SCRIPT OVERRIDE ...
python peer_worker.py benchmarl SETTINGS_AS_JSON
python peer_worker.py versions PACKAGE ...
"""

import json
import platform
import sys
import time
import types
from importlib import metadata
from pathlib import Path
from typing import Any


def print_progress(step: Any, win_rate: Any = None) -> None:
    win_rate = None if win_rate is None else float(win_rate)
    print(
        "\n"
        + json.dumps({"time": time.time(), "step": int(step), "win_rate": win_rate}),
        flush=True,
    )


def run_halfsight(arguments_json: str) -> None:
    import halfsight as hs

    def report_first_seed(status: Any) -> None:
        if status.seed == 0:
            print_progress(status.steps)

    hs.train_seeds(**json.loads(arguments_json), progress=report_first_seed)


def run_jaxmarl(script: str, *overrides: str) -> None:
    """Run a JaxMARL script with a stub of wandb, its only logger, that prints."""

    def log(metrics: dict[str, Any], **_: Any) -> None:
        # The PPO scripts do not evaluate, and log the win rate in training.
        win_rate = metrics.get("test_returned_won_episode", metrics.get("win_rate"))
        print_progress(metrics["env_step"], win_rate)

    wandb_stub: Any = types.SimpleNamespace(init=lambda **_: None, log=log)
    sys.modules["wandb"], sys.argv = wandb_stub, [script, *overrides]
    # Its MAPPO hard-codes an initial hidden state of 128, which prevents other widths.
    source = Path(script).read_text(encoding="utf-8")
    source = source.replace('ACTORS"], 128)', 'ACTORS"], config["GRU_HIDDEN_DIM"])')
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    exec(compile(source, script, "exec"), vars(main))


def run_benchmarl(settings_json: str) -> None:
    import torch
    from benchmarl.algorithms import MaddpgConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig

    class ProgressCallback(Callback):
        def on_batch_collected(self, batch: Any) -> None:
            print_progress(self.experiment.total_frames)

        def __reduce__(self) -> Any:
            # BenchMARL pickles its callbacks, and a local class cannot be pickled.
            return Callback, ()

    settings = json.loads(settings_json)
    torch.set_num_threads(settings.pop("threads"))
    model, config = MlpConfig.get_from_yaml(), ExperimentConfig.get_from_yaml()
    model.num_cells, model.activation_class = [settings.pop("width")] * 2, torch.nn.ReLU
    vars(config).update(settings, loggers=[], evaluation=False, create_json=False)
    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
    task.config["max_steps"] = 25
    algorithm = MaddpgConfig.get_from_yaml()
    Experiment(task, algorithm, model, 0, config, callbacks=[ProgressCallback()]).run()


def print_versions(*packages: str) -> None:
    versions = [f"{name} {metadata.version(name)}" for name in packages]
    print(f"Python {platform.python_version()}", *versions, sep=", ")


if __name__ == "__main__":
    jobs = {
        "halfsight": run_halfsight,
        "jaxmarl": run_jaxmarl,
        "benchmarl": run_benchmarl,
        "versions": print_versions,
    }
    jobs[sys.argv[1]](*sys.argv[2:])
