import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from toys import init_learner_state, make_learner

import halfsight as hs
from halfsight.cli.main import main
from halfsight.tasks.dpomdp.parser import parse_model
from halfsight.training.devices import configure_devices, make_mesh
from halfsight.training.evaluator import Evaluator

HEADER = """agents: 2
discount: 0.9
values: reward
states: dry wet
start: wet
actions:
wait go
3
observations:
sun rain
1
"""
VALID_TEXT = f"""{HEADER}T: * :
identity
T: go * : dry :
0.25 0.75
O: * : * : sun 0 : 0.5
O: * : * : rain * : 0.5
O: 5 :
1 0
0 1
R: * : wet : * : * : -1
R: go 2 : dry : wet : rain 0 : +8
"""


def parse_text(text):
    return parse_model(text.split("\n"))


def test_each_statement_form_fills_the_tables():
    model = parse_text(VALID_TEXT)
    assert (model.action_counts, model.observation_counts) == ((2, 3), (2, 1))
    assert model.start.tolist() == [0, 1]
    assert model.transitions[:, 0].tolist() == [[1, 0]] * 3 + [[0.25, 0.75]] * 3
    assert model.observations[:, 1].tolist() == [[0.5, 0.5]] * 5 + [[0, 1]]
    # Only `go 2` from dry gives a reward of 8, with probability 0.75.
    assert model.rewards.tolist() == [[0, -1]] * 5 + [[6, -1]]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("R: 0 : dry : dry :\n2 6", 4),
        ("R: 0 : dry :\n2 4\n9 9", 3),
        ("R: 0 : dry :\n2 4\n9 9\nR: * : * : * : * : 5", 5),
        ("R: 0 : * : * : * : 5\nR: 0 : dry : * : * * : 7", 7),
    ],
)
def test_reward_forms_and_wildcard_overwrite(statements, expected):
    assert parse_text(VALID_TEXT + statements).rewards[0, 0] == expected


@pytest.mark.parametrize(
    ("statements", "increment"),
    [
        ("R: go 0 : dry : wet : * : 8", 0.75 * 8),
        ("R: go 0 : dry : wet : * : 8\nR: go * : * : wet : * : 4", 0.75 * 12),
        ("R: go 0 : dry : * : rain * : 8", 0.5 * 8),
        ("R: go 0 : dry : dry : 1 : 8", 0.25 * 0.5 * 8),
        ("R: go 0 : dry : wet :\n2 6", 0.75 * 4),
        ("R: go 0 : dry : * :\n2 6", 4),
        ("R: go 0 : dry :\n2 6\n10 30", 0.25 * 4 + 0.75 * 20),
    ],
)
def test_outcome_specific_rewards_add_to_wildcard_reward(statements, increment):
    # After `go 0` from dry, it is wet with probability 0.75, and rain is seen with 0.5.
    model = parse_text(f"{VALID_TEXT}R: * : * : * : * : 5\n{statements}")
    assert model.rewards[3, 0] == 5 + increment
    assert model.rewards[0, 0] == 5


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("start: 0", [1, 0]),
        ("start:\nuniform", [0.5, 0.5]),
        ("start:\n0.2 0.8", [0.2, 0.8]),
        ("start include: dry 1", [0.5, 0.5]),
        ("start exclude: wet", [1, 0]),
    ],
)
def test_each_start_form_sets_the_initial_distribution(start, expected):
    assert (
        parse_text(VALID_TEXT.replace("start: wet", start)).start.tolist() == expected
    )


def test_costs_are_negated():
    assert parse_text(VALID_TEXT.replace("reward", "cost")).rewards[5].tolist() == [
        -6,
        1,
    ]


@pytest.mark.parametrize(
    "content",
    [
        VALID_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_TEXT.replace("\n", "\r").encode(),
        VALID_TEXT.replace("\n", " # note: see below\n\n").encode(),
        VALID_TEXT.replace(" : ", ":").replace(" ", "\t").encode(),
        VALID_TEXT.replace("T:", "t:").replace("identity", "Identity").encode(),
        VALID_TEXT.replace("values: reward", "VALUES: Reward").strip().encode(),
    ],
)
def test_encoding_whitespace_and_case_do_not_change_the_model(content, tmp_path):
    (tmp_path / "météo 1.txt").write_bytes(content)
    actual = hs.make_task(f"dpomdp/{tmp_path}/météo 1.txt").model
    np.testing.assert_equal(tuple(actual), tuple(parse_text(VALID_TEXT)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("agents: 2", "2 agents", "line 1: expected a keyword"),
        ("agents: 2", "agents: 3", "line 6: .* each of the 3 agents, got 2"),
        ("discount", "discuont", "line 2: .* Did you mean 'discount'"),
        ("values: reward\n", "", "no `values:` line"),
        ("dry wet", "dry, wet", "line 4: 'dry,' is not a name"),
        ("dry wet", "wet wet", "line 4: the same state is named twice"),
        ("dry wet", "100000", "line 4: the T table .* limit is 50,000,000"),
        ("start: wet", "start: Wet", "line 5: .* Did you mean 'wet'"),
        ("start: wet", "start: 0.5 0.2", "line 5: .* sum to 0.7"),
        ("0.25 0.75", "0.25", "line 14: expected 2 numbers .* got 1"),
        ("0.25 0.75", "0,25 0,75", "line 14: '0,25' is not a number.* write 0.5"),
        ("0.25 0.75", "-1 2", "line 14: a probability must be from 0 to 1"),
        ("0.25 0.75", "0.25 0.5", "line 14: .*`T: go 0 : dry`.* sum to 0.75"),
        (
            "T: * :\nidentity\n",
            "",
            "no line sets the probabilities of `T: wait 0 : dry`",
        ),
        ("T: go * :", "T: go 3 :", "line 14: there is no action 3"),
        ("O: 5 :", "O: 6 :", "line 18: .* an index below 6"),
        ("O: 5 :", "O: 5", "line 18: O takes 1 to 3 fields"),
        ("+8", "nan", "line 22: 'nan' is not a number"),
        ("R: go", "Q: go", "line 22: expected T, O or R"),
    ],
)
def test_malformed_file_error_gives_line_and_cause(old, new, message):
    with pytest.raises(hs.UsageError, match=message):
        parse_text(VALID_TEXT.replace(old, new))


def compute_optimal_value(model, horizon):
    """Return the two-agent optimum, by enumerating every pair of policy trees."""
    (a, b), (y, z) = model.action_counts, model.observation_counts
    dynamics = model.transitions[:, :, :, None] * model.observations[:, None]
    dynamics = dynamics.reshape(a, b, *dynamics.shape[1:3], y, z)
    rewards = model.rewards.reshape(a, b, -1)
    values = rewards  # [first tree, second tree, state]
    for depth in reversed(range(horizon - 1)):
        # At the root only the start matters, which keeps the table small.
        weights = model.start[None] if depth == 0 else np.eye(len(model.start))
        first_subtrees, second_subtrees = (
            np.array(list(itertools.product(range(tree_count), repeat=branch_count)))
            for tree_count, branch_count in zip(values.shape, (y, z), strict=False)
        )
        future_values = np.einsum(
            "ws,abstyz,pqt->yzabpqw", weights, dynamics, values, optimize=True
        )
        values = np.einsum("ws,abs->abw", weights, rewards)[:, :, None, None] + sum(
            future_values[i, j][:, :, first_subtrees[:, i]][
                :, :, :, second_subtrees[:, j]
            ]
            for i, j in itertools.product(range(y), range(z))
        )
        values = values.swapaxes(1, 2).reshape(
            a * len(first_subtrees), b * len(second_subtrees), -1
        )
    return values.max()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dectiger", -4),
        ("dectiger_skewed", 5.695),
        ("broadcastChannel", 2),
        ("recycling", 7),
        ("GridSmall", 0.91),
        ("2generals", -2),
        ("prisoners", 0),
        ("boxPushingUAI07", 17.6),
    ],
)
def test_exhaustive_search_matches_published_values_at_horizon_2(
    test_data, name, expected
):
    model = hs.make_task(f"dpomdp/{test_data}/dpomdp/{name}.dpomdp").model
    assert compute_optimal_value(model, 2) == pytest.approx(expected, abs=1e-6)


def test_dec_tiger_optimum_matches_published_value():
    model = hs.make_task("game/dec-tiger").model
    assert compute_optimal_value(model, 3) == pytest.approx(5.1908125, abs=1e-7)


class OptimalTigerPolicy:
    """Listen twice, then open the other door if both observations agree."""

    def reset(self):
        return jnp.zeros(2)

    def act(self, obs, legal, evidence):
        evidence += obs[:, 0] - obs[:, 1]
        return jnp.select([evidence == 2, evidence == -2], [2, 1], 0), evidence


def test_exact_return_of_optimal_dec_tiger_policy():
    actual = hs.make_task("game/dec-tiger").exact_return(OptimalTigerPolicy())
    assert actual == pytest.approx(5.1908125, abs=1e-9)


def test_exact_return_is_none_above_the_history_limit():
    assert (
        hs.make_task("game/dec-tiger", horizon=40).exact_return(OptimalTigerPolicy())
        is None
    )


@pytest.mark.parametrize("method", ["vdn", "dial"])
def test_exact_return_matches_sampled_return(method):
    # At this horizon the histories no longer fit in one batch.
    task = hs.make_task("game/dec-tiger", horizon=7)
    learner = make_learner(method, task)
    controller = learner.get_controller(init_learner_state(learner))
    sampled_return = Evaluator(task, 4096, make_mesh(configure_devices())).evaluate(
        [controller], 0
    )[0]["return"]
    assert task.exact_return(controller) == pytest.approx(sampled_return, abs=4)


def test_eval_reports_exact_return_from_any_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.dpomdp").write_text(VALID_TEXT.replace("start: wet", "start: dry"))
    command = "train iql dpomdp/a.dpomdp --task.horizon 1 --steps 2e4 --method.batch 4"
    assert main([*command.split(), "--method.optimiser", "adam"]) == 0
    monkeypatch.chdir("runs")
    scores = hs.evaluate("iql-dpomdp-a-dpomdp")
    assert (scores["exact_return"], scores["episode_length"]) == (6, 1)

    capsys.readouterr()
    command = "eval random dpomdp/../a.dpomdp --task.horizon 2 --json"
    assert main(command.split()) == 0
    # One joint action in 6 gives 6. The next state is wet (-1) with probability 3 / 8.
    exact_return = json.loads(capsys.readouterr().out)["exact_return"]
    assert exact_return == pytest.approx(1 + 5 / 8 - 3 / 8)
