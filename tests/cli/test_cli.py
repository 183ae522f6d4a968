import inspect
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from toys import drop_seconds

import halfsight as hs
from halfsight.cli.main import main
from halfsight.cli.scores import format_scores
from halfsight.utils.files import read_toml

TRAIN_ARGUMENTS = shlex.split(
    "train elp battle/3m --steps 2e3 --eval.every 1000 --eval.episodes 8 "
    "--method.width 8 --method.teacher-width=8 --method.mixer vdn --method.replay 2000 "
    "--task.sight-range 7"
)


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_in_subprocess(*arguments, cwd):
    command = [sys.executable, "-m", "halfsight", *arguments]
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(cwd / "cache"),
        "JAX_NUM_CPU_DEVICES": "2",
    }
    return subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    directory = tmp_path_factory.mktemp("déjà vu")
    process = run_in_subprocess(*TRAIN_ARGUMENTS, cwd=directory)
    return directory, hs.Run(directory / "runs/elp-battle-3m/seed-0"), process


def test_train_prints_scores_and_writes_the_run_directory(training):
    _, run, process = training
    assert "win rate" in process.stdout
    assert "curve.png" in process.stdout
    assert "\x1b" not in process.stderr
    assert {path.name for path in run.path.glob("[!.]*")} == {
        "config.toml",
        "layout.json",
        "metrics.jsonl",
        "policy.safetensors",
        "best.safetensors",
        "checkpoint.safetensors",
        "curve.png",
    }
    assert len({path.stat().st_mode for path in run.path.glob("[!.]*")}) == 1
    assert run.curve_file.read_bytes().startswith(b"\x89PNG")
    assert [row["step"] // 1000 for row in run.metrics] == [0, 1, 2]
    expected_keys = {
        "seconds",
        "return",
        "episode_length",
        "win_rate",
        "teacher_return",
        "kl_loss",
    }
    assert expected_keys <= set(run.metrics[-1])
    config = run.config
    assert (config["format"], config["run"]["devices"]) == (2, jax.device_count())
    assert config["task"]["sight_range"] == 7
    assert config["method"]["collector"] == "student"


def test_stored_config_reproduces_the_run_in_a_new_directory(training):
    directory, run, _ = training
    run_in_subprocess(
        "train", "elp", "battle/3m", "--config", run.config_file, cwd=directory
    )
    repeated_run = hs.Run(directory / "runs/elp-battle-3m-2/seed-0")
    assert drop_seconds(repeated_run.metrics) == drop_seconds(run.metrics)
    assert (
        repeated_run.policy_file().read_bytes()[-1000:]
        == run.policy_file().read_bytes()[-1000:]
    )


def test_existing_run_is_not_overwritten(training, capsys):
    _, run, _ = training
    log = run.metrics_file.read_bytes()
    assert (
        main([*TRAIN_ARGUMENTS, "--seeds", "1", "0", "--out", str(run.path.parent)])
        == 2
    )
    assert "never overwritten" in capsys.readouterr().err
    assert run.metrics_file.read_bytes() == log
    assert list(run.path.parent.iterdir()) == [run.path]


def test_eval_json_uses_the_stored_task(training, capsys):
    _, run, _ = training
    assert (
        main(["eval", str(run.path.parent), "--episodes", "10", "--best", "--json"])
        == 0
    )
    scores = json.loads(capsys.readouterr().out)
    assert set(scores) == {"return", "episode_length", "win_rate", "episodes"}
    assert scores["episodes"] == 10
    assert run.make_task().origin[1]["sight_range"] == 7
    assert run.make_task(sight_range=4).origin[1]["sight_range"] == 4


def test_eval_rejects_a_task_with_a_different_spec(training, capsys):
    assert main(["eval", str(training[1].path), "battle/8m"]) == 2
    assert "is for 3 agents, 30 features and 9 actions" in capsys.readouterr().err


def test_maddpg_m_trains_without_an_intrinsic_reward_as_check_suggests(capsys):
    assert main(["check", "game/two-step", "--episodes", "1"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "maddpg-m (with --method.intrinsic false)" in output
    command = (
        "train maddpg-m game/two-step --method.intrinsic false --steps 64 --out run "
        "--eval.episodes 2 --method.envs 2 --method.batch 4 --method.replay 64 "
        "--method.update-every 16 --method.optimiser adam"
    )
    assert main(command.split()) == 0
    assert hs.Run.open("run").metrics[-1]["route_critic_loss"] > 0


def test_eval_prints_a_tiny_exact_return_to_significant_digits(capsys, tmp_path):
    (tmp_path / "tiny.dpomdp").write_text(
        "agents: 1\ndiscount: 1\nvalues: reward\nstates: 1\nstart: uniform\n"
        "actions:\n2\nobservations:\n1\nT: * :\nuniform\nO: * :\nuniform\n"
        "R: * : * : * : * : 1e-6\n"
    )
    command = "eval random dpomdp/tiny.dpomdp --task.horizon 2 --episodes 2"
    assert main(command.split()) == 0
    assert "return 2.000e-06, exact return 2.000e-06" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"return": 4500010.5}, "return 4,500,010.5"),
        ({"intrinsic_return": -0.00123456}, "intrinsic return -0.001235"),
        ({"win_rate": 0.0004}, "win rate 0.04%"),
        ({"teacher_win_rate": 0.9996}, "teacher's win rate 99.96%"),
    ],
)
def test_scores_are_shown_with_significant_digits(scores, expected):
    assert format_scores(scores) == expected


def test_list_names_methods_tasks_and_studies(capsys):
    assert main(["list", "--json"]) == 0
    sections = json.loads(capsys.readouterr().out)
    assert {"elp", "qmix", "maddpg-m"} <= set(sections["methods"])
    assert {"battle/MMM2", "spread/unicast-dynamic"} <= set(sections["tasks"])
    assert {"elp-main", "medium-hold"} <= set(sections["studies"])


def test_train_help_shows_standard_names(capsys):
    with pytest.raises(SystemExit):
        main(["train", "qmix", "battle/3m", "--help"])
    lines = {
        line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line
    }
    assert lines["--method.discount"].endswith("(standard name: gamma)")
    assert lines["--method.batch"].endswith("(standard name: batch_size)")
    assert "standard name" not in lines["--method.td-lambda"]


def test_help_and_unknown_flags_do_not_import_jax():
    program = """
import contextlib, sys
from halfsight.cli.commands import COMMANDS
from halfsight.cli.main import main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    assert main([name, "--gamma"]) == 2
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_train_seeds_is_two_frames_below_the_console_script(monkeypatch):
    callers = []

    def record_callers(**_):
        frames = (frame_info.frame for frame_info in inspect.stack(0)[1:])
        # The tests' run-time type checks add wrapper frames from other packages.
        modules = (frame.f_globals["__name__"] for frame in frames)
        callers.extend(name for name in modules if name.startswith("halfsight"))
        return []

    monkeypatch.setattr(hs, "train_seeds", record_callers)
    assert main(["train", "vdn", "battle/3m"]) == 0
    assert callers == ["halfsight.cli.commands.train", "halfsight.cli.main"]
    pyproject = read_toml(Path(__file__).parents[2] / "pyproject.toml")
    assert pyproject["project"]["scripts"] == {"halfsight": "halfsight.cli.main:main"}


@pytest.mark.parametrize(
    "command",
    [
        "train elp battle/3m --demos 5",
        "train elp battle/3m --method.demos 5",
        "eval random battle/3m --gamma 0.9",
    ],
)
def test_unknown_name_without_a_close_match_has_no_suggestion(command, capsys):
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert "Unknown" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian elp battle/3m", "Did you mean 'train'?"),
        ("train elp", "required: TASK"),
        ("train qmx battle/3m", "Did you mean 'qmix'?"),
        ("train elp battle/mmm2", "Did you mean 'battle/MMM2'?"),
        ("train elp 3m", "Did you mean 'battle/3m'?"),
        ("train elp battle/3m --step 5", "Did you mean '--steps'?"),
        ("train elp battle/3m --sight-range 5", "Did you mean '--task.sight-range'?"),
        ("train elp battle/3m --gamma 0.9", "Did you mean '--method.discount'?"),
        ("train elp battle/3m --batch-size=8", "Did you mean '--method.batch'?"),
        ("train elp battle/3m --mehtod.lr 1", "Did you mean '--method.learning-rate'?"),
        ("train elp battle/3m --test-interval 5", "Did you mean '--eval.every'?"),
        ("train elp battle/3m --total-timesteps 5", "Did you mean '--steps'?"),
        ("train elp battle/3m --method.batch-size 8", "Did you mean 'method.batch'?"),
        ("train elp battle/3m --method.td-lamda 0", "Did you mean 'method.td_lambda'?"),
        ("train qmix battle/3m --method.temperature 1", "Unknown setting"),
        ("train elp battle/3m --method.td-lambda 2", "less than or equal to 1"),
        ("train elp battle/3m --method.learning-rate nan", "finite"),
        ("train elp battle/3m --method.mixer qmax", "Did you mean 'qmix'"),
        ("train elp battle/3m --method.normalise", "needs a value"),
        ("train elp battle/3m --task.sight-range -1", "greater than 0"),
        ("train elp battle/3m --steps 1.5", "steps cannot be '1.5'"),
        ("train elp battle/3m --steps 1e12", "less than or equal to"),
        ("train elp battle/3m --seeds 1 1", "repeat"),
        ("train elp battle/3m --stop-at 0.9", "METRIC=VALUE"),
        ("train ddpg spread/classic --stop-at retrun=0", "Did you mean 'return'?"),
        ("train vdn battle/3m --stop-at win_rate=90", "between 0 and 1"),
        ("train elp battle/3m --config absent.toml", "Cannot read absent.toml"),
        ("train vdn battle/27m_vs_30m --method.replay 2e9", "Lower method.replay"),
        ("train maddpg-m spread/classic", "needs an intrinsic reward"),
        ("train maddpg-m spread/classic", "add --method.intrinsic false"),
        ("train ddpg-oc spread/classic", "maddpg-m (with --method.intrinsic false)"),
        ("train ddpg-oc battle/3m", "pqn, ddpg, maddpg, meta-agent, ippo"),
        ("train qmix spread/unicast-fixed", "--task.discrete true"),
        (
            "train maddpg-m spread/unicast-fixed --method.hold 0",
            "method.hold cannot be",
        ),
        ("eval focusfire battle/3m", "Did you mean 'focus-fire'?"),
        ("eval random", "Name a task"),
        ("eval oracle battle/3m", "no oracle policy"),
        ("eval no/such/run", "There is no run at"),
        ("eval random battle/3m --episodes 0", "episodes cannot be '0'"),
    ],
)
def test_usage_error_is_explained_and_writes_no_files(
    command, message, capsys, tmp_path
):
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
    assert not list(tmp_path.iterdir())
