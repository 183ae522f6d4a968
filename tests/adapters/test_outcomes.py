"""The team reward, win detection, termination and truncation."""

import tracemalloc

import gymnasium
import lbforaging.foraging
import numpy as np
import pytest
from adapters.episode_helpers import get_episode_end, run_episode
from python_envs import ChangingAgentsEnv, ScriptedEnv, TupleEnv, make_box
from rware.warehouse import Warehouse
from toys import KEY, SMALL

import halfsight as hs
from halfsight.core.task import MAX_EPISODE_STEPS
from halfsight.tasks.adapters.common import probe
from halfsight.tasks.adapters.common.episode_runner import _log_once


class EarlyExitEnv(ScriptedEnv):
    """a gets 1 on each of 10 steps. On action 1, b and c get -1 and leave."""

    def __init__(self):
        super().__init__(length=10)

    def has_left(self, agent):
        return (
            agent != "a"
            and self.time > 0
            and self.action_history[-1].get(agent, 1) == 1
        )

    def list_present_agents(self):
        return [agent for agent in self.possible_agents if not self.has_left(agent)]

    def get_reward(self, agent):
        return 1.0 if agent == "a" else -float(self.has_left(agent))


@pytest.mark.parametrize(("action", "total"), [(0, 10), (1, 8)])
def test_mean_reward_divides_by_possible_agents(action, total):
    steps = run_episode(hs.make_task(EarlyExitEnv), [action] * 3)
    assert steps.reward.sum() == pytest.approx(total / 3)


def test_round_trip_through_pettingzoo_keeps_return_and_win_when_an_agent_dies():
    class FinalWinEnv(ChangingAgentsEnv):
        def get_info(self, agent):
            return {"won": self.time == self.length}

    task = hs.make_task(lambda: hs.as_pettingzoo(FinalWinEnv, team_reward="sum"))
    steps = run_episode(task)
    assert not steps.alive[-1, 1]
    assert (steps.reward.sum(), steps.won[-1]) == (10, True)


class StaleAgentListEnv(ScriptedEnv):
    """Flags each termination once, and never changes `agents`."""

    def step(self, actions):
        observations, rewards, _, truncated, infos = super().step(actions)
        terminated = {"a": self.time == 6, "b": self.time == 3, "c": self.time == 2}
        return observations, rewards, terminated, truncated, infos


def test_terminated_agent_that_stays_listed_is_absent_and_named_by_check():
    task = hs.make_task(StaleAgentListEnv, length=99)
    steps = run_episode(task)
    assert get_episode_end(steps) == (6, True, False)
    assert steps.alive[:-1].sum(0).tolist() == [6, 3, 2]
    warnings = [
        warning
        for warning in hs.check(task, episodes=1).warnings
        if "stays in" in warning
    ]
    assert [warning.split()[0] for warning in warnings] == ["c", "b"]


class StaggeredDoneEnv(TupleEnv):
    """Agent 0 is flagged at step 2 only, and agent 1 at step 4 only."""

    def __init__(self, is_truncated=False, info=None):
        self.is_truncated, self.info = is_truncated, info or {}

    def reset(self, seed=None, options=None):
        self.time = 0
        return super().reset()

    def step(self, actions):
        self.time += 1
        is_last = self.time == 4
        terminated = [self.time == 2, is_last and not self.is_truncated]
        return (np.ones(1), 1), [1, 3], terminated, [False, is_last], self.info


@pytest.mark.parametrize("is_truncated", [False, True])
def test_gym_agent_is_absent_once_its_done_flag_is_set(is_truncated):
    steps = run_episode(hs.make_task(StaggeredDoneEnv, is_truncated=is_truncated))
    assert get_episode_end(steps) == (4, not is_truncated, is_truncated)
    assert steps.alive.sum(0).tolist() == [2, 5]


@pytest.mark.parametrize(("winners", "expected"), [("a", False), ("abc", True)])
@pytest.mark.parametrize("step_limit", [0, 2])
def test_win_needs_every_reporting_agent_to_succeed(winners, expected, step_limit):
    task = hs.make_task(
        lambda: ScriptedEnv(get_info=lambda agent: {"is_success": agent in winners}),
        step_limit=step_limit,
    )
    assert run_episode(task).won[-1] == expected


@pytest.mark.parametrize(("winners", "expected"), [("ac", False), ("abc", True)])
def test_success_of_an_agent_that_left_early_counts(winners, expected):
    task = hs.make_task(
        lambda: ChangingAgentsEnv(
            get_info=lambda agent: {"is_success": agent in winners}
        )
    )
    assert run_episode(task).won[-1] == expected


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"is_success": [True, False]}, False),
        ({"is_success": np.array([True, True])}, True),
        ([{"won": True}, {"won": False}], False),
        ([{"won": True}, {}], True),
    ],
)
def test_gym_win_flags_for_each_agent_must_all_be_true(info, expected):
    assert (
        run_episode(hs.make_task(lambda: StaggeredDoneEnv(info=info))).won[-1]
        == expected
    )


class RareWinEnv(ScriptedEnv):
    """Reports `won` only after `length` steps on which every agent chose 1."""

    def get_info(self, agent):
        actions = [
            x for joint in self.action_history[-self.length :] for x in joint.values()
        ]
        return {"won": True} if self.time == self.length and all(actions) else {}


def test_win_key_that_only_some_random_episodes_report_is_detected():
    task = hs.make_task(RareWinEnv, length=1)
    assert [run_episode(task, [x] * 3).won[-1] for x in (0, 1)] == [False, True]


def test_win_key_that_the_probe_misses_gives_a_warning_or_can_be_set(caplog):
    _log_once.cache_clear()
    assert run_episode(hs.make_task(RareWinEnv, length=9), [1] * 3).won is None
    assert "--task.win-key" in caplog.text
    task = hs.make_task(RareWinEnv, length=9, win_key="won")
    assert [run_episode(task, [x] * 3).won[-1] for x in (0, 1)] == [False, True]


def test_episode_longer_than_the_probe_episode_is_not_truncated():
    class SurvivalEnv(ScriptedEnv):
        def list_present_agents(self):
            has_failed = self.time and any(self.action_history[-1].values())
            return [] if has_failed else super().list_present_agents()

    task = hs.make_task(lambda: SurvivalEnv(length=2000, step_reward=1.0, max_steps=5))
    assert (task.has_limit, task.spec.limit) == (False, MAX_EPISODE_STEPS)
    task.reset(KEY)
    # Stepping the task would spend most of its time dispatching JAX operations.
    step_count = 0
    while not task.runner.is_done:
        task.runner.step(np.zeros(3, int))
        step_count += 1
    assert (step_count, task.runner.timestep.truncated) == (2000, True)


def test_endless_environment_is_rejected_unless_it_has_a_step_limit(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(probe, "_MIN_EPISODE_STEPS", 300)
    monkeypatch.setattr(probe, "_EPISODE_TIMEOUT_SECONDS", 0)
    message = "not ended after 300 steps.*--task.step-limit"
    with pytest.raises(hs.UsageError, match=message):
        hs.check(TupleEnv)
    with pytest.raises(hs.UsageError, match=message):
        hs.train("vdn", TupleEnv, out=tmp_path, settings={"method": SMALL})
    assert not list(tmp_path.rglob("metrics.jsonl"))
    task = hs.make_task(TupleEnv, step_limit=400)
    assert (task.has_limit, task.spec.limit) == (True, 400)
    hs.make_task(ScriptedEnv, length=300).check_episodes_end()


def test_time_limit_wrapper_without_a_spec_declares_the_limit():
    task = hs.make_task(lambda: gymnasium.wrappers.TimeLimit(TupleEnv(), 7))
    assert (task.has_limit, task.spec.limit) == (True, 7)


FORAGING_ID = "Foraging-8x8-2p-2f-coop-v3"
FORAGING_OPTIONS = gymnasium.spec(FORAGING_ID).kwargs | {"max_episode_steps": 51}
WAREHOUSE_OPTIONS = gymnasium.spec("rware-tiny-2ag-v2").kwargs | {"max_steps": 51}


class CustomForagingEnv(lbforaging.foraging.ForagingEnv):
    pass


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (f"gym/{FORAGING_ID}", {"max_episode_steps": 51}),
        ("gym/lbforaging.foraging:ForagingEnv", None),
        (lambda: gymnasium.Wrapper(CustomForagingEnv(**FORAGING_OPTIONS)), {}),
        (lambda: Warehouse(**WAREHOUSE_OPTIONS), {}),
    ],
)
def test_gridworld_is_summed_and_truncated_however_it_is_made(source, options):
    if options is None:
        options = FORAGING_OPTIONS | {"max_food_level": 2}
    task = hs.make_task(source, **options)
    assert task.get_properties()["reward"].startswith("the sum")
    assert task.spec.limit == 51
    assert get_episode_end(run_episode(task)) == (51, False, True)


def test_gridworld_options_override_its_defaults():
    task = hs.make_task("gym/rware-tiny-2ag-v2", max_episode_steps=501)
    assert task.spec.limit == 501
    task = hs.make_task(
        lambda: CustomForagingEnv(**FORAGING_OPTIONS), team_reward="mean"
    )
    assert task.get_properties()["reward"].startswith("the mean")


def test_foraging_the_last_food_at_the_limit_is_a_summed_termination():
    class AdjacentFoodEnv(CustomForagingEnv):
        def reset(self, seed=None, options=None):
            result = super().reset(seed=seed)
            self.field[:], self.field[1, 1], self._food_spawned = 0, 2, 2
            self.players[0].position, self.players[1].position = (0, 1), (1, 0)
            self._gen_valid_moves()
            return result

    options = FORAGING_OPTIONS | {"max_episode_steps": 1}
    steps = run_episode(hs.make_task(lambda: AdjacentFoodEnv(**options)), [5, 5])
    assert (*get_episode_end(steps), steps.reward.sum()) == (1, True, False, 1)


def test_check_memory_does_not_grow_with_episode_length():
    image, allocated_bytes = np.zeros(50_000, np.float32), []

    class ImageEnv(gymnasium.Env):
        observation_space, action_space = make_box(image.size), TupleEnv.action_space[0]

        def reset(self, seed=None, options=None):
            self.time = 0
            return image, {}

        def step(self, action):
            self.time += 1
            if self.time == 3:
                tracemalloc.start()
            if self.time == 23:
                allocated_bytes.append(tracemalloc.get_traced_memory()[0])
                tracemalloc.stop()
            return image, 0.0, self.time == 23, False, {"won": False}

    hs.check(ImageEnv, episodes=1)
    assert max(allocated_bytes) < 10 * image.nbytes
