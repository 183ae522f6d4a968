import json

import pytest
import tomli_w
from matplotlib.figure import Figure

from halfsight.reports.discovery import read_results
from halfsight.reports.groups import group_records


@pytest.fixture
def write_json(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
        return path

    return write


@pytest.fixture
def write_run(tmp_path):
    """Write a Halfsight run. `returns` maps each step to a return, or to a row."""

    def write(name, seed, returns, run=(), **config):
        directory = tmp_path / name / f"seed-{seed}"
        directory.mkdir(parents=True)
        defaults = {"format": 1, "seed": seed, "steps": max(returns)}
        defaults["run"] = {"method": "vdn", "task": "game/two-step"} | dict(run)
        config = defaults | {"method": {}, "task": {}} | config
        (directory / "config.toml").write_text(tomli_w.dumps(config))
        rows = [
            {"step": step} | (x if isinstance(x, dict) else {"return": x})
            for step, x in returns.items()
        ]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (directory / "metrics.jsonl").write_text(lines)
        return directory

    return write


@pytest.fixture
def read_groups(tmp_path):
    return lambda: group_records(read_results([tmp_path]).records)


@pytest.fixture
def figure_titles(monkeypatch):
    """Skip rendering, which is slow, and collect the text above each figure."""
    titles = []

    def save_figure(figure, file, **_):
        titles.append(" ".join(figure.get_suptitle().split()))
        file.write(b"figure")

    monkeypatch.setattr(Figure, "savefig", save_figure)
    return titles
