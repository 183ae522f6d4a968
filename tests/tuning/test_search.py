"""The search's logic, with training replaced by `SimulatedRunner`."""

import csv
import tomllib
from pathlib import Path

import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.config.experiment import read_config, resolve_experiment
from halfsight.studies.grid import read_study
from halfsight.tuning.objective import Objective, count_rows_by_stage

pytestmark = pytest.mark.usefixtures("simulated_runner")
SPACE = {"method": {"learning_rate": {"low": 1e-5, "high": 1.0, "log": True}}}
DIVERGENCE = "Training stopped at step 8: the td_loss is NaN or infinite."


def tune(method="vdn", task="game/two-step", **options):
    defaults = {"trials": 3, "steps": 1000, "space": SPACE, "out": "out"}
    return hs.tune(method, task, **defaults | options)


def test_search_recovers_from_a_poor_value_and_prunes_poor_trials():
    rows = []
    result = tune(
        trials=20,
        settings={"method": {"learning_rate": 1e-7, "batch": 16}},
        on_metrics=lambda run, row: rows.append((run, row)),
    )
    assert result.trials[0].values == {"learning_rate": 1e-7}
    assert result.best_trial.score > 9.9
    runs = [run for trial in result.trials for run in trial.runs]
    assert rows == [(run, row) for run in runs for row in run.metrics]
    assert {(x.config["seed"], x.config["method"]["batch"]) for x in runs} == {
        (100, 16)
    }
    assert len({run.config["label"] for run in runs}) == 20

    pruned_trials = [trial for trial in result.trials if trial.state == "pruned"]
    assert pruned_trials
    assert all(400 <= trial.steps < 1000 for trial in pruned_trials)
    assert min(trial.number for trial in pruned_trials) >= 4
    table = list(csv.DictReader(Path("out/trials.csv").read_text().splitlines()))
    assert [row["state"] for row in table] == [x.state for x in result.trials]
    assert str(result).splitlines()[1].split()[:2] == [
        str(result.best_trial.number),
        "complete",
    ]


def test_minimised_metric_without_pruning_completes_every_trial():
    result = tune(trials=8, prune=False, minimise=True)
    assert {trial.state for trial in result.trials} == {"complete"}
    assert result.best_trial.score == min(trial.score for trial in result.trials)


def test_score_is_the_mean_area_under_the_seeds_curves():
    settings = {"method": {"learning_rate": 0.002}}
    result = tune(trials=1, seeds=[100, 104], objective="auc", settings=settings)
    # The returns grow linearly to 10 and 14, so their means are 5 and 7.
    assert result.best_trial.score == pytest.approx(6)


def test_best_config_has_given_and_searched_settings_but_no_budget_or_seed():
    Path("base.toml").write_text(
        'seeds = [0, 1]\nsteps = 500\nstop_at = "return=8"\nmethod.td_lambda = 0.5'
    )
    flags = "--config base.toml --label mine --task.horizon 3 --eval.episodes 2"
    command = "tune qmix game/dec-tiger --trials 3 --out out --method.batch 16"
    assert main([*command.split(), *flags.split()]) == 0
    config = tomllib.loads(Path("out/best.toml").read_text())
    assert config.keys() == {"label", "method", "task"}
    assert (config["label"], config["task"]) == ("mine", {"horizon": 3})
    assert config["method"].keys() == {
        *("learning_rate", "discount", "td_lambda", "target_rate", "epsilon_end"),
        "batch",
    }
    first_run = hs.Run("out/trials/trial-000/seed-100")
    assert first_run.config["steps"] == 500
    assert first_run.config["method"]["td_lambda"] == 0.5

    Path("study.toml").write_text(
        'methods = "qmix"\ntasks = "game/dec-tiger"\nsteps = 9e3\n'
        'config = "out/best.toml"'
    )
    [(_, experiment)] = read_study("study.toml").cells
    assert experiment == resolve_experiment(
        "qmix", "game/dec-tiger", read_config("out/best.toml", "qmix"), {"steps": 9000}
    )
    assert experiment.method.learning_rate == config["method"]["learning_rate"]
    assert (experiment.method.anneal_steps, experiment.train_settings.seeds) == (
        9000,
        (0,),
    )


def test_best_config_drops_the_schedules_of_a_run_given_as_config():
    [run] = tune(trials=1).best_trial.runs
    result = tune(trials=1, config=run.config_file, out="second")
    method_settings = tomllib.loads(result.config_file.read_text())["method"]
    assert "width" in method_settings
    assert not {"anneal_steps", "epsilon_steps"} & method_settings.keys()


def test_interrupted_search_continues_to_the_same_result(simulated_runner):
    expected = tune(trials=11, out="uninterrupted")
    simulated_runner.interruption = ("trials/trial-005/seed-100", 3)
    with pytest.raises(hs.Interrupted, match="run the same command again"):
        tune(trials=9)
    assert Path("out/best.toml").exists()
    simulated_runner.interruption, simulated_runner.job_names = None, []
    tune(trials=9)
    actual = tune(trials=11)
    assert simulated_runner.job_names == [
        f"trials/trial-{number:03}/seed-100" for number in range(5, 11)
    ]
    assert str(actual).splitlines()[:-1] == str(expected).splitlines()[:-1]


def test_divergence_is_final_and_any_other_failure_is_retried(simulated_runner):
    names = [f"trials/trial-00{number}/seed-100" for number in range(3)]
    simulated_runner.error_by_job_name = {names[0]: DIVERGENCE, names[1]: "No licence."}
    with pytest.raises(hs.TrainingError, match=r"(?s)1 of 3 runs failed.*No licence"):
        tune()
    simulated_runner.error_by_job_name, simulated_runner.job_names = {}, []
    assert [x.state for x in tune().trials] == ["diverged", "complete", "complete"]
    assert simulated_runner.job_names == [names[1]]

    simulated_runner.error_by_job_name = dict.fromkeys(names, DIVERGENCE)
    with pytest.raises(hs.TrainingError, match=r"Every trial .* diverged"):
        tune(out="diverged")
    assert not Path("diverged/best.toml").exists()


def test_invalid_and_repeated_combinations_are_not_trained():
    space = {"method": {"envs": [4, 6], "minibatches": [2, 3]}}
    settings = {"method": {"envs": 4, "minibatches": 2}}
    result = tune("ippo", trials=9, space=space, settings=settings)
    values = [tuple(trial.values.values()) for trial in result.trials]
    assert sorted(values) == [(4, 2), (6, 2), (6, 3)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "qmix"}, "the method = 'vdn', and is now given 'qmix'"),
        ({"task": "game/dec-tiger"}, "the task = 'game/two-step'"),
        ({"steps": 2000}, "steps = 1000"),
        ({"steps": None, "seconds": 5}, "steps = 1000"),
        ({"seeds": [101]}, r"seeds = \[100\]"),
        ({"objective": "auc"}, "objective = 'final'"),
        ({"space": None}, r"space\.learning_rate"),
        ({"settings": {"method": {"learning_rate": 0.1}}}, r"method\.learning_rate"),
        ({"settings": {"eval": {"episodes": 3}}}, r"eval\.episodes"),
    ],
    ids=range(9),
)
def test_directory_that_was_tuned_differently_is_refused(changes, message):
    tune(trials=1)
    with pytest.raises(hs.UsageError, match=message):
        tune(**changes)
    assert not Path("out/trials/trial-001").exists()


def test_changed_code_and_foreign_files_are_refused():
    source = "import toys\nmake = toys.Clock\n"
    Path("task.py").write_text(source)
    tune(task="jax/task.py:make", trials=1)
    Path("task.py").write_text(source + "LIMIT = 4\n")
    with pytest.raises(hs.UsageError, match="other code for its task"):
        tune(task="jax/task.py:make")
    Path("best.toml").write_text("steps = 5")
    with pytest.raises(hs.UsageError, match=r"best\.toml exists"):
        tune(out=".")
    assert Path("best.toml").read_text() == "steps = 5"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 100 3", "at least 100, got 3"),
        ("--steps 9 --seconds 9", "either steps or seconds"),
        ("--metric retrun", "Did you mean 'return'"),
        ("--objective best", "objective cannot be 'best'"),
        ("--trials 0", "trials cannot be"),
        ("--slurm.time 60", "only with --slurm"),
        ("--slurm --slurm.sbatch.job-name x", "Halfsight reserves it"),
    ],
)
def test_invalid_flag_is_reported_before_any_output(flags, message, capsys):
    assert main(f"tune vdn game/two-step --trials 2 --out out {flags}".split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_tied_scores_are_ranked_by_area_and_then_by_return():
    def get_key(win_rates, returns):
        rows = [
            {"step": step, "win_rate": win_rates[step], "return": returns[step]}
            for step in range(3)
        ]
        return Objective("win_rate", "final", False).compute_ranking_key([rows])

    assert get_key([0, 0.5, 1], [0, 2, 2]) == (1, 0.5, 1.5)
    assert get_key([0, 0, 0], [0, 1, 1]) < get_key([0, 0, 0], [0, 2, 2])


def test_stages_are_fractions_of_the_budget():
    rows = [{"step": step} for step in (0, 4, 16, 19, 130)]
    # 16 is past the stages at 5, 10 and 15, and 130 is past the other 17.
    assert count_rows_by_stage(rows, 100) == [3] * 3 + [5] * 17
