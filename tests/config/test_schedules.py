"""Schedules follow the step budget by one rule, unless the user sets them."""

import shutil
from pathlib import Path

import pytest

import halfsight as hs
from halfsight.config.experiment import read_config, resolve_experiment
from halfsight.storage.run_creation import create_run_directories
from halfsight.studies.grid import read_study

FORMAT_1 = Path(__file__).parents[1] / "storage" / "stored" / "format-1"


def get_schedules(experiment):
    method = experiment.method
    return method.anneal_steps, method.epsilon_steps, experiment.eval.every


def create_run(directory, settings):
    with create_run_directories(
        resolve_experiment("qmix", "battle/3m", settings), directory
    ) as [run]:
        return run


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (10_000_000, (10_000_000, 50_000, 500_000)),
        (100_000, (100_000, 50_000, 5000)),
        (10_000, (10_000, 5000, 500)),
    ],
)
def test_every_way_to_give_steps_gives_the_same_schedules(steps, expected, tmp_path):
    assert (
        get_schedules(resolve_experiment("qmix", "battle/3m", {"steps": steps}))
        == expected
    )
    with_preset = resolve_experiment(
        "qmix", "battle/3m", {"steps": steps, "preset": "gpu"}
    )
    assert get_schedules(with_preset)[::2] == expected[::2]

    file = tmp_path / "study.toml"
    for header in ("", "[[grid]]", "[budget.quick]"):
        file.write_text(f'methods="qmix"\ntasks="battle/3m"\n{header}\nsteps={steps}')
        assert get_schedules(read_study(file).cells[0].experiment) == expected

    run = create_run(tmp_path, {"steps": 3000})
    config = read_config(run.config_file, "qmix")
    repeated = resolve_experiment("qmix", "battle/3m", config, {"steps": steps})
    assert get_schedules(repeated) == expected
    run.set_budget(steps)
    assert get_schedules(run.load_experiment()) == expected


def test_maddpg_m_anneals_over_a_budget_ten_times_the_recipes():
    experiment = resolve_experiment(
        "maddpg-m", "spread/unicast-fixed", {"steps": "14e6"}
    )
    assert experiment.method.anneal_steps == 14_000_000


def test_recipe_schedules_are_kept_until_the_budget_changes(tmp_path):
    with create_run_directories(resolve_experiment("ippo", "battle/8m"), tmp_path) as [
        run
    ]:
        run.set_budget(3_000_000)
        assert run.config["method"]["anneal_steps"] == 2_500_000
        run.set_budget(4_000_000)
        assert run.config["method"]["anneal_steps"] == 4_000_000


def test_schedules_that_the_user_set_survive_a_new_budget(tmp_path):
    settings = {"steps": 1000, "method": {"Anneal-Steps": 1000, "epsilon_steps": 900}}
    run = create_run(tmp_path, settings)
    run.set_budget(8000)
    assert get_schedules(run.load_experiment()) == (1000, 900, 400)


def test_format_1_run_keeps_its_schedules_under_a_new_budget(tmp_path):
    run = hs.Run(shutil.copytree(FORMAT_1 / "elp", tmp_path / "run"))
    run.set_budget(5_000_000)
    assert run.config["steps"] == 5_000_000
    assert get_schedules(run.load_experiment()) == (1_000_000, 50_000, 100_000)


def test_config_of_an_older_run_gives_new_task_settings_their_defaults():
    config = read_config(FORMAT_1 / "maddpg-m" / "config.toml", "maddpg-m")
    arguments = ("maddpg-m", "spread/broadcast-fixed")
    large_team = {"task": {"agents": 6}}
    assert resolve_experiment(*arguments, large_team).task.intrinsic_credit == "own"
    assert (
        resolve_experiment(*arguments, config, large_team).task.intrinsic_credit
        == "team"
    )
