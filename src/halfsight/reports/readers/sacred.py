"""Reads a sacred directory written by PyMARL, pymarl2 or EPyMARL."""

import datetime
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from halfsight.metrics import RETURN, WIN_RATE
from halfsight.reports.readers.json_values import parse_mean, read_json
from halfsight.reports.records import ReadResult, create_record

_METRIC_KEYS = {
    RETURN.key: ("test_total_return_mean", "test_return_mean"),
    WIN_RATE.key: ("test_battle_won_mean",),
}
# Exact keys, of the writers and their forks, that do not change the expected score.
_IGNORED_KEYS = {
    *("name", "env", "seed", "t_max", "label", "repeat_id", "hypergroup"),
    *("test_nepisode", "test_interval", "render", "save_replay"),
    *("log_interval", "runner_log_interval", "learner_log_interval"),
    *("use_cuda", "buffer_cpu_only", "device", "thread_num", "unique_token"),
    *("use_tensorboard", "tensorboard_log_interval", "runner_log_heatmaps_interval"),
    *("local_results_path", "save_model", "save_model_interval"),
    *("use_wandb", "wandb_team", "wandb_project", "wandb_mode", "wandb_save_model"),
    *("checkpoint_path", "load_step", "reward_scalarisation"),
}
_IGNORED_ENV_KEYS = {"seed", "debug", "replay_dir", "replay_prefix"}


def read_sacred(directory: Path, name: str) -> ReadResult:
    """Read the run in `directory`, which the report shows as `name`."""
    config = read_json(directory / "config.json")
    info, metrics = (
        read_json(file) if file.exists() else {}
        for file in (directory / "info.json", directory / "metrics.json")
    )
    rows = []
    for metric, keys in _METRIC_KEYS.items():
        key = next((key for key in keys if key in metrics or key in info), None)
        if key is not None:
            rows += _parse_rows(metric, key, info, metrics)
    env_args = dict(config.pop("env_args"))
    task = env_args.pop("map_name", None) or env_args.pop("key", None) or config["env"]
    # EPyMARL's scalarisation sets the unit of the return, so it belongs to the task.
    # Without a common reward, the logged total is the agents' sum.
    env_args["reward_scalarisation"] = (
        config.get("reward_scalarisation", "sum")
        if config.get("common_reward", True)
        else "sum"
    )
    # Each seed loads another file, so the path itself would prevent pooling.
    config["from_checkpoint"] = bool(config.get("checkpoint_path"))
    budget = None if config.get("t_max") is None else int(parse_mean(config["t_max"]))
    last_step = max((row["step"] for row in rows), default=0)
    # The last evaluation is within one interval of t_max, and may not be flushed.
    tolerance = 2 * parse_mean(config.get("test_interval", 0))
    record = create_record(
        rows,
        {},
        name=name,
        short_name=directory.name,
        source="PyMARL",
        environment={"sc2": "smac"}.get(config["env"], str(config["env"])),
        task=str(task),
        method=str(config["name"]),
        seed=config.get("seed"),
        task_settings=_flatten_settings(env_args, _IGNORED_ENV_KEYS),
        method_settings=_flatten_settings(config, _IGNORED_KEYS),
        budget=budget,
        is_finished=budget is None or last_step + tolerance >= budget,
    )
    return ReadResult([record], [])


def _parse_rows(
    metric: str, key: str, info: Mapping[str, Any], metrics: Mapping[str, Any]
) -> list[dict[str, float]]:
    if key in metrics:
        series = metrics[key]
        times = list(map(datetime.datetime.fromisoformat, series["timestamps"]))
        columns = {
            "step": series["steps"],
            metric: series["values"],
            "seconds": [(time - times[0]).total_seconds() for time in times],
        }
    else:
        columns = {"step": info[f"{key}_T"], metric: info[key]}
    lengths = [len(column) for column in columns.values()]
    # A snapshot taken between two appends has one extra item in one list.
    if max(lengths) - min(lengths) > 1:
        raise ValueError(f"{key} has {lengths[1]} values for {lengths[0]} steps")
    return [
        dict(zip(columns, map(parse_mean, values), strict=True))
        for values in zip(*columns.values(), strict=False)
    ]


def _flatten_settings(
    settings: Mapping[str, Any], ignored_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Give nested settings dotted keys, so that a label shows only those that vary."""
    flat = {}
    for key, value in settings.items():
        if key in ignored_keys:
            continue
        if isinstance(value, Mapping):
            flat |= {f"{key}.{k}": x for k, x in _flatten_settings(value).items()}
        else:
            flat[key] = value
    return flat
