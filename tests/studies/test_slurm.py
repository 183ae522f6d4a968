"""Needs the one-node cluster that `.ci/slurm` starts."""

import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
import safetensors.numpy
from toys import drop_seconds
from waiting import wait_until

import halfsight as hs
from halfsight.studies import slurm

SLURM_CONFIG_FILE = os.environ.get("SLURM_CONF")
pytestmark = pytest.mark.skipif(
    not SLURM_CONFIG_FILE
    or "ClusterName=halfsight" not in Path(SLURM_CONFIG_FILE).read_text(),
    reason="SLURM_CONF does not name a cluster that .ci/slurm has started",
)
STUDY = """methods = ["vdn"]
tasks = ["game/two-step"]
eval = { every = 20_000 }
slurm = { partition = "main", time = "0:20:00", memory = 2 }
[[grid]]
steps = 1e6
[[grid]]
methods = ["iql"]
seeds = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
steps = 20_000
"""


def test_requeued_job_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 1)
    file, out = tmp_path / "study.toml", tmp_path / "mes résultats"
    file.write_text(STUDY)
    run = hs.Run(out / "game-two-step/vdn/seed-0")
    with ThreadPoolExecutor(1) as executor:
        study = executor.submit(hs.study, file, out=out, slurm=True)
        while len(initial_rows := run.metrics) < 3:
            assert not study.done(), study.exception()
            time.sleep(0.05)
        job_id = json.loads((out / "logs/slurm-jobs.json").read_text())[
            "game-two-step/vdn/seed-0"
        ]
        subprocess.run(["scontrol", "requeue", job_id], check=True)
        # Slurm would otherwise delay the requeued job by two minutes.
        while not study.done():
            update_command = ["scontrol", "update", f"JobId={job_id}", "StartTime=now"]
            subprocess.run(update_command, capture_output=True, check=False)
            time.sleep(1)
    final_steps = [result.metrics[-1]["step"] for result in study.result()]
    assert final_steps == [1_000_000] + [20_032] * 11
    log = (out / f"logs/{job_id}_0_log.out").read_text().splitlines()
    first_start_step, second_start_step = (
        int(line.split()[-1]) for line in log if "from step" in line
    )
    assert (
        first_start_step
        == 0
        < initial_rows[-1]["step"]
        <= second_start_step
        < 1_000_000
    )
    assert drop_seconds(run.metrics[:3]) == drop_seconds(initial_rows[:3])
    steps = [row["step"] for row in run.metrics]
    assert (len(steps), steps) == (51, sorted(set(steps)))


def test_rejected_submission_reports_slurms_error(tmp_path):
    (file := tmp_path / "study.toml").write_text(STUDY.replace("main", "absent"))
    with pytest.raises(hs.UsageError, match=r"(?s)Slurm refused.*nvalid partition"):
        hs.study(file, out=tmp_path / "out", slurm=True)


def run_slurm_command(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def reach_time_limit(job_id, log_file):
    """Return the time of Slurm's own SIGUSR2, 60 to 90 s into a job of 3 minutes."""
    # Slurm sends SIGCONT with it, and submitit logs that.
    pattern = re.compile(r"WARNING \((.+?)\) - \w+ signal")
    wait_until(lambda: pattern.search(log_file.read_text()))
    timestamp = pattern.search(log_file.read_text())[1]
    return datetime.fromisoformat(timestamp).timestamp()


def preempt_during_save(job_id, log_file):
    """Send SIGUSR2, and requeue at once, so that SIGTERM follows. Return the time."""
    signal_time = time.time()
    run_slurm_command("scancel", "--signal=USR2", job_id)
    run_slurm_command("scontrol", "requeue", job_id)
    return signal_time


@pytest.mark.parametrize("stop_job", [reach_time_limit, preempt_during_save])
def test_stopped_job_writes_its_checkpoint_and_is_requeued(
    stop_job, tmp_path, monkeypatch
):
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 1)
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(
        """methods = ["vdn"]
        tasks = ["game/two-step"]
        steps = 1e9
        eval.every = 150_000
        slurm = { time = 3, memory = 2 }
        """
    )
    run = hs.Run(out / "game-two-step/vdn/seed-0")
    with ThreadPoolExecutor(1) as executor:
        study = executor.submit(hs.study, file, out=out, slurm=True)
        try:
            wait_until(lambda: len(run.metrics) >= 3 or study.done())
            (job_id,) = json.loads((out / "logs/slurm-jobs.json").read_text()).values()
            log_file = out / f"logs/{job_id}_0_log.out"
            signal_time = stop_job(job_id, log_file)
            state_command = ("squeue", "--noheader", "--format=%T", "--jobs", job_id)
            wait_until(lambda: run_slurm_command(*state_command).strip() == "PENDING")
        finally:
            run_slurm_command("scancel", "--name", "halfsight")
    checkpoint = safetensors.numpy.load_file(run.checkpoint_file)
    # Modification times come from a coarser clock.
    assert run.checkpoint_file.stat().st_mtime > signal_time - 0.02
    assert checkpoint["progress.steps"] >= run.metrics[-1]["step"] > 0
    assert "Traceback" not in log_file.read_text()


def test_sbatch_options_and_array_size_reach_slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 1)
    comment = "a b; $(touch x) # --hold"
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(
        f"""methods = ["vdn"]
        tasks = ["game/two-step"]
        seeds = [0, 1, 2]
        steps = 1000
        slurm.array_size = 2
        slurm.sbatch = {{ comment = "{comment}", mem_per_cpu = "2G", hold = false }}
        """
    )
    runs = hs.study(file, out=out, slurm=True)
    job_ids = json.loads((out / "logs/slurm-jobs.json").read_text()).values()
    assert len({job_id.partition("_")[0] for job_id in job_ids}) == 2
    for job_id in job_ids:
        description = run_slurm_command("scontrol", "show", "job", job_id)
        assert f"Comment={comment}" in description
        assert "MinMemoryCPU=2G" in description
    scripts = [script.read_text() for script in out.glob("logs/*submission*.sh")]
    assert scripts
    assert not any("wckey" in script for script in scripts)
    assert [run.config["run"]["devices"] for run in runs] == [1, 1, 1]


def test_plugin_study_and_tuning_report_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 1)
    shutil.copy(Path(__file__).with_name("user_plugins.py"), tmp_path)
    rows = []
    options = {"slurm": True, "on_metrics": lambda run, row: rows.append((run, row))}
    network = f"{tmp_path}/user_plugins.py:Mlp"
    result = hs.tune(
        "vdn",
        "game/two-step",
        trials=3,
        steps=2000,
        out=tmp_path / "tuned",
        settings={"method": {"network": network}, "slurm": {"memory": 2}},
        **options,
    )
    assert [trial.state for trial in result.trials] == ["complete"] * 3
    assert not list(tmp_path.rglob("checkpoint*"))
    (file := tmp_path / "study.toml").write_text(
        """tasks = ["game/two-step"]
        steps = 2000
        slurm.memory = 2
        [[grid]]
        methods = ["user_plugins.py:Constant"]
        [[grid]]
        methods = ["vdn"]
        config = "tuned/best.toml"
        method.network = "user_plugins.py:Mlp"
        """
    )
    runs = [trial.runs[0] for trial in result.trials]
    for run in runs + hs.study(file, out=tmp_path / "out", **options):
        assert [row for source, row in rows if source == run] == run.metrics != []
