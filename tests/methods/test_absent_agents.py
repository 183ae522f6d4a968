"""No channel transmits from an agent that is dead or has an all-zero observation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from toys import (
    KEY,
    Clock,
    bool_array,
    collect_rollouts,
    flatten_tree,
    init_learner_state,
    make_learner,
    make_sampler,
)

import halfsight as hs
from halfsight.exporters.memory import MemoryLayout
from halfsight.exporters.onnx_model import build_onnx_model
from halfsight.networks.action_heads import SenderSelectionHead
from halfsight.networks.communication.observation_channels import MediumState
from halfsight.storage.policy_file import Policy
from halfsight.training.devices import make_mesh
from halfsight.training.evaluator import Evaluator

LEGAL = jnp.ones((3, 2), bool)
LOGITS = jnp.array([[9.0], [0.0], [np.log(3)]])


class StaggeredDeaths(Clock):
    """Agent i observes i + 1, and is alive on steps 0 to i."""

    def __init__(self, absent_obs=0.0):
        super().__init__(limit=3, agents=3, bounds=((0, 1), (0, 1)))
        self.absent_obs = absent_obs

    def observe(self, time):
        alive = jnp.arange(3.0) >= time
        obs = jnp.where(alive, jnp.arange(1.0, 4), self.absent_obs)[:, None]
        return hs.View(obs, time[None], LEGAL, alive)

    def oracle_route(self, obs):
        return jnp.ones(3, int)


def make_medium_learner(task, **settings):
    """MADDPG-M with zero weights: all sender logits tie, so the lowest index wins."""
    learner = make_learner("maddpg-m", task, intrinsic=False, **settings)
    state = init_learner_state(learner)
    route_level = jax.tree.map(jnp.zeros_like, state.route_level)
    return learner, state._replace(route_level=route_level)


@pytest.mark.parametrize(
    ("hold", "expected"),
    [(1, [[0, 1], [1, 2], [2, -1]]), (3, [[0, 1], [-1, 1], [-1, -1]])],
)
def test_policy_and_onnx_export_fill_slots_only_from_present_agents(hold, expected):
    task = StaggeredDeaths()
    learner, state = make_medium_learner(task, slots=2, test_hold=hold)
    policy = Policy(learner.get_controller(state))
    model = build_onnx_model(policy.controller, "test").SerializeToString()
    session = onnxruntime.InferenceSession(model)
    carry, layout = policy.reset(), MemoryLayout(policy.reset())
    onnx_carry = np.zeros(layout.size, np.float32)
    for time, senders in enumerate(expected):
        obs = np.asarray(task.observe(jnp.float32(time)).obs)
        _, carry = policy.act(obs, None, carry)
        assert carry.route.tolist() == [senders] * 3
        assert carry.inbox.tolist() == [[sender + 1 for sender in senders]] * 3
        inputs = {"obs": obs, "legal": np.asarray(LEGAL), "memory": onnx_carry}
        _, onnx_carry = session.run(None, inputs)
        np.testing.assert_array_equal(
            flatten_tree(layout.unpack_carry(jnp.array(onnx_carry))),
            flatten_tree(carry),
        )


def test_emptied_slot_stays_empty_if_its_sender_returns_within_the_hold():
    medium = MediumState.initial_state(StaggeredDeaths().spec, 1)
    route = jnp.zeros((3, 1), int)
    inboxes = []
    for first_obs in (4.0, 0.0, 5.0, 6.0):
        medium = medium.advance(jnp.array([[first_obs], [1], [1]]), route, 3)
        inboxes.append(medium.inbox[2, 0].item())
    assert inboxes == [4, 0, 0, 6]


@pytest.mark.parametrize(
    ("critic", "absent_obs"), [("route", 7.0), ("willingness", 0.0)]
)
def test_exploration_and_replayed_masks_exclude_absent_senders(critic, absent_obs):
    task = StaggeredDeaths(absent_obs)
    learner, state = make_medium_learner(
        task, hold=1, route_critic=critic, route_epsilon=1, noise=0.3
    )
    collected = collect_rollouts(task, learner, state, length=3, envs=16)
    routes = np.asarray(collected[0].transitions.extras.medium.senders)
    assert [set(step.flat) for step in routes] == [{0, 1, 2}, {1, 2}, {2}]

    @jax.jit
    def sample_transitions():
        windows = make_sampler(task, collected, 16).windows(1, learner.find_hold_starts)
        batch = learner.make_route_batch(state.action_level.normalisers, windows)
        return windows.view.alive, batch

    alive, batch = sample_transitions()
    np.testing.assert_array_equal(batch.inputs.legal[..., 0], alive[0])
    np.testing.assert_array_equal(batch.next_inputs.legal[..., 0], alive[1])


def test_target_route_and_actor_gradient_exclude_absent_senders():
    eligible = bool_array(0, 1, 1)[:, None]
    route_action = SenderSelectionHead(0.0, 3).compute_greedy_actions(LOGITS, eligible)
    assert route_action[:, 0].tolist() == [0, 2, 3]
    for slots, expected in [(1, [0, 0.25, 0.75]), (3, [0, 1.25, 0.75])]:
        relaxed = SenderSelectionHead(0.0, slots).relax_actions(LOGITS, eligible, None)
        np.testing.assert_allclose(relaxed[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(("method", "expected"), [("ddpg-oc", 1), ("maddpg-m", 2 / 5)])
def test_routing_accuracy_counts_only_routes_between_present_agents(method, expected):
    # Agent 1 should send to 3 agents on step 0, to 2 on step 1, and is then absent.
    task = StaggeredDeaths(absent_obs=7.0)
    if method == "maddpg-m":
        learner, state = make_medium_learner(task)
    else:
        learner = make_learner(method, task)
        state = init_learner_state(learner)
    evaluator = Evaluator(task, 1, make_mesh(jax.devices()[:1]))
    [scores] = evaluator.evaluate([learner.get_controller(state)], 0)
    assert scores == pytest.approx(
        {"return": 3, "episode_length": 3, "routing_accuracy": expected}
    )


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        # All logits tie, so the lowest present indices send. With one slot, that is
        # agent 0 on step 0, which is wrong for 3 receivers, and then agent 1, which is
        # correct for 2. On step 2 the oracle's sender is absent: (0 + 2) / (3 + 2).
        ("vdn", {"slots": 1}, 2 / 5),
        ("elp", {"slots": 1, "medium": "broadcast"}, 2 / 5),
        # With two slots, agent 1 also sends on step 0: (3 + 2) / (3 + 2).
        ("vdn", {"slots": 2}, 1),
    ],
)
def test_value_method_with_a_medium_reports_routing_accuracy(
    method, settings, expected
):
    task = StaggeredDeaths(absent_obs=7.0)
    task.spec = Clock(agents=3).spec
    task.intrinsic_reward = lambda view, medium: jnp.zeros(3)
    learner = make_learner(method, task, **settings)
    state = init_learner_state(learner)
    controller = learner.get_controller(state)
    zero_channel = jax.tree.map(jnp.zeros_like, controller.channel)
    controller = dataclasses.replace(controller, channel=zero_channel)
    references = learner.get_reference_controllers(state).values()
    evaluator = Evaluator(task, 1, make_mesh(jax.devices()[:1]))
    scores, *reference_scores = evaluator.evaluate([controller, *references], 0)
    assert scores == pytest.approx(
        {"return": 3, "episode_length": 3, "routing_accuracy": expected}
    )
    assert all("routing_accuracy" not in scores for scores in reference_scores)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("meta-agent", {}),
        ("ddpg-oc", {}),
        ("commnet", {"critic": "local"}),
        ("dial", {}),
        ("rial", {"bits": 6, "epsilon_start": 0}),
        ("vdn", {"slots": 3}),
    ],
)
def test_dead_agents_observation_does_not_reach_teammates(method, settings):
    task = StaggeredDeaths()
    if method in ("dial", "rial", "vdn"):
        task.spec = Clock(agents=3).spec
    learner = make_learner(method, task, **settings)

    @jax.jit
    def get_survivor_outputs(absent_obs):
        state, view = (
            learner.init(KEY),
            StaggeredDeaths(absent_obs).observe(jnp.float32(2)),
        )
        controller = learner.get_controller(state)
        carry, collector_carry = controller.reset(), learner.reset()
        for _ in range(2):
            actions, carry = controller.select_actions(view, carry, KEY)
            actor_output = learner.select_actions(
                state, view, collector_carry, jnp.int32(0), KEY
            )
            collector_carry = actor_output.carry
        outputs = (actions, getattr(carry, "hidden", None), actor_output[:2])
        return jax.tree.map(lambda x: x[2], outputs)

    np.testing.assert_array_equal(
        flatten_tree(get_survivor_outputs(0.0)),
        flatten_tree(get_survivor_outputs(-7.0)),
    )
