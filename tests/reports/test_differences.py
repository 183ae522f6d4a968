import numpy as np
import pytest

import halfsight as hs
from halfsight.reports import statistics
from halfsight.reports.differences import compute_differences
from halfsight.reports.groups import group_records
from halfsight.reports.markdown import format_markdown
from halfsight.reports.overlay_curves import (
    compute_normalised_curves,
    plot_overlay_curves,
)
from halfsight.reports.records import Record, build_curves


def make_record(method, steps=(0, 10, 40), task_settings=None, budget=40, **curves):
    rows = [
        {"step": step} | {name.rstrip("_"): x[index] for name, x in curves.items()}
        for index, step in enumerate(steps)
    ]
    return Record(
        name="",
        source="Halfsight",
        environment="spread",
        task="t",
        method=method,
        seed=None,
        curves=build_curves(rows),
        task_settings=task_settings or {},
        budget=budget,
    )


def test_difference_has_welch_interval():
    # Variances of the means are 1/3 and 4/3, which gives 50/17 degrees of freedom.
    actual = statistics.estimate_difference(
        np.array([4.0, 5, 6]), np.array([0.0, 2, 4])
    )
    half_width = 3.2188 * (5 / 3) ** 0.5
    assert actual == pytest.approx((3, 3 - half_width, 3 + half_width), abs=1e-3)


def test_difference_interval_with_zero_variance_or_one_run():
    assert statistics.estimate_difference(np.ones(3), np.zeros(3)) == (1, 1, 1)
    value, *bounds = statistics.estimate_difference(np.ones(1), np.arange(3.0))
    assert (value, *np.isnan(bounds)) == (0, True, True)


def test_final_score_and_curve_mean_are_compared_separately():
    groups = group_records(
        [make_record("soon", return_=[0, 8, 8]), make_record("late", return_=[0, 0, 9])]
    )
    # The areas are 40 + 240 and 135, over 40 steps.
    actual = [difference[1:6] for difference in compute_differences(groups, None)]
    assert actual == [
        ("soon", "late", "return", "end", -1),
        ("soon", "late", "return", "run", 3.625),
    ]
    assert [
        difference.difference for difference in compute_differences(groups, "SOON")
    ] == [1, -3.625]
    with pytest.raises(hs.UsageError, match="Did you mean 'late'"):
        compute_differences(groups, "lat")


def test_curves_of_unequal_budgets_are_not_compared():
    short = make_record("a", steps=(0, 10), budget=10, return_=[0, 1])
    groups = group_records([short, make_record("b", return_=[0, 1, 2])])
    assert [difference.over for difference in compute_differences(groups, None)] == [
        "end"
    ]


def test_markdown_escapes_cell_delimiters_in_names():
    name = "a`|\n<b>\\"
    groups = group_records(
        [make_record(name, return_=[0, 1, 2]), make_record("b", return_=[0, 1, 3])]
    )
    lines = format_markdown(groups, compute_differences(groups, None)).splitlines()
    assert (
        lines[2] == "| `spread/t` | `a <b> ` | 1 x 40 | 2.000 | `too few seeds (1)` |"
    )
    assert lines[-1] == "| `spread/t` | `a <b> ` | `b` | -1.00 | -0.375 |"


def test_discrete_setting_labels_the_method_instead_of_the_task():
    groups = group_records(
        [
            make_record("dial", task_settings={"discrete": True}, return_=[0, 1, 2]),
            make_record("ddpg", task_settings={"discrete": False}, return_=[0, 1, 2]),
        ]
    )
    names = [(group.task, group.method) for group in groups]
    assert names == [("spread/t", "ddpg"), ("spread/t", "dial (discrete=true)")]


def test_overlay_curves_are_min_max_normalised():
    returns = {"return_": [-9, -8, -5], "intrinsic_return": [-4, -2, -2]}
    learned, oracle = group_records(
        [
            make_record("learned", routing_accuracy=[0.5, 0.75, 1], **returns),
            make_record("oracle", routing_accuracy=[1, 1, 1], **returns),
        ]
    )
    actual = {
        metric.key: x.tolist()
        for metric, (_, x) in compute_normalised_curves(learned).items()
    }
    assert actual == {
        "intrinsic_return": [0, 1, 1],
        "routing_accuracy": [0, 0.5, 1],
        "return": [0, 0.25, 1],
    }
    assert [figure.name for figure in plot_overlay_curves([learned, oracle])] == [
        "levels"
    ]
    assert not list(plot_overlay_curves([oracle]))
