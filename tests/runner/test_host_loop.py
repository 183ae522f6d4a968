"""The host loop's call depth, and its handling of the seeds that share a device."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import safetensors.numpy
from toys import SMALL, Cue

import halfsight as hs
from halfsight.runner import scheduler
from halfsight.storage import checkpoint
from halfsight.training import devices

PACKAGE_DIRECTORY = Path(hs.__file__).parent
SETTINGS = {
    "steps": 600,
    "seeds_per_device": 2,
    "method": SMALL | {"update_every": 16, "recurrent": False},
    "eval": {"every": 200, "episodes": 4},
}


@pytest.fixture(autouse=True)
def _use_one_device(monkeypatch):
    monkeypatch.setattr(devices, "configure_devices", lambda *_: jax.devices()[:1])
    monkeypatch.setattr("halfsight.storage.curve.plot_learning_curve", lambda *_: None)


def train_vdn(out, seeds, **options):
    return hs.train_seeds(
        "vdn", Cue(0), seeds=seeds, out=out, settings=SETTINGS, **options
    )


def list_halfsight_frames():
    return [
        frame.name
        for frame in traceback.extract_stack()
        if Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY)
    ]


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_compiled_step_is_four_frames_from_train_seeds(seeds, tmp_path, monkeypatch):
    """The command line adds two frames, for a total of six."""
    frames = []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            frames.extend(list_halfsight_frames())
            return super().submit(*arguments)

    def record_frames_and_fail(*_):
        frames.extend(list_halfsight_frames())
        raise ZeroDivisionError

    monkeypatch.setattr(scheduler, "ThreadPoolExecutor", RecordingExecutor)
    monkeypatch.setattr(jax.stages.Compiled, "__call__", record_frames_and_fail)
    with pytest.raises(ZeroDivisionError):
        train_vdn(tmp_path, seeds)
    assert frames == ["train_seeds", "train", "run_host_loop", "advance_seeds"]


def test_batched_seeds_share_one_thread_and_fail_independently(tmp_path):
    threads = set()

    def fail_first_seed(run, row):
        threads.add(threading.current_thread())
        if run.path.name == "seed-0" and row["step"] > 0:
            raise OSError("No space left on device")

    with pytest.raises(hs.TrainingError, match=r"^\S*seed-0: No space left on device$"):
        train_vdn(tmp_path, [0, 1], on_metrics=fail_first_seed)
    failed_run, finished_run = hs.Run.find_all(tmp_path)
    assert [row["step"] for row in failed_run.metrics] == [0, 240]
    assert [row["step"] for row in finished_run.metrics] == [0, 240, 432, 624]
    assert len(threads) == 1


def test_unexpected_error_in_one_seed_saves_the_other(tmp_path, monkeypatch):
    def crash_first_seed(run, row):
        if run.path.name == "seed-0" and row["step"] > 0:
            raise ZeroDivisionError

    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 1000)
    with pytest.raises(ZeroDivisionError):
        train_vdn(tmp_path, [0, 1], on_metrics=crash_first_seed)
    saved = safetensors.numpy.load_file(hs.Run(tmp_path / "seed-1").checkpoint_file)
    assert saved["progress.steps"] == 240
