import numpy as np
import pytest

from halfsight.metrics import RETURN
from halfsight.reports import statistics
from halfsight.reports.aggregates import compute_aggregate
from halfsight.reports.curves import compute_mean_curve
from halfsight.reports.groups import group_records
from halfsight.reports.records import Record, build_curves


def make_scores(*values):
    return np.array(values, float)


def make_record(score, task="t", method="m", **fields):
    fields = {"name": "", "source": "s", "environment": "e", "seed": None} | fields
    curves = build_curves([{"step": 1, "return": score}])
    return Record(task=task, method=method, curves=curves, **fields)


def test_iqm_trims_a_quarter_from_each_end():
    assert statistics.compute_iqm(make_scores(0, 1, 2, 3, 4, 5, 6, 100)) == 3.5
    assert statistics.compute_iqm(make_scores(0, 1, 8)) == 3


def test_mean_has_student_t_interval():
    # The standard error is 1 / √3, and t with 2 degrees of freedom is 4.303.
    assert statistics.estimate_mean(make_scores(1, 2, 3)) == pytest.approx(
        (2, -0.484, 4.484), abs=1e-3
    )
    assert np.isnan(statistics.estimate_mean(make_scores(1))[1:]).all()


def test_improvement_counts_ties_as_half_and_weights_tasks_equally():
    assert (
        statistics.estimate_improvement([make_scores(1, 2)], [make_scores(2, 3)]).value
        == 0.125
    )
    task_scores = (
        [make_scores(1, 2), make_scores(9, 9, 9)],
        [make_scores(2, 3), make_scores(0, 0)],
    )
    assert statistics.estimate_improvement(*task_scores).value == (0.125 + 1) / 2


def test_profile_counts_scores_strictly_above_the_threshold():
    fractions = statistics.estimate_profile(
        [make_scores(0, 0.5), make_scores(0.5, 1)], make_scores(0, 0.5, 1)
    )
    assert fractions.value.tolist() == [0.75, 0.25, 0]


def test_runs_are_resampled_within_their_tasks():
    # Pooled, these would give anything from 0 to 1.
    assert statistics.estimate_pooled_iqm([make_scores(0, 0), make_scores(1, 1)]) == (
        0.5,
        0.5,
        0.5,
    )
    # A quarter of the resamples draw each of the two twice.
    assert statistics.estimate_pooled_iqm([make_scores(0, 1)]) == (0.5, 0, 1)


def test_aggregate_normalises_per_task_and_excludes_incomplete_methods():
    scores = {
        ("t", "a"): (0, 10),
        ("t", "b"): (20, 20),
        ("u", "a"): (-4, -4),
        ("u", "b"): (-3, -2),
    }
    records = [make_record(x, *key) for key, values in scores.items() for x in values]
    aggregate = compute_aggregate(
        group_records([*records, make_record(99, "u", "c")]), RETURN
    )
    # a: 0, 0.5, 0, 0. b: 1, 1, 0.5, 1.
    assert {name: estimate.value for name, estimate in aggregate.iqms.items()} == {
        "b": 1,
        "a": 0,
    }
    assert (aggregate.excluded_names, aggregate.improvements["b", "a"].value) == (
        ["c"],
        1,
    )


def test_mean_curve_interpolates_without_extrapolation():
    first, second = (
        build_curves({"step": step, "return": value} for step, value in points)[
            "return"
        ]
        for points in ([(0, 0), (10, 10), (20, 20)], [(15, 0), (0, 30)])
    )
    steps, estimate, common_count = compute_mean_curve([first, second], "steps")
    assert (steps.tolist(), estimate.value.tolist(), common_count) == (
        [0, 10, 15, 20],
        [15, 10, 7.5, 20],
        3,
    )


def test_mean_curve_ignores_a_small_budget_overshoot():
    curves = [
        build_curves([{"step": 0, "return": 0}, {"step": end, "return": end}])["return"]
        for end in (1000, 1004)
    ]
    steps, estimate, common_count = compute_mean_curve(curves, "steps")
    assert (steps.tolist(), estimate.value.tolist(), common_count) == (
        [0, 1000],
        [0, 1000],
        2,
    )


def test_runs_are_pooled_only_if_they_differ_in_seed_alone():
    def make_run(td_lambda=0.5, sight=9, **fields):
        settings = {
            "method_settings": {"td_lambda": td_lambda, "envs": 8},
            "task_settings": {"sight": sight},
        }
        return make_record(1, **settings, **fields)

    groups = group_records(
        [
            make_run(seed=1),
            make_run(seed=1),
            make_run(td_lambda=0.0),
            make_run(sight=3),
            make_run(environment="real"),
        ]
    )
    assert [(g.task, g.method, len(g.records)) for g in groups] == [
        ("e/t (sight=3)", "m (td_lambda=0.5)", 1),
        ("e/t (sight=9)", "m (td_lambda=0)", 1),
        ("e/t (sight=9)", "m (td_lambda=0.5)", 2),
        ("real/t", "m", 1),
    ]
    assert groups[2].flags == ["too few seeds (2)", "a seed is repeated"]
    assert [g.method for g in group_records([make_run(), make_run(source="z")])] == [
        "m [s]",
        "m [z]",
    ]
