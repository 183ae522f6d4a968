import os
import signal

import pytest
import safetensors.numpy
from toys import drop_seconds

import halfsight as hs
from halfsight.studies import local
from halfsight.utils import processes

TASK = """
import os, toys

def make(behaviour):
    if os.getpid() != {pid}:
        if behaviour == "raises":
            raise RuntimeError("no licence")
        if behaviour == "exits":
            os._exit(9)
    return toys.Clock()
"""
STUDY = """methods = ["vdn"]
tasks = ["jax/task.py:make"]
seeds = [0, 1]
steps = 400
method = { width = 8, envs = 4, batch = 4, chunk = 4, replay = 64, optimiser = "adam" }
eval = { every = 100, episodes = 2 }
task = { behaviour = ["succeeds"] }
"""


def test_study_survives_failures_and_sigterm_and_skips_finished_runs(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(processes.CORE_IDS_VARIABLE, str(processes.list_core_ids()[-1]))
    (tmp_path / "task.py").write_text(TASK.format(pid=os.getpid()))
    file, out = tmp_path / "study.toml", tmp_path / "mes résultats"
    failing_grids = (
        "[[grid]]\n[[grid]]\nseeds = [0]\ntask = { behaviour = ['raises', 'exits'] }"
    )
    file.write_text(STUDY + failing_grids)
    with pytest.raises(hs.TrainingError, match="2 of 4 runs failed") as failure:
        hs.study(file, out=out)
    assert "ended with status 9" in str(failure.value)
    assert "no licence" in next(out.glob("*raises/vdn/seed-0/error.txt")).read_text()

    file.write_text(STUDY)
    monkeypatch.setattr(local, "ChildProcess", None)
    runs = hs.study(file, out=out)
    logs = [drop_seconds(run.metrics) for run in runs]
    assert [log[-1]["step"] for log in logs] == [408, 408]
    monkeypatch.undo()

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    file.write_text(STUDY.replace("400", "1e9").replace("[0, 1]", "[0]"))
    sent_signals = []

    def send_sigterm(status):
        if len(runs[0].metrics) > len(logs[0]) + 1 and not sent_signals:
            sent_signals.append(os.kill(os.getpid(), signal.SIGTERM))

    with pytest.raises(hs.Interrupted, match="run the same command again"):
        hs.study(file, out=out, progress=send_sigterm)
    assert drop_seconds(runs[0].metrics)[: len(logs[0])] == logs[0]
    checkpoint = safetensors.numpy.load_file(runs[0].checkpoint_file)
    assert checkpoint["progress.steps"] >= runs[0].metrics[-1]["step"] > 408

    file.write_text(STUDY.replace("width = 8", "width = 9"))
    with pytest.raises(hs.UsageError, match=r"was run with method\.width = 8"):
        hs.study(file, out=out)
