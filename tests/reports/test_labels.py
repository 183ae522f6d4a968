"""The `label` of a run."""

import csv
import json

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import halfsight as hs
from halfsight.reports.differences import compute_differences
from halfsight.reports.discovery import read_results

LOW, HIGH = {"width": 8}, {"width": 16}


@pytest.fixture
def write_labelled_runs(write_run):
    """Write a run for each (label, method, settings). None omits the label."""

    def write(runs):
        for seed, (label, method, settings) in enumerate(runs):
            config = {} if label is None else {"label": label}
            returns = {0: 0, 10: seed}
            write_run(
                "runs", seed, returns, {"method": method}, method=settings, **config
            )

    return write


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(None, "vdn", {}), ("", "vdn", {})], {"vdn": 2}),
        ([("A", "vdn", {}), ("A", "vdn", {}), ("a", "vdn", {})], {"A": 2, "a": 1}),
        (
            [("A", "vdn", LOW), ("B", "vdn", HIGH), ("", "vdn", {})],
            {"A": 1, "B": 1, "vdn": 1},
        ),
        (
            [("A", "vdn", LOW), ("A", "vdn", HIGH)],
            {"A (width=8)": 1, "A (width=16)": 1},
        ),
        (
            [("A", "vdn", LOW), ("A", "mappo", HIGH)],
            {"A (method=vdn)": 1, "A (method=mappo)": 1},
        ),
        ([("vdn", "vdn", {}), ("", "vdn", {})], {"vdn [label]": 1, "vdn": 1}),
        (
            [("vdn (width=8)", "qmix", {}), ("", "vdn", LOW), ("", "vdn", HIGH)],
            {"vdn (width=8) [label]": 1, "vdn (width=8)": 1, "vdn (width=16)": 1},
        ),
        ([("a\nb", "vdn", {}), ("a b", "vdn", {})], {"a b": 1, "a b [label]": 1}),
    ],
)
def test_runs_are_pooled_by_label_method_and_settings(
    runs, expected, write_labelled_runs, read_groups
):
    write_labelled_runs(runs)
    assert {group.method: group.run_count for group in read_groups()} == expected


def test_equal_runs_with_different_labels_are_not_duplicates(write_run, read_groups):
    for label in "AB":
        write_run(label, 0, {10: 1}, label=label)
    assert [group.method for group in read_groups()] == ["A", "B"]


def test_run_whose_label_is_not_a_string_is_skipped(write_labelled_runs, tmp_path):
    write_labelled_runs([("A", "vdn", {}), (3, "vdn", {})])
    [message] = read_results([tmp_path]).skipped_messages
    assert message.endswith("seed-1 was not read: label must be a string, got 3.")


def test_against_takes_a_label_and_prefers_its_exact_case(
    write_labelled_runs, read_groups
):
    write_labelled_runs(
        [("Ours", "vdn", LOW), ("Ours", "vdn", HIGH), ("ours", "vdn", {})]
    )
    groups = read_groups()

    def get_baselines(against):
        return {x.against for x in compute_differences(groups, against)}

    assert get_baselines("Ours") == {"Ours (width=8)", "Ours (width=16)"}
    assert get_baselines("ours") == {"ours"}
    assert get_baselines("OURS (width=8)") == {"Ours (width=8)"}
    with pytest.raises(hs.UsageError, match=r"Choices: Ours \(width=8\)"):
        get_baselines("vdn")


def test_label_stays_text_in_every_output(write_labelled_runs, tmp_path, monkeypatch):
    formula, markup, maths = "=1+1", "../<b>x</b>|*y*", r"_a $\unknown{$"
    write_labelled_runs([(label, "vdn", {}) for label in (formula, markup, maths)])
    drawn_texts = set()

    def draw_figure(figure, file, format, **_):
        # Laying out the text is what fails if Matplotlib parses it as mathematics.
        if format == "png":
            figure.draw_without_rendering()
            drawn_texts.update(x.get_text().strip() for x in figure.findobj(Text))
        file.write(b"figure")

    monkeypatch.setattr(Figure, "savefig", draw_figure)
    out = hs.report(tmp_path, out=tmp_path / "out", against=markup).parent
    texts = {path.name: path.read_text("utf-8") for path in out.iterdir()}
    assert drawn_texts >= {formula, markup, maths}
    for name in ("summary.csv", "curves.csv"):
        methods = {row["method"] for row in csv.DictReader(texts[name].splitlines())}
        assert methods == {f"'{formula}", markup, maths}
    differences = csv.DictReader(texts["differences.csv"].splitlines())
    assert {row["against"] for row in differences} == {markup}
    assert "../&lt;b&gt;x&lt;/b&gt;|*y*" in texts["index.html"]
    assert "<b>x" not in texts["index.html"]
    assert "| `../<b>x</b> *y*` |" in texts["summary.md"]
    assert r"\_a \$\textbackslash{}unknown\{\$" in texts["summary.tex"]
    exported = json.loads(texts["results.json"])["game"]["two-step"]
    assert exported.keys() == {formula, markup, maths}
    assert not any(
        "vdn" in text for name, text in texts.items() if name != "index.html"
    )
