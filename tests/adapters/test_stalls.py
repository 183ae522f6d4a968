"""Environments that block: commands and workers still end, and stalls are reported."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import psutil
import pytest
import safetensors.numpy
from toys import KEY
from waiting import wait_until

import halfsight as hs
from halfsight.storage import checkpoint
from halfsight.tasks.vector import pool
from halfsight.tasks.vector.subprocess_env import request_stop
from halfsight.utils import stalls

TASK = f"pettingzoo/{Path(__file__).with_name('blocking_env.py')}:BlockingEnv"
CONFIG = """steps = 1e9
method = {{ width = 8, envs = 2, batch = 2, chunk = 2, replay = 8, optimiser = "adam" }}
eval = {{ every = 100, episodes = 2 }}
task = {{ directory = "{directory}", workers = 1 }}
"""
# The command, with shorter timeouts. A background job inherits SIGINT as ignored.
COMMAND = """import signal
from halfsight.cli.main import main
from halfsight.utils import interrupts
from halfsight.tasks.vector import pool
signal.signal(signal.SIGINT, signal.default_int_handler)
pool.STOP_TIMEOUT = pool.CLOSE_TIMEOUT = 0.5
interrupts._EXIT_TIMEOUT = {exit_timeout}
main()
"""


def find_live_processes(directory):
    processes = []
    for file in directory.glob("*.pid"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(file.stem))
            if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


class Command:
    def __init__(self, directory):
        self._directory = directory
        self._log_file = directory / "log.txt"
        self.process = None

    def start(self, *arguments, exit_timeout=60, core_count=1):
        program = COMMAND.format(exit_timeout=exit_timeout)
        variables = {
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            "JAX_NUM_CPU_DEVICES": str(core_count),
        }
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, arguments)],
                stderr=log,
                env=os.environ | variables,
            )

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def stop(self, signal_number, blocked_method):
        """Signal the blocked command, wait for its workers, and return its status."""
        self.wait_until((self._directory / f"{blocked_method}.blocked").exists)
        self.process.send_signal(signal_number)
        status = self.process.wait(50)
        wait_until(lambda: not find_live_processes(self._directory), 50)
        return status


@pytest.fixture
def command(tmp_path):
    yield (command := Command(tmp_path))
    for process in filter(None, [command.process, *find_live_processes(tmp_path)]):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def vector_env(tmp_path, monkeypatch):
    """A vector environment whose timeouts are shortened after its worker starts."""
    vector_env = hs.make_task(TASK, directory=str(tmp_path), workers=1).batched(1)
    vector_env.env_states = vector_env.start(KEY[None])
    for name in ("STOP_TIMEOUT", "CLOSE_TIMEOUT"):
        monkeypatch.setattr(pool, name, 0.2)
    monkeypatch.setattr(stalls, "STALL_WARNING_SECONDS", 0.2)
    yield vector_env
    vector_env.close()
    wait_until(lambda: not find_live_processes(tmp_path))


def step_env(vector_env):
    return vector_env.advance(vector_env.env_states, jnp.zeros((1, 2), int), KEY[None])[
        1
    ]


@pytest.mark.parametrize("subcommand", ["train", "study"])
def test_sigterm_ends_blocked_training_and_keeps_a_valid_checkpoint(
    subcommand, command, tmp_path
):
    config, out = tmp_path / "config.toml", tmp_path / "out"
    grid = f'methods = ["vdn"]\ntasks = ["{TASK}"]\n' * (subcommand == "study")
    config.write_text(grid + CONFIG.format(directory=tmp_path))
    arguments = [config] if subcommand == "study" else ["vdn", TASK, "--config", config]
    command.start(subcommand, *arguments, "--out", out)
    command.wait_until(lambda: any(out.rglob("checkpoint.safetensors")))
    run = hs.Run(next(out.rglob("seed-0")))
    command.wait_until(lambda: len(run.metrics) > 2)
    (tmp_path / "step").write_text("block")
    assert command.stop(signal.SIGTERM, "step") == 143
    assert "step() in process" in command.log
    assert "To continue" in command.log
    assert "progress.steps" in safetensors.numpy.load_file(run.checkpoint_file)
    assert not (run.path / "error.txt").exists()


@pytest.mark.parametrize(
    ("signal_number", "core_count", "expected_status"),
    [(signal.SIGINT, 1, 130), (signal.SIGINT, 2, 130), (signal.SIGKILL, 1, -9)],
)
def test_eval_and_its_workers_exit_when_native_code_blocks(
    signal_number, core_count, expected_status, command, tmp_path
):
    (tmp_path / "reset").write_text("worker:hold_gil")
    arguments = ("eval", "random", TASK, "--episodes", 2, "--task.directory", tmp_path)
    command.start(*arguments, "--task.workers", 1, core_count=core_count)
    assert command.stop(signal_number, "reset") == expected_status
    assert "JaxRuntimeError" not in command.log


def test_sigterm_ends_a_command_whose_in_process_env_blocks_in_close(command, tmp_path):
    for method in ("step", "close"):
        (tmp_path / method).write_text("block")
    arguments = ("train", "vdn", TASK, "--task.directory", tmp_path)
    command.start(*arguments, "--out", tmp_path / "out", exit_timeout=0.5)
    assert command.stop(signal.SIGTERM, "step") == 143
    assert "after SIGTERM, at:" in command.log
    assert "blocking_env.py" in command.log


def test_slow_env_exceeds_stop_timeout_and_run_is_still_saved(
    tmp_path, monkeypatch, caplog
):
    def stop_training(status):
        if status.steps > 0:
            monkeypatch.setattr(pool, "STOP_TIMEOUT", 0.0)
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 1000)
    (tmp_path / "step").write_text("worker:slow")
    (config := tmp_path / "config.toml").write_text(CONFIG.format(directory=tmp_path))
    with pytest.raises(hs.Interrupted):
        hs.train("vdn", TASK, config=config, out=tmp_path, progress=stop_training)
    tensors = safetensors.numpy.load_file(hs.Run.open(tmp_path).checkpoint_file)
    assert tensors["progress.steps"] > 0
    assert "killed" not in caplog.text


def test_blocked_step_logs_warnings_and_is_killed_only_after_a_stop(
    vector_env, tmp_path, caplog
):
    def stop_after_warnings():
        wait_until(lambda: caplog.text.count("Still waiting") >= 3)
        request_stop(vector_env.task)

    (tmp_path / "step").write_text("block")
    threading.Thread(target=stop_after_warnings, daemon=True).start()
    with pytest.raises(pool.StallError, match=r"step\(\) in process"):
        step_env(vector_env)
    assert caplog.text.count("Still waiting") >= 3


def test_blocked_close_is_reported_and_killed(vector_env, tmp_path, caplog):
    (tmp_path / "close").write_text("block")
    vector_env.close()
    assert "did not close" in caplog.text
    assert not find_live_processes(tmp_path)
    with pytest.raises(hs.TrainingError, match="The batch is closed"):
        step_env(vector_env)


def test_crash_is_reported_when_a_forked_child_holds_the_pipe_open(
    vector_env, tmp_path
):
    (tmp_path / "step").write_text("crash")
    with pytest.raises(hs.TrainingError, match="process ended, with status 3"):
        step_env(vector_env)


def test_report_stall_logs_the_location_of_the_calling_thread(monkeypatch, caplog):
    monkeypatch.setattr(stalls, "STALL_WARNING_SECONDS", 0.01)
    with stalls.report_stall("The probe"):
        wait_until(lambda: "in wait_until" in caplog.text)
    assert "The probe has not finished" in caplog.text
