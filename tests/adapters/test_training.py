"""Training on environments that run in worker processes."""

import contextlib
import functools
import json
import os

import jax
import numpy as np
import psutil
import pytest
from jax.sharding import PartitionSpec as P
from python_envs import ENV_FILE, HeterogeneousEnv, ScriptedEnv
from toys import (
    KEY,
    SMALL,
    Clock,
    collect_rollouts,
    init_learner_state,
    make_learner,
    make_sampler,
    require_devices,
)
from waiting import wait_until

import halfsight as hs
from halfsight.cli.main import main
from halfsight.tasks.vector.callbacks import make_host_callback
from halfsight.training import devices

TASK_NAME = f"pettingzoo/{ENV_FILE}:HeterogeneousEnv"
SETTINGS = {
    "method": SMALL
    | {
        "width": 32,
        "recurrent": False,
        "update_every": 16,
        "epsilon_steps": 1500,
        "learning_rate": 1e-2,
    },
    "eval": {"every": 1500, "episodes": 16},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    return hs.train("vdn", TASK_NAME, steps=3000, out=out, settings=SETTINGS)


def test_heterogeneous_agents_learn_and_get_only_valid_actions(run):
    # The environment asserts that each action is in its agent's space.
    assert run.metrics[0]["return"] < 1.2
    assert run.metrics[-1]["return"] == 2
    assert run.config["task"]["team_reward"] == "mean"
    assert not psutil.Process().children()


@pytest.mark.parametrize("command", ["eval", "watch --out x.gif", "resume --steps 1e6"])
def test_run_needs_its_task_import_path_to_be_given_again(run, command, capsys):
    subcommand, *options = command.split()
    assert main([subcommand, str(run.path), *options]) == 2
    assert f"halfsight {subcommand} {run.path} {TASK_NAME}" in capsys.readouterr().err


def test_environment_output_goes_to_stderr_and_not_into_the_json(run, capfd):
    assert main(["eval", str(run.path), TASK_NAME, "--episodes", "7", "--json"]) == 0
    output = capfd.readouterr()
    assert json.loads(output.out) == {"return": 2, "episode_length": 2, "episodes": 7}
    assert "output of the environment" in output.err


def test_resume_starts_new_episodes_and_keeps_the_log(run):
    previous_rows = run.metrics
    hs.resume(run.path, TASK_NAME, steps=4000)
    assert run.metrics[:-1] == previous_rows
    assert (run.metrics[-1]["step"] >= 4000, run.metrics[-1]["return"]) == (True, 2)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_worker_exception_includes_its_traceback_and_leaves_no_process(tmp_path):
    task = hs.make_task(
        lambda: HeterogeneousEnv(fail_at=3, pid_directory=str(tmp_path / "pids")),
        workers=2,
    )
    (tmp_path / "pids").mkdir()
    message = rf"(?s){ENV_FILE.name}.*raise_error.*simulated failure"
    with pytest.raises(hs.TrainingError, match=message):
        hs.evaluate("random", task, episodes=64 * jax.device_count())
    workers, children = zip(
        *(f.name.split("-") for f in (tmp_path / "pids").iterdir()), strict=True
    )
    assert len(set(workers) - {str(os.getpid())}) >= 2
    # A killed process does not exit immediately.
    wait_until(lambda: all(has_exited(int(pid)) for pid in (*workers, *children)), 5)


def test_worker_exit_is_reported_with_its_status():
    parent = os.getpid()
    task = hs.make_task(lambda: ScriptedEnv() if os.getpid() == parent else os._exit(7))
    with pytest.raises(hs.TrainingError, match="process ended, with status 7"):
        task.batched(1).reset(KEY)


def test_environments_differ_and_depend_on_the_key_but_not_the_worker_count():
    def sample_targets(worker_count, *keys):
        task = hs.make_task(HeterogeneousEnv, workers=worker_count)
        with contextlib.closing(task.batched(8)) as vector_env:
            return [vector_env.reset(key)[1].obs.argmax(-1).tolist() for key in keys]

    targets, other_key_targets = sample_targets(1, KEY, jax.random.key(1))
    [two_worker_targets] = sample_targets(2, KEY)
    assert targets == two_worker_targets != other_key_targets
    assert len(set(map(tuple, targets))) > 3


@pytest.mark.parametrize(
    "distance", [lambda x: abs(x).sum(-1), lambda x: np.linalg.norm(x, 1, axis=-1)]
)
def test_maddpg_m_uses_a_traceable_or_numpy_intrinsic_reward(distance):
    def intrinsic_reward(obs, medium):
        return -distance(obs - medium)

    task = hs.make_task(
        lambda: ScriptedEnv(intrinsic_reward=intrinsic_reward), workers=1
    )
    learner = make_learner("maddpg-m", task, hold=1)
    sampler = make_sampler(
        task, collect_rollouts(task, learner, init_learner_state(learner), 4), 4
    )
    steps = jax.jit(lambda: sampler.windows(1, lambda transitions: transitions.valid))()
    senders = np.asarray(steps.transitions.extras.medium.senders[0])
    # An observation differs from the message by one step, and by the index distance.
    expected = -1 - abs(senders - np.arange(3))
    np.testing.assert_array_equal(
        jax.jit(learner.compute_action_rewards)(steps), expected
    )


@pytest.mark.parametrize(("slots", "expected"), [(1, 1), (2, 21), (3, 21)])
def test_intrinsic_reward_gets_medium_slots_messages(slots, expected):
    def intrinsic_reward(obs, medium):
        first, second = np.split(np.asarray(medium), 2, -1)
        return first[:, 0] + 10 * second[:, 0]

    def oracle_route(obs):
        return np.asarray(obs)[:, :1].astype(int) + np.array([[0, 1]])

    methods = {"intrinsic_reward": intrinsic_reward, "oracle_route": oracle_route}
    task = hs.make_task(lambda: ScriptedEnv(**methods, medium_slots=2))
    obs = np.ones((3, task.spec.obs_size), np.float32)
    medium = np.concatenate([obs * (1 + index) for index in range(slots)], -1)
    view = hs.View(obs, None, None, None)
    assert task.intrinsic_reward(view, medium).tolist() == [expected] * 3
    assert task.oracle_route(obs).tolist() == [[1, 2]] * 3


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_host_callback_returns_the_result_on_each_backend(backend, monkeypatch):
    if backend == "gpu":
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
    shape, x = jax.ShapeDtypeStruct((), np.float32), np.float32([[1, 2], [3, 4]])
    make_sum_callback = functools.partial(
        make_host_callback, lambda row: row.sum(-1), shape
    )
    assert jax.jit(make_sum_callback())(x[0]) == 3
    assert jax.vmap(make_sum_callback(pure=True))(x).tolist() == [3, 7]


def test_large_arrays_pass_through_every_devices_callback_at_once():
    # `io_callback` deadlocks on this.
    mesh = devices.make_mesh(require_devices(2))
    vector_env, partition = (
        hs.make_task(ScriptedEnv).make_sharded_env(1, mesh),
        P(devices.DEVICE_AXIS),
    )
    synchronise = jax.shard_map(
        vector_env.synchronise,
        mesh=mesh,
        in_specs=partition,
        out_specs=partition,
        check_vma=False,
    )
    x = np.arange(mesh.size * 1_000_000, dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(lambda x: synchronise(x + 1))(x), x + 1)


@pytest.mark.parametrize(
    ("corrupt_view", "message"),
    [
        (
            lambda view: view._replace(obs=view.obs[:1]),
            r"`obs` of InvalidTask is float32 \(1, 1\)",
        ),
        (
            lambda view: view._replace(legal=view.legal.astype(int)),
            "`legal` of InvalidTask is int32",
        ),
    ],
)
def test_custom_jax_task_is_validated_against_its_spec(corrupt_view, message, tmp_path):
    class InvalidTask(Clock):
        def observe(self, time):
            return corrupt_view(super().observe(time))

    with pytest.raises(hs.UsageError, match=message):
        hs.train("vdn", InvalidTask(), out=tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_custom_jax_task_loads_from_an_import_path():
    task = hs.make_task("jax/toys:Clock", limit=7)
    assert (task.spec.limit, task.pure, task.origin[0]) == (7, True, "jax/toys:Clock")
