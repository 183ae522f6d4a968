import csv
import math

import numpy as np
import pytest

import halfsight as hs
from halfsight.metrics import RETURN
from halfsight.reports.aggregates import compute_aggregate
from halfsight.reports.curves import compute_mean_curve
from halfsight.reports.differences import compute_differences
from halfsight.reports.statistics import Estimate

TABLE_FILES = ("index.html", "summary.md", "summary.csv", "summary.tex")
DERIVED = {"budget_schedules": ["method.anneal_steps", "method.epsilon_steps"]}


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_flags_appear_in_every_format(write_run, tmp_path, figure_titles):
    for seed in range(5):
        versions = {"halfsight": f"0.{seed % 2}.0"}
        write_run("short", seed, {0: 0, 4000: seed}, versions=versions)
    write_run("short", 5, {0: 0, 4000: math.nan})
    write_run("long", 6, {0: 0, 4_000_000: 9})
    output_directory = hs.report(tmp_path, out=tmp_path / "out").parent
    texts = {x: (output_directory / x).read_text("utf-8") for x in TABLE_FILES}
    assert figure_titles
    for text in (*texts.values(), *figure_titles):
        assert "budgets differ (4k to 4M steps)" in text
        assert "Halfsight versions differ (0.0.0, 0.1.0)" in text
        assert "1 failed (seed-5)" in text
    assert "| `vdn (steps=4000)` | 5 x 4k |" in texts["summary.md"]
    assert "| `vdn (steps=4000000)` | 1 x 4M |" in texts["summary.md"]
    [difference] = read_csv(output_directory / "differences.csv")
    assert "budgets differ" in difference["flags"]


@pytest.mark.parametrize(
    ("last_step", "budget", "has_interval"),
    [(1000, 1000, True), (100, 100, False), (100, 1000, False)],
)
def test_only_equal_training_gives_an_interval(
    last_step, budget, has_interval, write_run, read_groups
):
    for seed in range(3):
        write_run("a", seed, {0: 0, 1000: 50 + seed})
        write_run("b", seed, {0: 0, last_step: seed}, {"method": "iql"}, steps=budget)
    groups = read_groups()
    difference = compute_differences(groups, None)[0]
    [improvement] = compute_aggregate(groups, RETURN).improvements.values()
    assert (difference.difference, improvement.value) == (-50, 1)
    assert (
        np.isfinite([difference.high, improvement.low]).tolist() == [has_interval] * 2
    )


def test_label_shows_the_budget_instead_of_derived_schedules(write_run, read_groups):
    for steps in (100, 1000):
        schedules = {"anneal_steps": steps, "epsilon_steps": steps // 10}
        write_run(f"derived-{steps}", 0, {steps: 1}, DERIVED, method=schedules)
    write_run("stored", 1, {1000: 1}, method=schedules)
    groups = read_groups()
    assert [(group.method, group.run_count) for group in groups] == [
        ("vdn (steps=100)", 1),
        ("vdn (steps=1000)", 2),
    ]
    assert len(compute_differences(groups, "vdn")) == 2
    write_run("explicit", 0, {1000: 1}, method=schedules | {"anneal_steps": 7})
    assert "vdn (anneal_steps=7 steps=1000)" in [x.method for x in read_groups()]


def test_stopped_runs_report_steps_to_the_goal(
    write_run, read_groups, tmp_path, figure_titles
):
    for seed, returns in enumerate(({1000: 8}, {3000: 8}, {4000: 7}, {})):
        stop_at = {"steps": 4000, "stop_at": {"return": 8}}
        write_run("stopped", seed, {0: 8} | returns, **stop_at)
        write_run("plain", seed, {0: 0, 4000: 7})
    output_directory = hs.report(tmp_path, out=tmp_path / "out").parent
    rows = read_csv(output_directory / "summary.csv")
    assert [[x[k] for k in ("method", "metric", "runs", "mean")] for x in rows] == [
        ["vdn (stop_at=return>=8)", "return", "4", "7.75"],
        ["vdn (stop_at=return>=8)", "steps_to_goal", "2", "2000"],
        ["vdn", "return", "4", "7"],
    ]
    texts = [(output_directory / name).read_text("utf-8") for name in TABLE_FILES]
    for text in (*texts, *figure_titles):
        assert "2 of 4 reached it at 1k to 3k steps" in text
        assert "1 unfinished" in text
    assert "4 x 0 to 4k" in texts[1]
    [difference] = compute_differences(read_groups(), None)
    assert (difference.against, math.isnan(difference.low)) == ("vdn", True)


def test_wall_clock_curve_has_an_interval_if_one_seed_compiled(write_run, read_groups):
    for seed, (start, seconds_per_step) in enumerate([(60, 1), (1, 2), (1, 3)]):
        rows = {
            i: {"return": i + seed, "seconds": start + seconds_per_step * i}
            for i in range(3)
        }
        write_run("runs", seed, rows)
    curves = [record.curves["return"] for record in read_groups()[0].records]
    seconds, estimate, common_count = compute_mean_curve(curves, "seconds")
    assert (seconds.tolist(), common_count) == ([0, 2, 4], 3)
    assert estimate.value.tolist() == [1, 2, 3]
    assert estimate.high - estimate.value == pytest.approx([2.484] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("estimate", "is_fraction", "expected"),
    [
        ((2e-6, 1.5e-6, 2.5e-6), False, "2.000e-06 [1.500e-06, 2.500e-06]"),
        ((2e-9, math.nan, math.nan), False, "2.000e-09"),
        ((0.0, math.nan, math.nan), False, "0.000"),
        ((0.0003, math.nan, math.nan), True, "0.03%"),
    ],
)
def test_small_values_keep_significant_digits(estimate, is_fraction, expected):
    assert Estimate(*estimate).format(is_fraction=is_fraction) == expected


def test_control_characters_are_removed_from_labels(write_json, read_groups):
    runs = {"seed\x1b0": {"absolute_metrics": {"return": [math.nan]}}}
    write_json("a.json", {"env\x00a": {"task": {"ippo\ud800b": runs}}})
    [group] = read_groups()
    assert (group.task, group.method) == ("env a/task", "ippo b")
    assert "1 failed (seed 0)" in group.flags
