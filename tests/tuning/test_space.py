import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.config.experiment import resolve_experiment
from halfsight.methods.registry import METHODS
from halfsight.tuning.problem import TuningProblem
from halfsight.tuning.search import propose_values
from halfsight.tuning.space import Range, get_default_space, read_space

pytestmark = pytest.mark.usefixtures("simulated_runner")
TESTS_DIRECTORY = Path(__file__).parents[1]
PLUGIN_FILE = TESTS_DIRECTORY / "studies" / "user_plugins.py"
NETWORK_SETTINGS = {"method": {"network": f"{PLUGIN_FILE}:Mlp"}}


@pytest.mark.parametrize("method", METHODS)
def test_default_space_is_valid_and_needs_one_program(method):
    experiment = resolve_experiment(method, "battle/3m")
    space = get_default_space(experiment, has_time_budget=True)
    assert len(space) >= 4
    has_update_interval = "update_every" in space
    assert has_update_interval != experiment.method.is_on_policy
    for index in (0, 1):
        bounds = {name: domain[index] for name, domain in space.items()}
        changed = resolve_experiment(method, "battle/3m", {"method": bounds})
        assert changed.program_key == experiment.program_key


def test_bounds_and_choices_take_the_types_of_their_settings():
    Path("space.toml").write_bytes(
        b"""\xef\xbb\xbf[Method]\r
        TD-Lambda = { Low = 0, High = 1 }\r
        replay = { low = 1e3, high = "1e5", log = true }\r
        optimiser = ["Adam", "adam", "soap"]\r
        network_options.hidden_size = { low = 2, high = 6 }\r
        network_options.gain = { low = 1, high = 2 }\r
        """
    )
    problem = TuningProblem("vdn", "game/two-step", None, NETWORK_SETTINGS, {})
    expected = {
        "td_lambda": Range(0.0, 1.0, False),
        "replay": Range(1000, 100_000, True),
        "optimiser": ["adam", "soap"],
        "network_options.hidden_size": Range(2, 6, False),
        "network_options.gain": Range(1.0, 2.0, False),
    }
    assert repr(problem.validate_space(read_space("space.toml"))) == repr(expected)


def test_log_complement_range_is_uniform_in_the_logarithm_of_one_minus_the_value():
    entry = {"low": 0.9, "high": 0.999, "log_complement": True}
    proposals = propose_values(read_space({"method": {"discount": entry}}), [])
    discounts = np.array([x["discount"] for x in itertools.islice(proposals, 300)])
    assert ((discounts >= 0.9) & (discounts <= 0.999)).all()
    # A uniform range would have 9% of its values above 0.99.
    assert (discounts > 0.99).mean() == pytest.approx(0.5, abs=0.1)


def test_documented_space_is_sampled_and_its_options_reach_the_best_config():
    page = (TESTS_DIRECTORY.parent / "docs" / "tuning.md").read_text(encoding="utf-8")
    Path("space.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    options = {"space": "space.toml", "settings": NETWORK_SETTINGS, "out": "out"}
    result = hs.tune("vdn", "game/two-step", trials=3, steps=100, **options)
    sizes = [trial.values["network_options.hidden_size"] for trial in result.trials]
    assert sizes[0] == 4
    assert set(sizes[1:]) <= {32, 64, 128}
    expected = (
        f"[method.network_options]\nhidden_size = {sizes[result.best_trial.number]}"
    )
    assert expected in result.config_file.read_text()
    with pytest.raises(hs.UsageError, match="never causes an import"):
        hs.train("vdn", "game/two-step", config=result.config_file)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "The search space is empty"),
        ("[task]\nhorizon = [2, 3]", "only the table [method], got 'task'"),
        ("lerning_rate = [0.1]", "Did you mean 'method.learning_rate'"),
        ("discount = 0.9", "must be a range"),
        ("discount = []", "must be a range"),
        (
            "discount = { min = 0, max = 1 }",
            "method.discount.low, method.discount.high",
        ),
        ("discount = { low = 0.9 }", "method.discount.high cannot be missing"),
        ("discount = { low = 0.9, high = 0.5 }", "less than high"),
        ("discount = { low = 0, high = 1, log = true }", "must be positive"),
        ("discount = { low = 0, high = 1, log_complement = true }", "high below 1"),
        ("discount = { low = 0.5, high = 2 }", "method.discount cannot be 2"),
        ("batch = { low = 0.5, high = 8 }", "method.batch cannot be 0.5"),
        ("double_q = { low = 0, high = 1 }", "is not a number"),
        ('optimiser = ["adam", "sgd"]', "method.optimiser cannot be 'sgd'"),
        ("network_options.size = [2]", "takes no options"),
        ('mixer = ["untrusted.py:Mixer"]', "never causes an import"),
    ],
    ids=range(16),
)
def test_invalid_space_is_reported_before_any_output(line, message, capsys):
    Path("untrusted.py").write_text("open('import_marker', 'w')")
    Path("space.toml").write_text(f"[method]\n{line}")
    command = "tune vdn game/two-step --trials 2 --space space.toml --out out"
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
    assert not Path("import_marker").exists()
