"""Runs whose method, or one of its components, is the user's code."""

import sys

import pytest

import halfsight as hs
from halfsight.methods.registry import find_method


def make_config(role, reference, digest="1", **options):
    """Return the arguments of `write_run` for one plug-in. None omits `[code]`."""
    config = {"method": {role: reference, f"{role}_options": options}}
    if role == "method":
        config = {"run": {"method": reference}, "method": options}
    table = {"name": reference.rpartition(":")[2], "hash": digest}
    return config | ({"code": {role: table}} if digest else {})


@pytest.fixture
def count_runs(write_run, read_groups):
    """Write a run for each config, and return the size of each row by its name."""

    def count(*configs):
        for seed, config in enumerate(configs):
            write_run(f"runs-{seed}", seed, {0: 0, 10: seed}, **config)
        return {group.method: group.run_count for group in read_groups()}

    return count


@pytest.mark.parametrize("role", ["method", "network", "some_future_role"])
@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        (
            [("/a/x.py:A", "1"), ("/moved/x.py:A", "1"), ("__main__:B", "2")],
            {"A": 2, "B": 1},
        ),
        ([("/a/x.py:A", "1"), ("/a/x.py:A", "2")], {"A[1]": 1, "A[2]": 1}),
        ([("/a/x.py:A", "1"), ("/a/y.py:A", "2")], {"A[x.py]": 1, "A[y.py]": 1}),
        ([("/a/x.py:A", None), ("/b/x.py:A", None)], {"A[a/x.py]": 1, "A[b/x.py]": 1}),
        ([("one:A", ""), ("two:A", "")], {"one:A": 1, "two:A": 1}),
    ],
)
def test_plugins_are_named_by_class_and_pooled_by_code(
    role, plugins, expected, count_runs
):
    template = "{}" if role == "method" else f"vdn ({role}={{}})"
    actual = count_runs(*(make_config(role, *plugin) for plugin in plugins))
    assert actual == {template.format(name): count for name, count in expected.items()}


def test_plugin_with_a_builtin_name_is_not_pooled_with_it(count_runs):
    assert count_runs({}, make_config("method", "/a/x.py:vdn")) == {
        "vdn": 1,
        "vdn[plug-in]": 1,
    }


def test_versions_of_a_labelled_method_stay_apart(count_runs):
    configs = [make_config("method", "/a/x.py:A", x) | {"label": "Ours"} for x in "12"]
    assert count_runs(*configs) == {"Ours (method=A[1])": 1, "Ours (method=A[2])": 1}


def test_run_without_newer_settings_pools_with_their_defaults(count_runs):
    entry = find_method("vdn")
    defaults = entry.settings.model_construct().model_dump() | dict(entry.defaults)
    assert count_runs({}, {"method": defaults | {"network_options": {}}}) == {"vdn": 2}


def test_options_are_settings_of_the_runs_that_use_their_plugin(
    count_runs, tmp_path, figure_titles
):
    assert count_runs(
        {"method": {"network": "dense", "network_options": {}}},
        make_config("network", "/a/x.py:A", sizes=[8], heads=2),
        make_config("network", "/a/x.py:A", sizes=[8, 8], heads=2),
        make_config("network", "/a/x.py:B", heads=4),
    ) == {
        "vdn (network=A network_options.sizes=[8])": 1,
        "vdn (network=A network_options.sizes=[8, 8])": 1,
        "vdn (network=B)": 1,
        "vdn (network=dense)": 1,
    }
    out = hs.report(tmp_path, out=tmp_path / "out").parent
    assert {path.stem for path in out.glob("*ablation*")} == {
        "game-ablation-method-network",
        "game-ablation-method-network-options-sizes",
    }


def test_report_neither_imports_a_plugin_nor_shows_its_path(
    count_runs, tmp_path, figure_titles, monkeypatch
):
    file, marker = tmp_path / "user_module.py", tmp_path / "imported"
    file.write_text(f"open({str(marker)!r}, 'w').close()\nclass A: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert count_runs(
        make_config("method", f"{file}:A"),
        make_config("channel", "user_module:A", table=f"{tmp_path}/one.npy"),
        make_config("channel", f"{file}:A", table=f"{tmp_path}/two.npy"),
    ) == {
        "A": 1,
        "vdn (channel_options.table=one.npy)": 1,
        "vdn (channel_options.table=two.npy)": 1,
    }
    for path in hs.report(tmp_path, out=tmp_path / "out").parent.iterdir():
        assert str(tmp_path) not in path.read_text("utf-8")
    assert not marker.exists()
    assert "user_module" not in sys.modules
