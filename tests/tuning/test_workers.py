"""Searches that train, in one worker process."""

import re

import toys

import halfsight as hs
from halfsight.studies import throughput
from halfsight.studies.job_runner import JobRunner
from halfsight.tuning import running
from halfsight.utils import processes

METHOD_SETTINGS = toys.SMALL | {"update_every": 24, "recurrent": False}


def test_trials_share_one_compilation_through_divergence_and_cancellation(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "0")
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.setenv(processes.CORE_IDS_VARIABLE, str(processes.list_core_ids()[-1]))
    monkeypatch.setattr(
        "halfsight.tuning.tuner.should_prune", lambda trial, *_: trial.number == 1
    )

    class LocalMixer(hs.Mixer):
        def __init__(self, spec, key):
            pass

        def __call__(self, q, context):
            return q.sum()

    def make_task():
        return toys.Cue(delay=1)

    rows = []
    result = hs.tune(
        "qmix",
        make_task,
        trials=3,
        steps=2000,
        out=tmp_path,
        settings={
            "method": METHOD_SETTINGS | {"mixer": LocalMixer, "learning_rate": 1e30},
            "eval": {"episodes": 4},
        },
        on_metrics=lambda run, row: rows.append((run, row)),
    )
    assert [x.state for x in result.trials] == ["diverged", "pruned", "complete"]
    runs = [trial.runs[0] for trial in result.trials]
    assert [len(run.metrics) < 21 for run in runs] == [True, True, False]
    assert rows == [(run, row) for run in runs for row in run.metrics]
    log = (tmp_path / "logs" / "slot-0.log").read_text()
    assert len(re.findall(r"Finished XLA compilation of .*_train_until", log)) == 1
    assert not list(tmp_path.rglob("checkpoint*"))
    assert runs[2].policy_file().exists()

    hs.report([tmp_path], out=tmp_path / "report")
    assert "qmix trial 2" in (tmp_path / "report" / "summary.csv").read_text()


def test_time_budget_sets_the_steps_and_schedules_from_measured_throughput(
    tmp_path, monkeypatch
):
    probe_steps = []
    record_steps = throughput.ThroughputProbe.record_steps

    class SimulatedTime:
        """Compilation takes an hour, and then 400 steps take a second."""

        @staticmethod
        def perf_counter():
            return 3600 + probe_steps[-1] / 400

    def record_and_store_steps(probe, steps):
        probe_steps.append(steps)
        record_steps(probe, steps)

    def run_in_this_process(jobs, observer, log_directory, **options):
        assert options["use_one_core_each"]
        [job] = jobs
        error = JobRunner(lambda status: None).run_job(job.make_request())
        observer.record_result(job, error)

    monkeypatch.setattr(throughput, "time", SimulatedTime)
    monkeypatch.setattr(
        throughput.ThroughputProbe, "record_steps", record_and_store_steps
    )
    monkeypatch.setattr(running, "run_locally", run_in_this_process)
    options = {"trials": 1, "seconds": 3, "out": tmp_path}
    options["settings"] = {"method": METHOD_SETTINGS, "eval": {"episodes": 2}}
    result = hs.tune("vdn", "game/two-step", **options)
    [run] = result.best_trial.runs
    config = run.config
    assert (config["steps"], config["method"]["anneal_steps"]) == (1200, 1200)
    assert (config["eval"]["every"], run.metrics[0]["step"]) == (60, 0)
    assert not (run.path / ".probe").exists()
    assert hs.tune("vdn", "game/two-step", **options) == result
