"""Every method either traces on every built-in task family, or is rejected."""

import functools

import pytest
from toys import trace_programs

import halfsight as hs
from halfsight.methods.plugin_roles import MIXERS
from halfsight.methods.registry import METHODS

# Its agents have different numbers of actions.
DPOMDP_TEXT = """agents: 2\ndiscount: 1\nvalues: reward\nstates: 2\nstart: 0
actions:\n2\n3\nobservations:\n2\n1\nT: * :\nuniform\nO: * :\nuniform
"""
TASKS = {
    "battle": "3m",
    "spread": "unicast-fixed",
    "game": "switch-riddle",
    "dpomdp": "{directory}/problem.dpomdp",
}
VALUE_METHODS = {"elp", "elp-plus", "pqn", "rial", "dial", *MIXERS}
INCOMPATIBLE_METHODS = dict.fromkeys(TASKS, frozenset({"maddpg-m", "ddpg-oc"}))
INCOMPATIBLE_METHODS["spread"] = VALUE_METHODS


@pytest.fixture(scope="module")
def get_task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("problems")
    (directory / "problem.dpomdp").write_text(DPOMDP_TEXT)

    @functools.cache
    def make_task(family):
        return hs.make_task(f"{family}/{TASKS[family].format(directory=directory)}")

    return make_task


@pytest.mark.parametrize("family", TASKS)
@pytest.mark.parametrize("method", METHODS)
def test_method_traces_on_the_task_or_is_rejected(method, family, get_task, tmp_path):
    if method not in INCOMPATIBLE_METHODS[family]:
        trace_programs(method, get_task(family))
        return
    with pytest.raises(hs.UsageError, match=f"{method} needs .*\nMethods that fit it"):
        hs.train(method, get_task(family), out=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("mixer", MIXERS)
def test_elp_traces_with_every_teacher_mixer(mixer, get_task):
    trace_programs(
        "elp", get_task("game"), mixer=mixer, teacher_recurrent=True, slots=1
    )


@pytest.mark.parametrize("method", ["pqn", "ow-qmix", "elp-plus"])
def test_value_methods_trace_with_a_communication_medium(method, get_task):
    trace_programs(
        method, get_task("game"), slots=2, medium="broadcast", recurrent=False
    )


@pytest.mark.parametrize(
    ("method", "slots"), [("elp-plus", 1), ("cw-qmix", 1), ("rial", 0), ("dial", 0)]
)
def test_value_methods_trace_with_a_target_head_and_no_gru(method, slots, get_task):
    medium = {"slots": slots} if slots else {}
    trace_programs(method, get_task("battle"), aim=True, recurrent=False, **medium)
