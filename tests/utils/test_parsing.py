import pytest

import halfsight as hs
from halfsight.cli.main import main
from halfsight.utils.files import read_json


def nest_lists(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "line",
    [
        f"option = {nest_lists(2000)}",
        # These two parse, and would overflow the stack only in later code.
        f"option = {nest_lists(400)}",
        ".".join(["option"] * 990) + " = 1",
    ],
    ids=["2000 lists", "400 lists", "dotted keys"],
)
def test_a_deeply_nested_config_gets_a_short_refusal(line, tmp_path, capsys):
    (file := tmp_path / "config.toml").write_text(f"[task]\n{line}")
    assert main(["train", "vdn", "game/two-step", "--config", str(file)]) == 2
    assert capsys.readouterr().err == (
        f"halfsight: {file} is not valid TOML: "
        "lists and tables are nested more than 32 deep.\n"
    )


def test_json_is_read_up_to_the_depth_limit(tmp_path):
    (file := tmp_path / "data.json").write_text(nest_lists(32))
    assert str(read_json(file)) == nest_lists(32)
    for text in (nest_lists(33), nest_lists(100_000), "9" * 5000):
        file.write_text(text)
        with pytest.raises(hs.UsageError, match=r"data\.json is not valid JSON"):
            read_json(file)
