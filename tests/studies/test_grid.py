from concurrent.futures import ThreadPoolExecutor

import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.studies.grid import read_study
from halfsight.studies.job_queue import JobQueue
from halfsight.studies.local import allocate_resources
from halfsight.studies.registry import get_descriptions

STUDY = """methods = ["qmix", "vdn"]
tasks = ["game/two-step"]
seeds = [0, 1]
steps = 1e5

[method]
td_lambda = [0, 0.5]
batch = 16

[[grid]]

[[grid]]
methods = "elp"
tasks = ["dpomdp/coin é.dpomdp"]
method = { td_lambda = 0.9 }
task = { horizon = [2] }
"""
COIN = """agents: 1\ndiscount: 1\nvalues: reward\nstates: 2\nstart: 0
actions:\n2\nobservations:\n2\nT: * :\nuniform\nO: * :\nuniform
"""


@pytest.fixture
def write_study(tmp_path):
    (directory := tmp_path / "mes études").mkdir()
    (directory / "coin é.dpomdp").write_text(COIN)

    def write(text, encoding="utf-8"):
        (file := directory / "study.toml").write_bytes(text.encode(encoding))
        return file

    return write


def test_lists_form_a_product_and_grids_inherit_top_level_settings(write_study):
    cells = dict(read_study(write_study(STUDY)).cells)
    assert list(cells) == [
        *(
            f"game-two-step/{method},td_lambda={x}"
            for method in ("qmix", "vdn")
            for x in (0, 0.5)
        ),
        "dpomdp-coin-é.dpomdp,horizon=2/elp,td_lambda=0.9",
    ]
    last_experiment = cells.popitem()[1]
    assert (
        last_experiment.method.batch,
        last_experiment.method.td_lambda,
        last_experiment.task.horizon,
    ) == (16, 0.9, 2)
    assert (
        last_experiment.train_settings.steps,
        last_experiment.train_settings.seeds,
    ) == (100_000, (0, 1))
    assert (
        last_experiment.task_name
        == f"dpomdp/{write_study(STUDY).with_name('coin é.dpomdp')}"
    )


def test_bom_crlf_and_letter_case_do_not_change_the_study(write_study):
    expected = read_study(write_study(STUDY))
    variant = (
        STUDY.replace("td_lambda", "TD-Lambda")
        .replace("qmix", "QMIX")
        .replace("seeds", "Seeds")
    )
    assert (
        read_study(write_study(variant.replace("\n", "\r\n\r\n"), "utf-8-sig"))
        == expected
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "0.5]",
            "5]",
            "cell game-two-step/qmix,td_lambda=5: method.td_lambda cannot be 5",
        ),
        ('"vdn"', '"ddpg-oc"', "Unknown setting 'method.td_lambda'"),
        ("game/two-step", "spread/unicast-fixed", "qmix needs discrete actions"),
        ("steps = 1e5", 'stop_at = "win_rate=1"', "Unknown metric to stop at"),
        ("steps", "step", "Did you mean 'steps'"),
        ("[0, 1]", "5", "seeds must be a list"),
        ("[0, 0.5]", "[]", "lists no values"),
        ('methods = ["qmix", "vdn"]', "", "needs a list of methods"),
        ("[[grid]]\n\n", "[[grid]]\nsteps = 9\n[[grid]]\n", "map to the directory"),
        (
            "16",
            f"{list(range(1, 300))}\nenvs = {list(range(1, 300))}",
            "the maximum is 100,000",
        ),
        (
            "[method]",
            '[slurm]\npartition = "a\\nrm x"\n[method]',
            "slurm.partition cannot be",
        ),
    ],
    ids=range(11),
)
def test_invalid_cell_is_rejected_before_any_output(
    write_study, old, new, message, tmp_path, capsys
):
    file = write_study(STUDY.replace(old, new, 1))
    assert main(["study", str(file), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        ("90", 90),
        ('"4:00:00"', 240),
        ("01:30:00", 90),
        ('"10:30"', 11),
        ('"2-12"', 3600),
    ],
)
def test_slurm_time_formats_parse_to_minutes(write_study, time, minutes):
    assert (
        read_study(write_study(f"{STUDY}[slurm]\ntime = {time}")).slurm.time == minutes
    )


def test_dry_run_estimates_grow_with_task_size_and_nothing_is_written(
    write_study, tmp_path, capsys
):
    study = 'methods = "qmix"\ntasks = ["battle/3m", "battle/27m_vs_30m"]\nsteps = 1e6'
    assert (
        main(
            [
                "study",
                str(write_study(study)),
                "--out",
                str(tmp_path / "out"),
                "--dry-run",
            ]
        )
        == 0
    )
    assert "2 runs, 2 to do" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    small, large = hs.plan_study(write_study(study)).jobs
    assert large.remaining_seconds > 3 * small.remaining_seconds
    assert large.memory_bytes > small.memory_bytes


def test_cores_and_gpus_are_divided_among_workers():
    assert allocate_resources(12, [4, 5], []) == [([4], None), ([5], None)]
    assert allocate_resources(2, [0, 1, 2, 3], []) == [([0, 1], None), ([2, 3], None)]
    assert allocate_resources(9, [0, 1, 2, 3], ["3", "7"]) == [
        ([0, 1], "3"),
        ([2, 3], "7"),
    ]


def test_job_waits_until_it_fits_in_memory(write_study, tmp_path):
    jobs = hs.plan_study(write_study(STUDY), out=tmp_path).jobs[:6:2]
    jobs = [
        job._replace(memory_bytes=size)
        for job, size in zip(jobs, (6, 6, 3), strict=True)
    ]
    for job in jobs:
        job.run.path.mkdir(parents=True)
        job.run.write_config(job.cell.experiment, job.seed)
    queue = JobQueue([job._replace(remaining_seconds=1.0) for job in jobs], 10)
    assert [queue.take_first_job(index).memory_bytes for index in (0, 1)] == [6, 3]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(queue.take_first_job, 1)
        with pytest.raises(TimeoutError):
            future.result(0.2)
        taken_jobs = [queue.take_first_job(0), future.result(5)]
    assert sorted(job.memory_bytes for job in taken_jobs if job) == [6]


BUDGETS = """methods = ["qmix", "vdn"]
tasks = ["battle/3m", "battle/MMM2"]

[budget.quick]
seeds = [3]
steps = { "battle/MMM2" = 4000, "*" = 2e3 }

[budget.Long-Run]
steps = 1e6
"""


def get_schedules(cells):
    return {
        directory: (
            experiment.train_settings.seeds,
            experiment.train_settings.steps,
            experiment.method.anneal_steps,
            experiment.eval.every,
        )
        for directory, experiment in cells
    }


def test_budget_sets_annealing_and_evaluation_schedules(write_study):
    default_schedules = get_schedules(read_study(write_study(BUDGETS)).cells)
    assert default_schedules["battle-3m/vdn"] == ((3,), 2000, 2000, 100)
    assert default_schedules["battle-MMM2/qmix"] == ((3,), 4000, 4000, 200)
    named_schedules = get_schedules(
        read_study(write_study(BUDGETS + "[eval]\nevery = 7"), "long-run").cells
    )
    assert set(named_schedules.values()) == {((0,), 1_000_000, 1_000_000, 7)}


def test_budget_task_names_are_case_insensitive(write_study):
    expected = read_study(write_study(BUDGETS))
    assert read_study(write_study(BUDGETS.replace('MMM2" =', 'mmm2" ='))) == expected


@pytest.mark.parametrize(
    ("only", "directories"),
    [
        ("VDN", ["battle-3m/vdn", "battle-MMM2/vdn"]),
        (["battle/mmm2"], ["battle-MMM2/qmix", "battle-MMM2/vdn"]),
        (["qmix", "battle/3m"], ["battle-3m/qmix"]),
    ],
)
def test_only_selects_cells_by_method_and_task(write_study, only, directories):
    all_cells = dict(read_study(write_study(BUDGETS)).cells)
    selected_cells = read_study(write_study(BUDGETS), only=only).cells
    assert selected_cells == [
        (directory, all_cells[directory]) for directory in directories
    ]


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("", "", "--budget quik", "Did you mean 'quick'"),
        ("", "", "--only 3m", "Choices: qmix, vdn, battle/3m, battle/MMM2"),
        (', "*" = 2e3', "", "", 'no steps for "battle/3m"'),
        ('"battle/MMM2" =', '"battle/MM2" =', "", "Did you mean 'battle/MMM2'"),
        ("steps = 1e6", "step = 1", "", "Did you mean 'budget.long_run.steps'"),
        ("tasks", "seeds = [1]\ntasks", "", "sets seeds twice"),
        ("[budget.quick]", "[budget]", "", "[budget.quick]"),
    ],
)
def test_invalid_budget_or_only_is_reported(
    write_study, old, new, flags, message, capsys
):
    file = write_study(BUDGETS.replace(old, new, 1))
    assert main(["study", str(file), "--dry-run", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", get_descriptions())
def test_named_study_is_valid_and_full_budget_exceeds_quick(name):
    quick = hs.plan_study(name).jobs
    full = dict(read_study(name.upper(), "full").cells)
    assert {job.cell.directory for job in quick} == set(full)
    for job in quick:
        small, large = (
            job.cell.experiment.train_settings,
            full[job.cell.directory].train_settings,
        )
        assert small.steps < large.steps
        # Recipes are tuned on seeds from 100.
        assert {0, 1, 2} <= set(small.seeds) < set(large.seeds) < set(range(100))


def test_misspelt_name_gets_a_suggestion_and_missing_file_does_not(capsys):
    assert main(["study", "elp-man", "--dry-run"]) == 2
    assert "Did you mean 'elp-main'" in capsys.readouterr().err
    assert main(["study", "elp-main.toml", "--dry-run"]) == 2
    assert "Cannot read elp-main.toml" in capsys.readouterr().err
