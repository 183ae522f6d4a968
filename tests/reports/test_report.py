import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.reports.discovery import read_results
from halfsight.reports.groups import group_records
from halfsight.reports.tables import summarise_group

STORED_RUN = Path(__file__).parents[1] / "storage/stored/format-1/elp"
HTML_NAME, FORMULA_NAME = "<b>x</b>", "=1+1"


def write_native_run(directory, method, seed, returns, **changes):
    run = hs.Run(directory / f"seed-{seed}")
    run.path.mkdir(parents=True)
    shutil.copy(STORED_RUN / "config.toml", run.config_file)
    config = run.config
    record = config["run"] | {"method": method}
    run.amend_config(
        {
            "run": record,
            "seed": seed,
            "steps": 200,
            "method": config["method"] | changes,
        }
    )
    for index, episode_return in enumerate(returns):
        run.log(
            {
                "step": 100 * index,
                "seconds": 3.0 + index,
                "return": episode_return,
                "teacher_return": 9,
            }
        )
    return run


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mes résultats")
    for seed in range(5):
        write_native_run(directory / "a", HTML_NAME, seed, [0, 1, seed], td_lambda=0.5)
    best = write_native_run(directory / "b", HTML_NAME, 0, [0, 7, 2], td_lambda=0)
    best.absolute_file.write_text('{"step": 200, "return": 6.5}')
    write_native_run(directory / "c", FORMULA_NAME, 0, [0, 4])
    write_native_run(directory / "c", FORMULA_NAME, 1, [])
    write_native_run(directory / "d", "broken", 0, [1]).metrics_file.write_text(
        "{]\n{}\n"
    )
    assert (
        main(
            [
                "report",
                str(directory),
                str(directory / "a"),
                "--out",
                str(directory / "out"),
            ]
        )
        == 0
    )
    return directory / "out"


def test_summary_tables_have_expected_scores_and_escaped_names(report_directory):
    with (report_directory / "summary.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert ",".join(header) == "task,method,runs,metric,mean,iqm,low,high,flags"
    rows_by_method = {row[1]: row[2:-1] for row in rows if row[3] == "return"}
    assert rows_by_method[f"'{FORMULA_NAME}"] == ["1", "return", "4", "4", "", ""]
    assert rows_by_method[f"{HTML_NAME} (td_lambda=0)"][2] == "6.5"
    # 0 to 4 have a standard error of √0.5, and t is 2.776.
    runs, _, *numbers = rows_by_method[f"{HTML_NAME} (td_lambda=0.5)"]
    assert [int(runs), *map(float, numbers)] == pytest.approx(
        [5, 2, 2, 0.037, 3.963], abs=1e-3
    )
    assert (
        r"\textless{}b\textgreater{}x" in (report_directory / "summary.tex").read_text()
    )


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def assert_safe_and_complete(document):
    assert not document.tags & {"b", "script", "link"}
    assert all(link.startswith(("data:image/png", "#")) for link in document.links)
    for text in (
        HTML_NAME,
        FORMULA_NAME,
        "2 unfinished",
        "at step 100 of 200",
        "too few seeds (1)",
        "corrupt at line 1",
        "not StarCraft II",
    ):
        assert text in document.text


def test_html_is_self_contained_and_lists_flags(report_directory):
    assert_safe_and_complete(
        ParsedHtml((report_directory / "index.html").read_text(encoding="utf-8"))
    )
    figure_names = (
        "return-steps return-seconds teacher-gap-steps return-iqm return-profile "
    )
    figure_names += "return-improvement ablation-method-td-lambda"
    for suffix, magic_bytes in ((".pdf", b"%PDF"), (".png", b"\x89PNG")):
        files = {
            f.stem: f.read_bytes()[:4] for f in report_directory.glob(f"*{suffix}")
        }
        assert files == {f"battle-{name}": magic_bytes for name in figure_names.split()}


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_browser_shows_escaped_names_and_loads_every_figure(report_directory, tmp_path):
    # Add the probe to a copy, because the page's security policy blocks scripts.
    probe = """<script>onload = () => { document.body.textContent = JSON.stringify({
        widths: [...document.images].map(image => image.naturalWidth),
        bold: document.querySelectorAll("b").length, text: document.body.innerText,
        overflows: document.body.scrollWidth > innerWidth}) }</script>"""
    html = (report_directory / "index.html").read_text(encoding="utf-8")
    (copy := tmp_path / "page.html").write_text(probe + html, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync dump-dom "
    flags += "disable-background-networking disable-component-update"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [
        f"--user-data-dir={tmp_path}",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        copy.as_uri(),
    ]
    dom = subprocess.run(
        command, capture_output=True, check=True, timeout=120
    ).stdout.decode()
    text = ParsedHtml(dom[dom.index("<body") :]).text
    measurements = json.loads(text)
    assert (len(measurements["widths"]), min(measurements["widths"]) > 500) == (7, True)
    assert (
        measurements["bold"],
        measurements["overflows"],
        HTML_NAME in measurements["text"],
    ) == (0, False, True)


def read_returns(*paths):
    return {
        (g.task, g.method): g.scores["return"].tolist()
        for g in group_records(read_results(paths).records)
        if g.scores
    }


def test_exported_json_round_trips_and_is_not_counted_twice(report_directory, tmp_path):
    text = json.dumps(
        json.loads((report_directory / "results.json").read_text()), indent=1
    )
    (file := tmp_path / "résultats.JSON").write_bytes(
        text.replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert (
        read_returns(file)
        == read_returns(report_directory)
        == read_returns(report_directory.parent)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ('{"e": {"t": [1]}}', "not nested as environment"),
        (
            '{"e": {"t": {"a": {"r": {"step_0": {"return": [1]}}}}}}',
            "missing key 'step_count'",
        ),
        (
            '{"e": {"t": {"a": {"r": {"absolute_metrics": {"win_rate": [850]}}}}}}',
            "win_rate must be between 0 and 100, got 850",
        ),
        ('{"e": {"t": {"a": {"r": {}, "r": {}}}}}', "the key 'r' occurs 2 times"),
        ('{"e": {"t": {"a": {"r": [1]}}}}', "the run must be a JSON object"),
    ],
)
def test_malformed_json_is_rejected_with_the_cause(content, message, tmp_path):
    (file := tmp_path / "x.json").write_text(content)
    with pytest.raises(hs.UsageError, match=message):
        hs.report(file, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mava_win_rate_is_a_percentage(tmp_path):
    run = {"step_1": {"step_count": 5, "mean_episode_return": [1, 3], "win_rate": [50]}}
    (file := tmp_path / "x.json").write_text(
        json.dumps({"e": {"t": {"a": {"r": run}}}})
    )
    [record] = read_results([file]).records
    assert (record.scores, record.is_finished) == (
        {"return": 2, "win_rate": 0.5},
        False,
    )


def test_real_result_files_give_their_published_values(test_data):
    records, skipped_messages = read_results([test_data / "results"])
    sacred = {
        Path(r.name).name: (
            r.method,
            r.evaluation_count,
            r.last_step,
            r.is_finished,
            r.scores["win_rate"],
            round(r.scores.get("return", -1), 4),
        )
        for r in records
        if r.source == "PyMARL"
    }
    assert not skipped_messages
    assert sacred == {
        "27": ("qmix", 205, 2043076, True, 0.96875, 19.7744),
        "54": ("qmix", 205, 2043382, True, 1, 20),
        "109": ("qmix", 22, 210228, False, 0.59375, 16.6240),
        "116": ("qmix", 205, 2043373, True, 1, 20),
        "117": ("vdn", 205, 2043286, True, 1, 20),
        "57": ("qmix", 14, 13217, False, 0, -1),
    }
    rows = {
        (g.task, g.method): summarise_group(g).get("return")
        for g in group_records(records)
    }
    assert rows["smac/8m", "qmix"].runs == 4
    iqms = [round(row.iqm, 4) for (task, _), row in rows.items() if "Matrax" in task]
    assert iqms == [174.9042, 175, 49.9938, 50]
