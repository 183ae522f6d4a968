import json

import pytest

from halfsight.reports.discovery import read_results
from halfsight.reports.marl_eval_export import export_marl_eval


def assert_loadable(tree):
    """Check what marl-eval's `create_matrices_for_rliable` assumes of an environment.

    It looks up the first task's algorithms, and the first algorithm's runs, steps and
    absolute metrics, everywhere else. It pairs steps by key.
    """
    for tasks in json.loads(json.dumps(tree, allow_nan=False).lower()).values():
        first_task = next(iter(tasks.values()))
        first_algorithm = next(iter(first_task.values()))
        first_run = next(iter(first_algorithm.values()))
        metrics = first_run["absolute_metrics"].keys()
        assert len(first_run) > 1
        for algorithms in tasks.values():
            assert algorithms.keys() == first_task.keys()
            step_counts = set()
            for name, runs in algorithms.items():
                assert "," not in name
                assert runs.keys() >= first_algorithm.keys()
                for run in runs.values():
                    assert list(run) == list(first_run)
                    assert all(
                        x.keys() - {"step_count"} == metrics for x in run.values()
                    )
                    step_counts.add(tuple(x.get("step_count") for x in run.values()))
            assert len(step_counts) == 1


def get_curve(run):
    return {x["step_count"]: x["return"][0] for x in run.values() if "step_count" in x}


def test_curves_are_aligned_by_step_with_shared_metrics(write_run, read_groups):
    rows = {x: {"return": x, "teacher_win_rate": 1} for x in range(0, 401, 100)}
    write_run("elp", 0, rows, {"method": "elp"})
    write_run("qmix", 0, {0: 0, 250: 5, 400: 8}, {"method": "qmix"})
    tree, caveats = export_marl_eval(read_groups())
    assert_loadable(tree)
    algorithms = tree["game"]["two-step"]
    assert get_curve(algorithms["elp"]["run_0"]) == {0: 0, 250: 250, 400: 400}
    assert get_curve(algorithms["qmix"]["run_0"]) == {0: 0, 250: 5, 400: 8}
    assert not caveats


def test_unbalanced_results_load_and_keep_every_score(
    write_run, write_json, read_groups
):
    experiments = [
        ("a", "x,y", 3, 100),
        ("a", "X;y", 2, 1000),
        ("b", "x,y", 1, 400),
        ("b", "X;y", 3, 400),
        ("c", "x,y", 1, 100),
    ]
    for index, (task, method, seed_count, steps) in enumerate(experiments):
        for seed in range(seed_count):
            returns = {step: step + seed for step in range(0, steps + 1, 50)}
            names = {"method": method, "task": f"game/{task}"}
            write_run(str(index), seed, returns, names)
    groups = read_groups()
    tree, caveats = export_marl_eval(groups)
    assert_loadable(tree)
    assert {key: set(tasks) for key, tasks in tree.items()} == {
        "game": {"a", "b"},
        "game (2)": {"c"},
    }
    for text in ("run counts differ", "cut to the shortest", "under 'game (2)'"):
        assert text in " ".join(caveats)
    exported = read_results([write_json("results.json", tree)]).records
    original = [record for group in groups for record in group.records]
    assert sorted((x.scores["return"], x.trained_steps) for x in exported) == (
        sorted((x.scores["return"], x.trained_steps) for x in original)
    )


@pytest.mark.parametrize("late_steps", [{50: 1, 60: 2}, {11: 1}])
def test_disjoint_curves_are_not_extrapolated(late_steps, write_run, read_groups):
    write_run("early", 0, {0: 1, 10: 2})
    write_run("late", 0, late_steps)
    assert export_marl_eval(read_groups()) == (
        {},
        ["game/two-step is omitted: its curves do not overlap."],
    )
