"""An interrupted and resumed run is identical to an uninterrupted one."""

import errno
import os
import shutil
import signal
import threading
import time

import pytest
import safetensors.numpy
from toys import SMALL, drop_seconds

import halfsight as hs
from halfsight.api.resume import Resumer
from halfsight.cli.main import main
from halfsight.config.experiment import resolve_experiment
from halfsight.runner import host_loop
from halfsight.storage import checkpoint, tensors
from halfsight.storage.run_creation import create_run_directories
from halfsight.storage.run_directory import lock_directory

TASK = "jax/toys:Cue"
SETTINGS = {
    "steps": 600,
    "tensorboard": True,
    "method": SMALL
    | {"update_every": 24, "mixer": "vdn", "teacher_width": 8}
    | {"anneal_steps": 300_000, "epsilon_steps": 40_000},
    "eval": {"every": 200, "episodes": 8, "absolute": True},
}


class ResumeHarness:
    """Shares compiled programs among the tests, and passes each status to `hook`."""

    def __init__(self):
        self.resumer = Resumer(self.record_status)

    def record_status(self, status):
        if status.is_initial:
            self.resumed_step = status.steps
        self.hook(status)

    def create_run(self, directory):
        with create_run_directories(
            resolve_experiment("elp", TASK, SETTINGS), directory
        ) as [run]:
            return run

    def train(self, run, hook=lambda _: None, steps=None):
        self.hook = hook
        self.resumer.resume_runs([run], TASK, steps, {})
        return run


ORIGINAL_OFFER = checkpoint.Checkpointer.save_if_due


def offer_after_pending_write(checkpointer, snapshot):
    checkpointer._wait()
    ORIGINAL_OFFER(checkpointer, snapshot)


@pytest.fixture(scope="module")
def harness():
    with pytest.MonkeyPatch.context() as patch:
        # Checkpoint after every rollout, whatever the speed of the disk.
        patch.setattr(host_loop, "_SECONDS_PER_CALL", 1e-9)
        patch.setattr(checkpoint.Checkpointer, "save_if_due", offer_after_pending_write)
        patch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 0)
        patch.setattr(checkpoint, "MIN_RUNTIME_TO_SAVE_RATIO", 0)
        patch.setattr("halfsight.storage.curve.plot_learning_curve", lambda *_: None)
        yield ResumeHarness()


@pytest.fixture(scope="module")
def reference_run(harness, tmp_path_factory):
    return harness.train(harness.create_run(tmp_path_factory.mktemp("reference")))


def make_step_hook(step, callback):
    """Return a hook that calls `callback` once, on the first status from `step` on."""
    pending = [callback]

    def hook(status):
        if status.steps >= step and pending:
            pending.pop()()

    return hook


def raise_unexpected_error():
    raise ZeroDivisionError


def make_crashed_run(harness, directory, step):
    run = harness.create_run(directory)
    with pytest.raises(ZeroDivisionError):
        harness.train(run, make_step_hook(step, raise_unexpected_error))
    return run


def assert_runs_equal(run, expected_run):
    assert drop_seconds(run.metrics) == drop_seconds(expected_run.metrics)
    for name in ("policy.safetensors", "best.safetensors", "absolute.json"):
        assert (run.path / name).read_bytes() == (expected_run.path / name).read_bytes()
    actual, expected = (
        safetensors.numpy.load_file(x.checkpoint_file) for x in (run, expected_run)
    )
    assert all((actual[name] == expected[name]).all() for name in expected)


@pytest.mark.parametrize("step", [0, 100, 200, 450])
def test_crashed_run_resumes_exactly_without_duplicate_rows(
    harness, reference_run, step, tmp_path
):
    run = make_crashed_run(harness, tmp_path, step)
    assert_runs_equal(harness.train(run), reference_run)
    assert step <= harness.resumed_step < step + 48
    elapsed_seconds = [row["seconds"] for row in run.metrics]
    assert elapsed_seconds == sorted(elapsed_seconds)


def test_training_continues_during_a_slow_checkpoint_write(
    harness, reference_run, tmp_path, monkeypatch
):
    write_released, save = threading.Event(), tensors.save

    def save_after_release(path, *arguments):
        if path == run.checkpoint_file:
            assert write_released.wait(60)
        save(path, *arguments)

    def release_and_crash():
        write_released.set()
        raise_unexpected_error()

    monkeypatch.setattr(checkpoint.Checkpointer, "save_if_due", ORIGINAL_OFFER)
    monkeypatch.setattr(tensors, "save", save_after_release)
    run = harness.create_run(tmp_path)
    with pytest.raises(ZeroDivisionError):
        harness.train(run, make_step_hook(250, release_and_crash))
    assert_runs_equal(harness.train(run), reference_run)
    assert harness.resumed_step == 0


def test_resume_discards_partial_files_and_rows_after_the_checkpoint(
    harness, reference_run, tmp_path
):
    run = make_crashed_run(harness, tmp_path, 100)
    run.metrics_file.write_bytes(reference_run.metrics_file.read_bytes()[:-20])
    (run.path / ".checkpoint.safetensors.partial").write_bytes(b"partial")
    assert_runs_equal(harness.train(run), reference_run)
    assert not list(run.path.glob(".*.partial"))


@pytest.mark.parametrize("lost_row_count", [1, 2])
def test_truncated_log_of_finished_run_is_restored_or_reported(
    harness, reference_run, lost_row_count, tmp_path, caplog
):
    run = hs.Run(shutil.copytree(reference_run.path, tmp_path / "copy"))
    run.rewrite_log(reference_run.metrics[:-lost_row_count])
    expected = [*reference_run.metrics[:-lost_row_count], reference_run.metrics[-1]]
    assert drop_seconds(harness.train(run).metrics) == drop_seconds(expected)
    assert ("lacks the rows from step 400" in caplog.text) == (lost_row_count == 2)
    best = run.policy_file(best=True).read_bytes()
    assert best == reference_run.policy_file(best=True).read_bytes()


def test_finished_run_without_log_or_checkpoint_is_not_overwritten(
    harness, reference_run, tmp_path
):
    run = hs.Run(shutil.copytree(reference_run.path, tmp_path / "copy"))
    run.rewrite_log(reference_run.metrics[:-1])
    run.checkpoint_file.unlink()
    with pytest.raises(hs.UsageError, match=r'lacks its last row:\n.*"step": 624'):
        harness.train(run)
    assert run.policy_file().read_bytes() == reference_run.policy_file().read_bytes()


def test_extended_run_equals_a_run_with_the_larger_budget(
    harness, reference_run, tmp_path
):
    run = harness.train(harness.create_run(tmp_path), steps=400)
    assert_runs_equal(harness.train(run, steps=600), reference_run)
    assert (harness.resumed_step, run.config["steps"]) == (432, 600)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_a_checkpoint_and_reports_the_resume_command(
    harness, reference_run, signal_number, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 1000)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def send_signal():
        os.kill(os.getpid(), signal_number)
        time.sleep(0.3)

    run = harness.create_run(tmp_path)
    with pytest.raises(
        hs.Interrupted, match=f"halfsight resume {run.path} {TASK}"
    ) as interrupt:
        harness.train(run, make_step_hook(250, send_signal))
    signal.signal(signal.SIGINT, previous_handler)
    assert interrupt.value.signal == signal_number
    assert_runs_equal(harness.train(run), reference_run)
    assert 250 < harness.resumed_step < 400


def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    harness, reference_run, tmp_path, caplog
):
    run = make_crashed_run(harness, tmp_path, 450)
    data = bytearray(run.checkpoint_file.read_bytes())
    data[len(data) // 2] ^= 1
    run.checkpoint_file.write_bytes(data)
    run_without_backup = hs.Run(shutil.copytree(run.path, tmp_path / "no-backup"))
    assert_runs_equal(harness.train(run), reference_run)
    assert "is corrupt" in caplog.text

    run_without_backup.previous_checkpoint_file.unlink()
    log = run_without_backup.metrics_file.read_bytes()
    with pytest.raises(hs.UsageError, match=r"is corrupt.*no earlier checkpoint"):
        harness.train(run_without_backup)
    assert run_without_backup.metrics_file.read_bytes() == log


def test_full_disk_stops_the_run_and_preserves_its_checkpoint(
    harness, reference_run, tmp_path, monkeypatch
):
    def fail_with_enospc(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = harness.create_run(tmp_path)
    with pytest.raises(
        hs.TrainingError, match=f"{run.path}: .*No space left on device"
    ):
        harness.train(
            run,
            make_step_hook(
                250, lambda: monkeypatch.setattr(os, "fsync", fail_with_enospc)
            ),
        )
    monkeypatch.undo()
    assert_runs_equal(harness.train(run), reference_run)
    assert harness.resumed_step > 0


def test_resume_leaves_a_finished_or_locked_run_unchanged(reference_run, capsys):
    files = {file: file.read_bytes() for file in reference_run.path.glob("[!.]*.*")}
    assert main(["resume", str(reference_run.path.parent)]) == 0
    assert "finished" in capsys.readouterr().out
    with lock_directory(reference_run.path):
        assert main(["resume", str(reference_run.path), TASK, "--steps", "900"]) == 2
    assert "another process is writing it" in capsys.readouterr().err
    assert {
        file: file.read_bytes() for file in reference_run.path.glob("[!.]*.*")
    } == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("battle/3m", "cannot resume on another task"),
        (f"{TASK} --method.batch 4", "keeps its settings"),
        (f"{TASK} --method.mixer qmix", "with the mixer vdn"),
        (TASK, "is missing"),
    ],
)
def test_resume_rejects_changed_config_or_missing_checkpoint(
    reference_run, arguments, message, tmp_path, capsys
):
    run = hs.Run(shutil.copytree(reference_run.path, tmp_path / "copy"))
    if message == "is missing":
        run.checkpoint_file.unlink()
    assert main(["resume", str(run.path), *arguments.split(), "--steps", "900"]) == 2
    assert message in capsys.readouterr().err
    assert (run.metrics, run.config) == (reference_run.metrics, reference_run.config)


def test_tensorboard_events_contain_every_row(reference_run):
    from tensorboardX.proto.event_pb2 import Event

    [file] = (reference_run.path / "tensorboard").iterdir()
    data, logged_values = file.read_bytes(), {}
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            logged_values[value.tag, event.step] = value.simple_value
    assert all(
        logged_values["return", row["step"]] == row["return"]
        for row in reference_run.metrics
    )
