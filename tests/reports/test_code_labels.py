import pytest

import halfsight as hs


def make_code(**fields):
    return {"path": "../../env.py", "name": "make", "hash": "a" * 64} | fields


EASY, HARD = (f"pettingzoo//home/user/{name}/env.py:make" for name in ("easy", "hard"))
EDITED = make_code(hash="b" * 64)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(EASY, None), (HARD, None)], {"easy/env.py:make": 1, "hard/env.py:make": 1}),
        (
            [(EASY, make_code()), (HARD, EDITED), (EASY, None)],
            {"easy/env.py:make": 2, "hard/env.py:make": 1},
        ),
        ([(EASY, make_code()), (HARD, make_code())], {"env.py:make": 2}),
        ([(EASY, make_code()), (EASY, None)], {"env.py:make": 2}),
        (
            [(EASY, None), (HARD, make_code())],
            {"easy/env.py:make": 1, "hard/env.py:make": 1},
        ),
        (
            [(EASY, make_code()), (EASY, EDITED), (EASY, None)],
            {f"env.py:make[{x}]": 1 for x in ("aaaaaaa", "bbbbbbb", "unrecorded")},
        ),
        (
            [("custom/Guess", make_code(arguments=f"offset={x}")) for x in (0, 50, 50)],
            {"Guess[offset=0]": 1, "Guess[offset=50]": 2},
        ),
        (
            [
                ("custom/Guess", make_code(arguments=f"file='/home/user/{x}/map.txt'"))
                for x in "ab"
            ],
            {"Guess[file='a/map.txt']": 1, "Guess[file='b/map.txt']": 1},
        ),
        (
            [
                ("custom/factory/<lambda>", make_code(path="../../a.py")),
                ("custom/factory/<lambda>", make_code(path="../../b.py", hash="b")),
            ],
            {"factory/<lambda>[a.py]": 1, "factory/<lambda>[b.py]": 1},
        ),
        (
            [("dpomdp//home/user/x.dpomdp", {"hash": x}) for x in ("12", "34")],
            {"x.dpomdp[12]": 1, "x.dpomdp[34]": 1},
        ),
    ],
)
def test_tasks_are_pooled_by_code(runs, expected, write_run, read_groups):
    for seed, (task, code) in enumerate(runs):
        config = {"code": {"task": code}} if code else {}
        write_run(f"runs-{seed}", seed, {10: 1}, {"task": task}, **config)
    assert {group.task_label: group.run_count for group in read_groups()} == expected


def test_unrecorded_run_pools_with_seeds_added_after_a_move(write_run, read_groups):
    write_run("cell", 0, {10: 1}, {"task": EASY})
    # The new run also records settings that the old one lacks, at their defaults.
    settings = {"method": {"double_q": True}, "code": {"task": make_code()}}
    write_run("cell", 1, {10: 1}, {"task": HARD}, **settings)
    [group] = read_groups()
    assert group.flags == ["too few seeds (2)", "1 with no record of their code"]


def test_outputs_contain_no_absolute_path(
    write_run, read_groups, tmp_path, figure_titles
):
    mixer = {"mixer": f"{tmp_path}/mixers.py:Gated"}
    for seed, digest in enumerate(("1111", "2222")):
        code = {"mixer": make_code(path="../../mixers.py", name="Gated", hash=digest)}
        write_run(digest, seed, {0: 0, 10: 1}, method=mixer, code=code)
    write_run("builtin", 0, {0: 0, 10: 1}, method={"mixer": "qmix"})
    write_run("damaged", 0, {10: 1}).joinpath("config.toml").write_text("[")
    assert [group.method for group in read_groups()] == [
        "vdn (mixer=Gated[1111])",
        "vdn (mixer=Gated[2222])",
        "vdn (mixer=qmix)",
    ]
    for file in hs.report(tmp_path, out=tmp_path / "out").parent.iterdir():
        assert str(tmp_path) not in file.read_text(encoding="utf-8")
