import itertools
import re
import subprocess
import sys

import pytest

import halfsight as hs
from halfsight.config.experiment import (
    EvalSettings,
    TrainSettings,
    read_config,
    resolve_experiment,
)
from halfsight.config.recipes import list_recipe_layers
from halfsight.errors import UsageError
from halfsight.methods.registry import METHODS
from halfsight.tasks.registry import get_descriptions, get_settings_class
from halfsight.utils.standard_names import STANDARD_NAMES

CLEAN = """steps = 2e6
stop_at = "win_rate=0.9"
[method]
td_lambda = 0.5
mixer = "vdn"
[task]
sight_range = 6
"""


def resolve_config_file(directory, content):
    path = directory / "réglages de l'essai.toml"
    path.write_bytes(content)
    return resolve_experiment("elp", "battle/3m", read_config(path, "elp"))


def test_every_method_has_a_valid_recipe_with_a_budget_for_every_task():
    for method, task in itertools.product(METHODS, get_descriptions()):
        budgets = [x["steps"] for x in list_recipe_layers(method, task) if "steps" in x]
        assert resolve_experiment(method, task).train_settings.steps == budgets[-1]


def test_recipe_depends_on_agent_count_and_yields_to_user_settings():
    def recipe(**task):
        experiment = resolve_experiment(
            "maddpg-m", "spread/broadcast-fixed", {"task": task}
        )
        return experiment.method.set_width > 0, experiment.task.intrinsic_credit

    assert recipe() == recipe(agents=4) == (False, "team")
    assert recipe(agents="5") == (True, "own")
    assert recipe(agents=5, intrinsic_credit="team") == (True, "team")


def test_later_layers_override_earlier_ones_setting_by_setting():
    recipe = resolve_experiment("qmix", "battle/3m")
    from_config = {"steps": 5, "method": {"batch": 3, "envs": 5}}
    experiment = resolve_experiment(
        "qmix", "battle/3m", from_config, {"method": {"batch": "7"}}
    )
    assert (
        experiment.train_settings.steps,
        experiment.method.envs,
        experiment.method.batch,
    ) == (
        5,
        5,
        7,
    )
    assert experiment.eval.episodes == recipe.eval.episodes


@pytest.mark.parametrize("steps", ["2e6", "2_000_000", "2000000", 2e6])
def test_counts_accept_scientific_and_underscore_notation(steps):
    assert (
        resolve_experiment("vdn", "battle/3m", {"steps": steps}).train_settings.steps
        == 2_000_000
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\n\n").encode(),
        CLEAN.replace("td_lambda", "TD-lambda").replace("[task]", "[Task]").encode(),
        CLEAN.replace("0.5", '"0.5"').replace("vdn", "VDN").encode(),
    ],
)
def test_config_ignores_line_endings_case_and_quoting(content, tmp_path):
    experiment = resolve_config_file(tmp_path, content)
    assert experiment == resolve_config_file(tmp_path, CLEAN.encode())
    assert (experiment.method.td_lambda, experiment.train_settings.stop_at) == (
        0.5,
        {"win_rate": 0.9},
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("0.5", "0,5").encode(), "not valid TOML.*line 4"),
        (b"td_lambda = 0.5", r"put it under \[method\]"),
        (b"[method]\ntd_lambda = 0.5\ntd-lambda = 0.6", "given twice"),
        (b'[run]\nmethod = "qmix"', "a run of qmix, not of elp"),
        (b'method = "qmix"', "must be a table"),
        (b"[method]\nbatch = true", "method.batch cannot be True"),
        (b"[metod]\nbatch = 3", "Did you mean 'method'"),
    ],
)
def test_invalid_config_error_names_the_cause(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        resolve_config_file(tmp_path, content)


def test_help_list_and_usage_errors_do_not_import_jax():
    program = """
import contextlib, sys
from halfsight.cli.main import main
for words in ("list", "train elp battle/3m --help", "train epl battle/3m",
              "train elp battle/3m --task.sight 3", "eval random battle/3n"):
    with contextlib.suppress(SystemExit):
        main(words.split())
sys.exit("jax" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "--method.temperature" in result.stdout


def test_train_rejects_several_seeds():
    with pytest.raises(UsageError, match="train_seeds"):
        hs.train("elp", "battle/3m", settings={"seeds": [1, 2]})


@pytest.mark.parametrize("bounds", [[(0, 1)], [(0, 1), (1, 0)], [(0, 1), (0, "inf")]])
def test_spec_rejects_invalid_bounds(bounds):
    with pytest.raises(UsageError, match="2 finite"):
        hs.Spec(agents=1, obs_size=1, state_size=1, actions=2, limit=1, bounds=bounds)


def test_gpu_preset_scales_the_recipe_but_not_user_settings():
    settings = {"preset": "GPU", "method": {"batch": 100}}
    experiment = resolve_experiment("qmix", "battle/3m", settings)
    method, steps = experiment.method, experiment.train_settings.steps
    assert (method.envs, method.update_every, method.batch) == (256, 1536, 100)
    assert (steps, method.anneal_steps, experiment.eval.every) == (4e6, 4e6, 200_000)
    config = experiment.to_config(0)
    assert config["preset"] == "gpu"
    assert resolve_experiment("qmix", "battle/3m", config) == experiment


def test_gpu_preset_applies_to_every_method_and_rejects_python_tasks():
    for method, task in itertools.product(METHODS, ("battle/MMM2", "spread/classic")):
        default_settings = resolve_experiment(method, task).method
        assert (
            resolve_experiment(method, task, {"preset": "gpu"}).method.batch
            == 8 * default_settings.batch
        )
    with pytest.raises(UsageError, match="runs in Python"):
        resolve_experiment("iql", "gym/CartPole-v1", {"preset": "gpu"})
    with pytest.raises(UsageError, match="preset cannot be 'tpu'"):
        resolve_experiment("iql", "battle/3m", {"preset": "tpu"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": {"batch_size": 8}}, "method.batch"),
        ({"method": {"gamma": 0.9}}, "method.discount"),
        ({"method": {"dicsount": 0.9}}, "method.discount"),
        ({"gamma": 0.9}, "method.discount"),
        ({"total_timesteps": 9}, "steps"),
        ({"method": {"dropout": 0.1}}, None),
        ({"demos": 3}, None),
    ],
)
def test_unknown_setting_gets_a_suggestion_only_if_close_or_standard(
    settings, expected
):
    with pytest.raises(UsageError, match="Unknown setting") as error:
        resolve_experiment("qmix", "battle/3m", settings)
    match = re.search(r"Did you mean '(.*)'", str(error.value))
    assert (match and match[1]) == expected


def test_every_standard_name_belongs_to_a_setting():
    classes = [method.settings for method in METHODS.values()]
    classes += [TrainSettings, EvalSettings, get_settings_class("smax/3m")]
    assert STANDARD_NAMES.keys() <= {name for x in classes for name in x.model_fields}
