import math
import shutil

import pytest

from halfsight.reports.discovery import read_results


def make_benchmarl_run(evaluations):
    run = {
        f"step_{index}": {"step_count": 500 * index, "return": x, "red_return": x}
        for index, x in enumerate(evaluations, 1)
    }
    best_episode = [max(map(max, evaluations))]
    return run | {
        "absolute_metrics": {"return": best_episode, "red_return": best_episode}
    }


def make_run(absolute, *entries):
    steps = {f"step_{i}": {"step_count": 100 * i} | x for i, x in enumerate(entries)}
    return steps | {"absolute_metrics": absolute}


def nest_runs(**methods):
    return {"env": {"task": methods}}


def test_benchmarl_is_scored_by_its_last_evaluation(write_json, read_groups):
    stable, volatile = [[9, 11]] * 4, [[-45, 35]] * 4
    for name, run in {"a": stable, "b": stable[:1]}.items():
        write_json(
            f"{name}.json", nest_runs(stable={"seed_0": make_benchmarl_run(run)})
        )
    runs = {f"seed_{seed}": make_benchmarl_run(volatile) for seed in range(5)}
    write_json("c.json", nest_runs(volatile=runs))
    write_json("d.json", nest_runs(single={"0": make_benchmarl_run([[7], [2]])}))
    groups = {group.method: group for group in read_groups()}
    assert {name: x.scores["return"].tolist() for name, x in groups.items()} == {
        "single": [2],
        "stable": [10, 10],
        "volatile": [-5] * 5,
    }
    expected_flags = {"a seed is repeated", "budgets differ (500 to 2k steps)"}
    assert expected_flags <= set(groups["stable"].flags)


def test_benchmarl_is_recognised_without_its_best_episode(write_json, read_groups):
    run = make_benchmarl_run([[0, 90], [1, 3]])
    del run["step_1"]
    write_json("a.json", nest_runs(ippo={"seed_0": run}))
    assert read_groups()[0].scores["return"].tolist() == [2]


@pytest.mark.parametrize(
    ("absolute", "peak"), [([7], [7]), ([7, 7], [6, 7]), ([7], [6, 9])]
)
def test_true_absolute_metric_is_kept(absolute, peak, write_json, read_groups):
    run = make_run({"return": absolute}, {"return": peak}, {"return": [2]})
    write_json("a.json", nest_runs(ippo={"seed_0": run}))
    assert read_groups()[0].scores["return"].tolist() == [7]


def test_merged_file_does_not_double_the_runs(write_json, tmp_path):
    runs = {f"seed_{seed}": make_benchmarl_run([[1, 2]]) for seed in range(3)}
    for name, run in runs.items():
        write_json(f"{name}/metrics.json", nest_runs(ippo={name: run}))
    write_json("merged/metrics.json", nest_runs(ippo=runs))
    records, skipped_messages = read_results([tmp_path])
    assert [record.seed for record in records] == [0, 1, 2]
    assert ["is a duplicate of" in message for message in skipped_messages] == [
        True
    ] * 3


def test_duplicate_with_a_renumbered_seed_is_detected(write_json, tmp_path):
    first, second = (
        make_benchmarl_run([[math.sqrt(offset + i)] for i in range(12)])
        for offset in (0.5, 0.7)
    )
    write_json("a.json", nest_runs(ippo={"seed_0": first}))
    write_json("b.json", nest_runs(ippo={"seed_0": second}))
    write_json("merged.json", nest_runs(ippo={"seed_0": first, "seed_1": second}))
    assert len(read_results([tmp_path]).records) == 2


def test_copied_run_directory_counts_once(write_run, read_groups, tmp_path):
    directory = write_run("runs", 0, {0: 1, 10: 2})
    (directory / "layout.json").write_text('{"agents": []}')
    shutil.copytree(tmp_path / "runs", tmp_path / "backup")
    [group] = read_groups()
    assert (group.run_count, len(read_results([tmp_path]).skipped_messages)) == (1, 1)


@pytest.mark.parametrize("value", [math.nan, math.inf, None])
def test_non_finite_final_score_fails_only_its_run(value, write_json, read_groups):
    runs = {
        f"seed_{seed}": make_run({"return": [seed]}, {"return": [1]}, {"return": [x]})
        for seed, x in enumerate([value, *range(9)])
    }
    write_json("a.json", nest_runs(ippo=runs))
    [group] = read_groups()
    assert group.scores["return"].tolist() == list(range(1, 10))
    assert group.flags == ["1 failed (seed_0)"]


def test_non_finite_values_in_native_runs(write_run, read_groups):
    write_run("runs", 0, {0: 1, 10: math.nan})
    write_run("runs", 1, {0: math.nan, 10: 3})
    [group] = read_groups()
    assert group.scores["return"].tolist() == [3]
    assert group.flags[1:] == ["1 failed (seed-0)", "non-finite evaluations skipped"]


def test_malformed_run_does_not_discard_its_file(write_json):
    runs = {"a": make_run({"return": [1]}), "b": {"step_0": {"return": [1]}}}
    records, [message] = read_results([write_json("x.json", nest_runs(ippo=runs))])
    assert len(records) == 1
    assert message == "x.json: env/task/ippo/b was not read: missing key 'step_count'."


@pytest.mark.parametrize("key", ["return", "episode_return", "mean_episode_return"])
@pytest.mark.parametrize("final", [85, 0.85])
def test_win_rate_unit_follows_the_values(key, final, write_json, read_groups):
    entries = [{key: [1], "win_rate": [x]} for x in (final / 100, final)]
    write_json("a.json", nest_runs(ippo={"0": make_run(entries[1], *entries)}))
    [[record]] = [group.records for group in read_groups()]
    assert record.scores["win_rate"] == 0.85
    assert record.curves["win_rate"].values == pytest.approx([0.0085, 0.85])


def test_mava_win_rate_below_1_needs_another_seed(write_json, read_groups):
    def write_seed(seed, win_rate):
        entry = {"mean_episode_return": [1], "win_rate": [win_rate]}
        run = make_run(entry, entry | {"elapsed_time": 0})
        write_json(f"{seed}.json", nest_runs(ff_ippo={f"seed_{seed}": run}))

    write_seed(0, 0.625)
    [group] = read_groups()
    assert list(group.scores) == ["return"]
    assert group.flags[-1].startswith("win_rate omitted")
    write_seed(1, 50)
    assert read_groups()[0].scores["win_rate"].tolist() == [0.00625, 0.5]


@pytest.fixture
def write_sacred(write_json):
    def write(seed, score, env_args=(), **settings):
        config = {"env": "sc2", "name": "qmix", "seed": seed, "t_max": 50} | settings
        config["env_args"] = {"map_name": "3m", "seed": seed} | dict(env_args)
        write_json(f"{seed}/config.json", config)
        info = {"test_return_mean": [score], "test_return_mean_T": [50]}
        write_json(f"{seed}/info.json", info)

    return write


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env_args": {"obs_pathing_grid": True}}, "3m (obs_pathing_grid=true): qmix"),
        ({"env_args": {"units": {"count": 5}}}, "3m (units.count=5): qmix"),
        ({"reward_scalarisation": "mean"}, "3m (reward_scalarisation=mean): qmix"),
        ({"test_greedy": False}, "3m: qmix (test_greedy=false)"),
        ({"log_std_init": -1}, "3m: qmix (log_std_init=-1)"),
        ({"replay_ratio": 4}, "3m: qmix (replay_ratio=4)"),
        ({"checkpoint_path": "/models/1"}, "3m: qmix (from_checkpoint=true)"),
        ({"t_max": 40}, "3m: qmix (steps=40)"),
    ],
)
def test_sacred_setting_separates_runs(settings, expected, write_sacred, read_groups):
    write_sacred(0, 20, **settings)
    write_sacred(1, 0, use_cuda=True, log_interval=5)
    write_sacred(2, 0, {"replay_dir": "/replays"}, label="rerun")
    rows = {f"{x.task_label}: {x.method}": x.scores["return"] for x in read_groups()}
    assert rows.pop(expected).tolist() == [20]
    assert [scores.tolist() for scores in rows.values()] == [[0, 0]]


def test_teacher_gap_uses_the_absolute_metric(write_run, read_groups):
    directory = write_run("runs", 0, {10: {"return": 1, "teacher_return": 9}})
    absolute = '{"step": 10, "return": 5, "teacher_return": 8}'
    (directory / "absolute.json").write_text(absolute)
    assert read_groups()[0].scores["teacher_gap"].tolist() == [3]
