"""A run records its observation layout, its options and the user's code."""

import functools
import shutil
from pathlib import Path

import pytest
import toys

import halfsight as hs
from halfsight.config.experiment import resolve_experiment
from halfsight.storage.code_identity import identify_code, identify_task
from halfsight.storage.provenance import check_layout, record_provenance
from halfsight.storage.run_creation import create_run_directories
from halfsight.tasks.registry import get_full_name
from halfsight.utils import imports

FORMAT_1 = Path(__file__).with_name("stored") / "format-1"
ENVIRONMENT = """
import numpy as np, python_envs
from gymnasium import spaces
from constants import PAY

class Env(python_envs.ScriptedEnv):
    def __init__(self, fields=(("gps", 2), ("lidar", 3)), agents="abc", length=4):
        super().__init__(length, PAY, possible_agents=tuple(agents), fields=fields)

    def observation_space(self, agent):
        make_box = python_envs.make_box
        return spaces.Dict([(name, make_box(size)) for name, size in self.fields])

    def get_obs(self, agent):
        return {name: np.ones(size, np.float32) for name, size in self.fields}
"""
SETTINGS = {
    "method": toys.SMALL | {"envs": 2, "batch": 2, "recurrent": False},
    "eval": {"episodes": 1, "every": 1000},
    "task": {"team_reward": "sum", "length": 2, "workers": 1},
}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "env.py").write_text(ENVIRONMENT)
    (directory / "constants.py").write_text("PAY = 1.0\n")
    task = f"pettingzoo/{directory}/env.py:Env"
    hs.train("vdn", task, steps=8, out=directory / "runs", settings=SETTINGS)
    return directory


@pytest.fixture
def project(trained_project, tmp_path):
    """A copy at another path: its directory, its run and its task's name."""
    directory = shutil.copytree(trained_project, tmp_path / "moved")
    return (
        directory,
        hs.Run.open(directory / "runs"),
        f"pettingzoo/{directory}/env.py:Env",
    )


def begin_run(run, experiment, task):
    identities = identify_code(experiment.task_name, experiment.plugins)
    record_provenance(run, task, identities)
    run.log({"step": experiment.train_settings.steps, "return": 0.0})


def test_run_records_a_relative_path_and_warns_only_once_code_changes(project, caplog):
    directory, run, task = project
    assert run.code["task"]["path"] == "../../env.py"
    (directory / "constants.py").write_bytes(b"PAY = 1.0\r\n")
    hs.evaluate(run, task, episodes=1)
    assert "another version" not in caplog.text

    (directory / "constants.py").write_text("PAY = 2.0\n")
    hs.evaluate(run, task, episodes=1)
    assert "another version of its task" in caplog.text


def test_resume_with_changed_code_warns_and_records_both_versions(project, caplog):
    directory, run, task = project
    old_hash = run.code["task"]["hash"]
    (directory / "env.py").write_text(ENVIRONMENT + "\nGRAVITY = 9.8\n")
    hs.resume(run, task, steps=30)
    assert "env.py has changed" in caplog.text
    assert run.code["task"]["hash"] == f"{old_hash}+{identify_task(task).hash}"
    assert run.config["method"]["anneal_steps"] == 30


def test_factory_gets_the_options_of_a_run_that_named_it(project, caplog):
    directory, run, _ = project
    factory = imports.import_object(f"{directory}/env.py:Env")
    # Three agents earn 1 on each of the run's 2 steps, or of the default 4.
    assert hs.evaluate(run, factory, episodes=1)["return"] == 6
    assert "another version" not in caplog.text
    assert run.make_task(lambda: factory()).origin[1]["team_reward"] == "sum"
    assert "length" not in run.make_task(lambda: factory()).origin[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": [["lidar", 3], ["gps", 2]]}, "a had the field gps .* field lidar"),
        (
            {"fields": [["gps", 3], ["lidar", 2]]},
            r"a had the field gps .*\(2,\).*\(3,\)",
        ),
        ({"agents": "bac"}, "agent 0 was a, and in this task is b"),
    ],
)
def test_another_layout_of_the_same_width_is_refused(project, options, message):
    _, run, task = project
    with pytest.raises(hs.UsageError, match=message):
        hs.evaluate(run, task, task_options=options)


def test_renamed_agents_keep_the_layout(project):
    _, run, task = project
    renamed = run.make_task(task, agents="xyz")
    assert renamed.names == ["x", "y", "z"]
    check_layout(run, renamed)


def test_resume_refuses_another_layout_and_changes_nothing(project):
    directory, run, task = project
    config = run.config
    (directory / "env.py").write_text(ENVIRONMENT.replace("gps", "imu"))
    with pytest.raises(hs.UsageError, match=r"field gps .* field imu"):
        hs.resume(run, task, steps=30)
    assert run.config == config


def test_battles_that_split_one_width_differently_are_refused(tmp_path):
    from halfsight.storage.policy_file import save_policy

    task = hs.make_task("battle/3m_vs_3z")
    learner = toys.make_learner("vdn", task)
    with create_run_directories(
        resolve_experiment("vdn", "battle/3m_vs_3z"), tmp_path
    ) as [run]:
        save_policy(
            run.policy_file(), learner.get_controller(toys.init_learner_state(learner))
        )
    assert hs.make_task("battle/3z_vs_3m").spec.obs_size == task.spec.obs_size
    with pytest.raises(hs.UsageError, match=r"3 targets of 6 features.* has 3 of 5"):
        hs.evaluate(run, "battle/3z_vs_3m")


def make_closure(limit):
    return lambda: toys.Clock(limit)


@pytest.mark.parametrize(
    "make", [toys.Clock, make_closure, lambda x: functools.partial(toys.Clock, x)]
)
def test_arguments_of_a_task_or_factory_are_part_of_its_identity(make):
    assert identify_task(make(4)) == identify_task(make(4))
    assert "limit=4" in identify_task(make(4)).arguments
    assert "limit=50" in identify_task(make(50)).arguments


def test_task_without_a_constructor_refuses_arguments():
    class Fixed(hs.Task):
        start = advance = observe = None

    with pytest.raises(hs.UsageError, match="Fixed takes no arguments"):
        Fixed(size=3)


def test_equal_calls_have_one_identity_and_paths_are_not_recorded():
    assert identify_task(toys.Clock()) == identify_task(toys.Clock(limit=3))
    first, second = (identify_task(make_closure(f"/data/{x}")) for x in "ab")
    assert first.arguments != second.arguments
    assert "data" not in first.arguments


def test_object_hash_covers_what_a_factory_uses_and_not_the_rest_of_its_script(
    tmp_path,
):
    script = "GAIN = 1\nclass Env:\n  def step(self): return GAIN + 1\n"
    script += "make = lambda: Env()\nseed = 0\n"

    def get_hash(old="", new=""):
        (tmp_path / "script.py").write_text(script.replace(old, new))
        return identify_task(imports.import_object(f"{tmp_path}/script.py:make")).hash

    assert get_hash() == get_hash("seed = 0", "seed = 1")
    assert len({get_hash(), get_hash("GAIN = 1", "GAIN = 2"), get_hash("+", "-")}) == 3


def test_moved_run_finds_its_dpomdp_file(tmp_path):
    (directory := tmp_path / "first").mkdir()
    (directory / "coin.dpomdp").write_text(
        "agents: 1\ndiscount: 1\nvalues: reward\nstates: 2\nstart: 0\nactions:\n2\n"
        "observations:\n2\nT: * :\nuniform\nO: * :\nuniform\n"
    )
    name = get_full_name(f"dpomdp/{directory}/coin.dpomdp")
    experiment = resolve_experiment("vdn", name, {"task": {"horizon": 5}})
    with create_run_directories(experiment, directory) as [run]:
        begin_run(run, experiment, hs.make_task(name))
    assert (
        hs.Run.open(directory.rename(tmp_path / "second")).make_task().spec.limit == 5
    )


def test_study_keeps_stale_runs_and_repeats_them_beside_the_old(tmp_path):
    directory = tmp_path / "first"
    directory.mkdir()
    for name in ("study.toml", "gated.py"):
        shutil.copy(FORMAT_1 / name, directory)

    def make_plan():
        return hs.plan_study(directory / "study.toml", out=directory / "out")

    for job in make_plan().jobs:
        job.run.path.mkdir(parents=True)
        job.run.write_config(job.cell.experiment, job.seed)
        begin_run(job.run, job.cell.experiment, hs.make_task("game/two-step"))
    directory = directory.rename(tmp_path / "second")
    old_runs = [job.run for job in make_plan().jobs]
    assert "2 runs, 0 to do" in str(make_plan())

    source = (directory / "gated.py").read_text()
    (directory / "gated.py").write_text(source.replace("softplus", "sigmoid"))
    assert make_plan().stale_runs == old_runs
    assert "2 runs, 2 to do" in str(make_plan())
    assert str(old_runs[0].path) in str(make_plan())
    assert not {job.run for job in make_plan().jobs} & set(old_runs)

    (directory / "gated.py").write_text(source)
    assert "2 runs, 0 to do" in str(make_plan())


def test_format_1_study_continues_at_another_path_with_a_higher_budget(tmp_path):
    out = shutil.copytree(FORMAT_1 / "study", tmp_path / "out")
    shutil.copy(FORMAT_1 / "gated.py", tmp_path)
    file, study = tmp_path / "study.toml", (FORMAT_1 / "study.toml").read_text()
    for steps, expected in ((60, 0), (600, 2)):
        file.write_text(study.replace("steps = 60", f"steps = {steps}"))
        assert len(hs.plan_study(file, out=out).pending_jobs) == expected
    file.write_text(study.replace("steps = 60", "steps = 30"))
    with pytest.raises(hs.UsageError, match="was run with steps = 60"):
        hs.plan_study(file, out=out)
