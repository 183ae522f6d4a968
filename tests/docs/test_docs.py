"""Runs the examples in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.studies.grid import read_study

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_code_block(page, language, heading="#"):
    """Return the first fenced block in `language` after `heading`."""
    section = (DOCS_DIRECTORY / page).read_text(encoding="utf-8").partition(heading)[2]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)[0]


def test_custom_task_example_reaches_optimal_return(capsys):
    exec(read_code_block("usage.md", "python", "### Custom tasks"), {})
    assert capsys.readouterr().out == "2.0\n"


def test_custom_mixer_example_trains_and_is_not_imported_from_config(capsys):
    source = read_code_block("plugins.md", "python", "## Mixers")
    assert source.count("\n") < 30
    Path("linear.py").write_text(source, encoding="utf-8")
    command = read_code_block("plugins.md", "sh", "## Mixers").splitlines()[0].split()
    assert main([*command[1:], "--out", "run", "--steps", "1e4"]) == 0
    Path("linear.py").unlink()
    assert hs.evaluate("run", episodes=2)["return"] >= 7

    config = Path("run/seed-0/config.toml")
    Path("untrusted.py").write_text("open('import_marker', 'w')")
    config.write_text(config.read_text().replace("linear.py", "untrusted.py"))
    assert main(["train", "qmix", "game/two-step", "--config", str(config)]) == 2
    assert f"--method.mixer {Path.cwd()}/untrusted.py:Linear" in capsys.readouterr().err
    assert not Path("import_marker").exists()


def test_tutorial_exports_policy_that_runs_without_halfsight(capsys):
    source = read_code_block("tutorial.md", "python")
    assert source.count("\n") <= 40
    Path("meet.py").write_text(source, encoding="utf-8")
    for command in read_code_block("tutorial.md", "sh").splitlines():
        assert main(command.split()[1:]) == 0
    assert "100 episodes: win rate 100.0%" in capsys.readouterr().out
    program = "import sys; sys.modules.update(jax=None, halfsight=None)\n"
    program += read_code_block("tutorial.md", "python", "## 3.")
    assert subprocess.check_output([sys.executable, "-c", program]) == b"met: True\n"


def test_comparison_page_tunes_compares_and_exports():
    def shrink(text):
        text = text.replace("battle/3m", "game/two-step").replace("1e5", "200")
        text = text.replace("battle-3m", "game-two-step").replace("1, 2, 3, 4", "1")
        return text.replace("--trials 12", "--trials 1")

    Path("average.py").write_text(read_code_block("comparison.md", "python"))
    Path("study.toml").write_text(shrink(read_code_block("comparison.md", "toml")))
    for heading in ("## 2.", "## 3.", "## 4.", "## 5."):
        for line in shrink(
            read_code_block("comparison.md", "sh", heading)
        ).splitlines():
            arguments = [next(Path().glob(x)) if "*" in x else x for x in line.split()]
            assert main(list(map(str, arguments[1:]))) == 0
    assert "| `Average` | `GRU` |" in Path("report/summary.md").read_text()
    assert Path("policy.onnx").exists()


def test_study_and_slurm_examples_are_valid():
    blocks = [read_code_block(page, "toml") for page in ("studies.md", "slurm.md")]
    Path("study.toml").write_text("\n".join(blocks), encoding="utf-8")
    study = read_study("study.toml")
    assert len(study.cells) == 2 * 2 * 2 + 2 * 2 * 2
    assert study.slurm.sbatch["gres"] == "gpu:a100:1"


def test_invalid_custom_mixer_is_rejected_before_training():
    source = read_code_block("plugins.md", "python", "## Mixers")
    Path("linear.py").write_text(source.replace("weights @ q", "q[:, None]"))
    for name, message in [
        ("Lineal", "Did you mean 'Linear'"),
        ("Linear", r"float32\[2\], not float32\[2, 1\]"),
    ]:
        settings = {"method": {"mixer": f"linear.py:{name}"}}
        with pytest.raises(hs.UsageError, match=message):
            hs.train("qmix", "game/two-step", settings=settings)
    assert not Path("runs").exists()
