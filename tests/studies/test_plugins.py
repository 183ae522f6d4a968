"""Plug-ins, labels, config files and `on_metrics` in studies."""

import re
import shutil
from pathlib import Path

import pytest

import halfsight as hs
from halfsight.storage.code_identity import identify_code
from halfsight.storage.provenance import record_provenance
from halfsight.studies.grid import read_study
from halfsight.utils import processes

STUDY = """tasks = ["game/two-step"]
steps = 100

[[grid]]
methods = ["code/user_plugins.py:Constant"]
method = { action = [0, 1], envs = 4, chunk = 4 }
eval = { every = 50, episodes = 2 }

[[grid]]
methods = ["VDN"]
label = "My VDN"
config = "best.toml"
method.network = "code/user_plugins.py:Mlp"
method.network_options.hidden_size = [3, 5]
"""
CONFIG = """steps = 7
[method]
learning_rate = 0.25
network = "/moved/user_plugins.py:Mlp"
network_options = { hidden_size = 9, gain = 2.0 }
"""


@pytest.fixture
def study_file(tmp_path):
    (tmp_path / "code").mkdir()
    shutil.copy(Path(__file__).with_name("user_plugins.py"), tmp_path / "code")
    (tmp_path / "best.toml").write_text(CONFIG)
    (file := tmp_path / "study.toml").write_text(STUDY)
    return file


def replace_text(file, old, new):
    file.write_text(file.read_text().replace(old, new, 1))


def test_options_are_axes_and_the_study_overrides_its_config(study_file):
    cells = dict(read_study(study_file).cells)
    assert [directory.split("/")[1] for directory in cells][::2] == [
        "user_plugins.py-Constant,episodes=2,every=50,action=0,chunk=4,envs=4",
        "vdn,config=best.toml,label=My-VDN,network=code-user_plugins.py-Mlp,"
        "network_options.hidden_size=3",
    ]
    experiment = cells.popitem()[1]
    assert experiment.method.network_options == {"hidden_size": 5, "gain": 2.0}
    assert experiment.method.learning_rate == 0.25
    settings = experiment.train_settings
    assert (settings.steps, settings.label) == (100, "My VDN")


def test_labels_alone_distinguish_cells(study_file):
    study_file.write_text(
        'methods = "vdn"\ntasks = "game/two-step"\nlabel = "a/b"\n'
        '[[grid]]\n[[grid]]\nlabel = "c"'
    )
    assert list(dict(read_study(study_file).cells)) == [
        "game-two-step/vdn,label=a-b",
        "game-two-step/vdn,label=c",
    ]


@pytest.mark.parametrize(
    ("only", "method"), [("constant", "Constant"), ("my vdn", "vdn"), ("vdn", "vdn")]
)
def test_only_selects_by_class_name_or_label(study_file, only, method):
    cells = read_study(study_file, only=only).cells
    assert [x.experiment.method_name.endswith(method) for x in cells] == [True, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            'method.network = "code/user_plugins.py:Mlp"',
            "",
            'add to the study: method.network = "/moved/user_plugins.py:Mlp"',
        ),
        ("hidden_size", "hiden_size", "Did you mean 'method.network_options.hidden_s"),
        ('"best.toml"', '"absent.toml"', "Cannot read absent.toml"),
        ('"My VDN"', '["a", "b"]', "label must be a string"),
        (":Constant", ":Mlp", "must be a subclass of halfsight.Learner"),
    ],
    ids=range(5),
)
def test_invalid_plugin_label_or_config_is_rejected(study_file, old, new, message):
    replace_text(study_file, old, new)
    with pytest.raises(hs.UsageError, match=re.escape(message)):
        read_study(study_file)


def test_changed_option_conflicts_and_changed_code_is_stale(study_file, tmp_path):
    def make_plan():
        return hs.plan_study(study_file, out=tmp_path / "out", only="vdn")

    for job in (jobs := make_plan().jobs):
        job.create_run()
        identities = identify_code(job.task_source, job.cell.experiment.plugins)
        record_provenance(job.run, hs.make_task(job.task_source), identities)
        job.run.log({"step": 100, "return": 0})
    assert not make_plan().pending_jobs
    replace_text(tmp_path / "best.toml", "2.0", "3.0")
    with pytest.raises(hs.UsageError, match=r"network_options\.gain = 2\.0"):
        make_plan()
    replace_text(tmp_path / "code" / "user_plugins.py", "relu", "tanh")
    assert make_plan().stale_runs == [job.run for job in jobs]


def test_plugin_method_trains_in_workers_and_its_rows_reach_the_parent(
    study_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "0")
    monkeypatch.setenv(processes.CORE_IDS_VARIABLE, str(processes.list_core_ids()[-1]))
    rows = []
    runs = hs.study(
        study_file,
        out=tmp_path / "out",
        only="Constant",
        on_metrics=lambda run, row: rows.append((run, row)),
    )
    assert rows == [(run, row) for run in runs for row in run.metrics]
    # The two-step game pays 7 if every action is 0, and 8 if every action is 1.
    assert [run.metrics[-1]["return"] for run in runs] == [7, 8]
