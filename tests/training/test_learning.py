"""Each method learns, from the public interface. Longer checks are in benchmarks/."""

import statistics

import jax
import jax.numpy as jnp
import pytest
from toys import Cue, Gamble, flags

import halfsight as hs
from halfsight.methods.catalogue import find_method
from halfsight.runs.experiment import resolve
from halfsight.training import devices
from halfsight.training.evaluate import Evaluator
from halfsight.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _one_device(monkeypatch):
    """Devices wait on one another, which is slow beside another test's process."""
    monkeypatch.setattr(devices, "set_up", lambda *_: jax.devices()[:1])


def final(method, task, out, steps, episodes=200, **settings):
    given = {"method": settings, "eval": {"every": steps, "episodes": episodes}}
    return hs.train(method, task, steps=steps, out=out, settings=given).metrics[-1]


QUICK = {"width": 16, "batch": 16, "update_every": 32, "epsilon_steps": 5000}


@pytest.mark.parametrize("method", ["iql", "vdn", "elp"])
def test_a_cue_shown_on_step_0_is_remembered_on_step_5(method, tmp_path):
    # In these units the cue is invisible until the inputs are normalised.
    task = Cue(delay=5, offset=300.0, scale=0.01)
    scores = final(method, task, tmp_path, 30_000, chunk=6, **QUICK)
    assert (scores["win_rate"], scores["return"]) == (1, 2)


@pytest.mark.parametrize(("method", "expected"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game(method, expected, tmp_path):
    # VDN's best additive fit values the second payoff table at 6.5.
    run = hs.train(method, "game/two-step", out=tmp_path)
    assert run.metrics[-1]["return"] == expected


@pytest.mark.parametrize(
    ("method", "expected"),
    [("qtran", 8), ("qplex", 8), ("cw-qmix", 8), ("ow-qmix", 8)],
)
def test_the_richer_factorisations_solve_qtrans_matrix_game(method, expected):
    task = hs.make_task("game/qtran-matrix")
    settings = resolve(method, "game/qtran-matrix").method
    learner = find_method(method).learner(task, settings)
    trainer = Trainer(task, learner, settings, devices.mesh_of(devices.set_up()))
    evaluator = Evaluator(task, 1, trainer.mesh)
    teams = [
        learner.executors(trainer.advance(trainer.init(seed), 20_000).learnt)
        for seed in range(3)
    ]
    returns = [evaluator.score([team], 0)[0]["return"] for team in teams]
    assert statistics.median(returns) == expected


@pytest.mark.parametrize("method", ["ippo", "pqn", "elp-ppo"])
def test_fresh_experience_is_enough_to_remember_a_cue(method, tmp_path):
    task, small = Cue(delay=2, offset=300.0), {"width": 16, "envs": 16, "chunk": 6}
    settings = small | {"optimiser": "adam", "learning_rate": 0.01}
    assert final(method, task, tmp_path, 40_000, **settings)["win_rate"] == 1


class Swapped(Cue):
    """Each agent is paid to repeat the bit that the other was shown."""

    def advance(self, world, actions, key):
        return super().advance(world, actions[::-1], key)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("dial", QUICK | {"bits": 1, "mixer": "vdn", "message_noise": 1}),
        ("rial", QUICK | {"bits": 1, "epsilon_end": 0.2}),
        ("commnet", {"width": 32, "envs": 32, "exchanges": 1, "optimiser": "adam"}),
    ],
)
def test_messages_carry_a_bit_to_a_teammate(method, settings, tmp_path):
    settings = {"method": settings | {"chunk": 2}, "eval": {"every": 40_000}}
    options = {"steps": 40_000, "out": tmp_path, "settings": settings}
    runs = hs.train_seeds(method, Swapped(delay=1), seeds=range(3), **options)
    # Without messages, both are right one time in four. One CommNet seed in five or so
    # has learned only one direction by this step.
    assert statistics.median(run.metrics[-1]["win_rate"] for run in runs) == 1


class Informant(Cue):
    """Three agents are paid to name the bit of the one with a flag, whoever that is."""

    def __init__(self):
        self.spec = hs.Spec(agents=3, obs_size=2, state_size=1, actions=2, limit=1)

    def start(self, key):
        draws = jax.random.uniform(key, (2, 3))
        return (draws[0] < 0.5).astype(int), draws[1].argmax()

    def advance(self, world, actions, key):
        right = actions == world[0][world[1]]
        return world, hs.Outcome(right.sum(dtype=float), *flags(1, 0), right.all())

    def observe(self, world):
        signs = 2 * world[0].astype(float) - 1
        obs = jnp.stack([signs, jax.nn.one_hot(world[1], 3)], 1)
        return hs.View(
            obs, signs[world[1]][None], jnp.ones((3, 2), bool), flags(1, 1, 1)
        )


@pytest.mark.parametrize(
    ("method", "medium"), [("vdn", "unicast"), ("elp", "broadcast")]
)
def test_a_medium_finds_the_informant_with_no_intrinsic_reward(
    method, medium, tmp_path
):
    settings = QUICK | {"slots": 1, "medium": medium, "chunk": 2, "recurrent": False}
    # With a sender drawn blindly, all three are right half of the time at most.
    assert final(method, Informant(), tmp_path, 30_000, **settings)["win_rate"] == 1


@pytest.mark.parametrize(("method", "expected"), [("elp", 0), ("elp-plus", 0.9)])
def test_only_a_teacher_who_values_the_students_pays_to_peek(
    method, expected, tmp_path
):
    settings = QUICK | {"td_lambda": 0, "optimiser": "adam", "chunk": 2}
    scores = final(method, "game/peek", tmp_path, 30_000, episodes=2000, **settings)
    assert scores["return"] == pytest.approx(expected, abs=0.06)


def test_elp_reports_its_blind_student_who_will_not_gamble(tmp_path):
    settings = QUICK | {
        "mixer": "vdn",
        "temperature": 1,
        "chunk": 2,
        "epsilon_end": 0.5,
    }
    scores = final("elp", Gamble(), tmp_path, 20_000, episodes=1000, **settings)
    # The gamble is worth 0.9 - 2 to the student, and 0.9 to one who knows when.
    assert scores["return"] == 0
    assert scores["teacher_return"] == pytest.approx(0.9, abs=0.04)


class Secret(hs.Task):
    """Two agents are paid for naming a number that only the one with a flag sees."""

    spec = hs.Spec(
        agents=2, obs_size=2, state_size=2, actions=1, limit=1, bounds=((-1.0, 1.0),)
    )

    def start(self, key):
        truth, lie, coin = jax.random.uniform(key, (3,), minval=-0.8, maxval=0.8)
        informed = jnp.stack([coin > 0, coin <= 0])
        return truth, lie, informed, jnp.zeros(2)

    def advance(self, world, actions, key):
        reward = -jnp.abs(actions[:, 0] - world[0]).mean()
        return (*world[:3], actions[:, 0]), hs.Outcome(reward, *flags(1, 0))

    def observe(self, world):
        truth, lie, informed, said = world
        obs = jnp.stack([jnp.where(informed, truth, lie), informed.astype(float)], 1)
        return hs.View(obs, said, jnp.ones((2, 1), bool), flags(1, 1))

    def intrinsic_reward(self, view, medium):
        return -jnp.abs(view.state - medium[:, 0])

    def oracle_route(self, obs):
        return jnp.full(2, obs[:, 1].argmax())


SHORT = {"width": 32, "critic_width": 32, "batch": 64, "update_every": 8, "chunk": 4}


@pytest.mark.parametrize("method", ["ddpg", "maddpg"])
def test_without_a_channel_only_the_informed_agent_gets_it_right(method, tmp_path):
    scores = final(method, Secret(), tmp_path, 15_000, episodes=1000, **SHORT)
    # The other's best guess, 0, is out by 0.4 on average, and it is one of two.
    assert scores["return"] == pytest.approx(-0.2, abs=0.05)


@pytest.mark.parametrize("method", ["meta-agent", "ddpg-oc"])
def test_with_a_channel_both_get_it_right(method, tmp_path):
    assert final(method, Secret(), tmp_path, 15_000, **SHORT)["return"] > -0.1


@pytest.mark.parametrize("critic", ["route", "willingness"])
def test_maddpg_m_learns_whom_to_listen_to(critic, tmp_path):
    settings = SHORT | {"hold": 1, "route_critic": critic, "medium": "broadcast"}
    scores = final("maddpg-m", Secret(), tmp_path, 15_000, **settings)
    assert scores["routing_accuracy"] > 0.95
    assert scores["return"] > -0.1


@pytest.mark.parametrize(("method", "shared"), [("ddpg", True), ("maddpg", False)])
def test_actor_critics_learn_discrete_actions(method, shared, tmp_path):
    scores = final(method, Cue(delay=0), tmp_path, 5000, share_weights=shared, **SHORT)
    assert scores["win_rate"] == 1


@pytest.mark.parametrize("method", ["mappo", "elp-ppo"])
def test_ppo_learns_continuous_actions(method, tmp_path):
    settings = {"width": 16, "chunk": 2, "optimiser": "adam", "learning_rate": 0.01}
    scores = final(method, Secret(), tmp_path, 40_000, episodes=1000, **settings)
    assert scores["return"] == pytest.approx(-0.2, abs=0.05)
