import pytest

import halfsight as hs
from halfsight.reports import output_directory
from halfsight.reports.discovery import read_results

pytestmark = pytest.mark.usefixtures("figure_titles")


def make_results(environment="env"):
    run = {"step_0": {"step_count": 1, "return": [1]}}
    return {environment: {"task": {"ippo": {"seed_0": run}}}}


def read_files(directory):
    return {x.name: x.read_bytes() for x in directory.iterdir() if x.is_file()}


def assert_report_is_rejected(source, directory, name):
    before = read_files(directory)
    with pytest.raises(hs.UsageError, match=f"would replace {name} in"):
        hs.report(source, out=directory)
    assert read_files(directory) == before


def test_input_is_not_replaced(write_json, tmp_path):
    assert_report_is_rejected(
        write_json("results.json", make_results()), tmp_path, "results.json"
    )


def test_exported_json_is_not_replaced_when_it_is_the_input(write_json, tmp_path):
    directory = hs.report(
        write_json("a.json", make_results()), out=tmp_path / "x"
    ).parent
    assert_report_is_rejected(directory / "results.json", directory, "results.json")


@pytest.mark.parametrize("name", ["index.html", "summary.tex", "env-return-steps.pdf"])
@pytest.mark.parametrize("has_report", [False, True])
def test_user_file_is_not_replaced(name, has_report, write_json, tmp_path):
    source = write_json("a.json", make_results())
    if has_report:
        hs.report(source, out=tmp_path)
    (tmp_path / name).write_text("written by the user")
    assert_report_is_rejected(source, tmp_path, name)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_rerun_reads_user_json_and_deletes_stale_outputs(
    has_manifest, write_json, tmp_path
):
    write_json("a.json", make_results("old"))
    hs.report(tmp_path, out=tmp_path)
    if not has_manifest:
        (tmp_path / output_directory.MANIFEST_FILE).unlink()
    write_json("a.json", make_results("new"))
    (tmp_path / "old-drawing.png").write_text("written by the user")
    hs.report(tmp_path, out=tmp_path)
    assert [record.environment for record in read_results([tmp_path]).records] == [
        "new"
    ]
    assert {file.name for file in tmp_path.glob("*.p*")} == {
        "new-return-steps.pdf",
        "new-return-steps.png",
        "old-drawing.png",
    }


def test_user_json_beside_a_report_without_manifest_is_kept(write_json, tmp_path):
    source = write_json("a.json", make_results())
    directory = hs.report(source, out=tmp_path / "out").parent
    (directory / output_directory.MANIFEST_FILE).unlink()
    write_json("out/results.json", make_results("user"))
    assert [x.environment for x in read_results([tmp_path]).records] == ["env", "user"]
    assert_report_is_rejected(source, directory, "results.json")


def test_interrupted_report_can_be_rerun(tmp_path):
    output_directory.write_report_files(tmp_path, {"a": b"1", "b": b"1"}, [])
    with pytest.raises(FileNotFoundError):
        output_directory.write_report_files(tmp_path, {"a": b"2", "x/y": b"2"}, [])
    output_directory.write_report_files(tmp_path, {"a": b"3"}, [])
    assert read_files(tmp_path).keys() == {"a", output_directory.MANIFEST_FILE}
