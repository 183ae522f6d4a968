import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    KEY,
    Clock,
    Cue,
    bool_array,
    collect_rollouts,
    init_learner_state,
    make_learner,
    to_sequence_batch,
)

import halfsight as hs
from halfsight.networks.communication.bit_channels import RialChannel
from halfsight.networks.communication.channel import (
    mask_off_channel,
)
from halfsight.networks.communication.commnet import average_other_agents
from halfsight.networks.controllers.base import get_routing
from halfsight.training.evaluator import RandomController
from halfsight.utils.trees import tree_index

OBS = jnp.array([[1.0, 0.5], [-1.0, 2.0]])
LEGAL = jnp.ones((2, 2), bool)


@pytest.mark.parametrize(
    ("present", "expected"),
    [((1, 1, 1), (4, 3.5, 1.5)), ((1, 0, 1), (6, 0, 1)), ((0, 1, 0), (0, 0, 0))],
)
def test_commnet_averages_the_other_present_agents(present, expected):
    means = average_other_agents(jnp.array([[1.0], [2.0], [6.0]]), bool_array(*present))
    np.testing.assert_allclose(means[:, 0], expected)


def compute_carries(method, observations, **settings):
    """Return the controller's carry after each step of each observation sequence."""
    learner = make_learner(method, Cue(), **settings)
    controller = learner.get_controller(init_learner_state(learner))
    act = jax.jit(lambda carry, obs: (controller.act(obs, LEGAL, carry)[1],) * 2)
    return [
        jax.lax.scan(act, controller.reset(), jnp.stack(x))[1] for x in observations
    ]


@pytest.mark.parametrize("silent", [False, True])
def test_commnet_communicates_within_a_step_unless_silent(silent):
    baseline, perturbed = compute_carries(
        "commnet", [[OBS], [OBS.at[1].add(3.0)]], silent=silent
    )
    assert bool((baseline.hidden[0, 0] == perturbed.hidden[0, 0]).all()) == silent


@pytest.mark.parametrize("method", ["dial", "rial"])
def test_execution_messages_are_binary_and_delayed_by_one_step(method):
    changed = OBS.at[1].multiply(-9.0)
    baseline, perturbed = compute_carries(method, [[OBS, OBS], [changed, OBS]], bits=6)
    assert set(np.unique([baseline.messages, perturbed.messages])) == {0, 1}
    assert (baseline.messages[0, 1] != perturbed.messages[0, 1]).any()
    np.testing.assert_array_equal(baseline.hidden[0, 0], perturbed.hidden[0, 0])
    assert (baseline.hidden[1, 0] != perturbed.hidden[1, 0]).any()


@pytest.fixture(scope="module", params=["dial", "rial"])
def bit_channel_rollouts(request):
    task = Cue(delay=3)
    learner = make_learner(request.param, task, epsilon_end=1.0)
    learner_state = init_learner_state(learner)
    first, second = map(
        to_sequence_batch,
        collect_rollouts(task, learner, learner_state, length=5, count=2),
    )
    masked = first._replace(view=mask_off_channel(task.spec, first.view))
    return request.param, learner_state.model.online.network, masked, second


def test_only_dial_passes_a_receivers_gradient_to_the_sender(bit_channel_rollouts):
    method, network, sequences, _ = bit_channel_rollouts

    def compute_receiver_value(obs):
        view = sequences.view._replace(obs=obs)
        return network.unroll(view, *sequences[1:]).outputs[1, 0, 0].sum()

    sender_gradients = jax.jit(jax.grad(compute_receiver_value))(sequences.view.obs)[
        :, 0, 1
    ]
    assert bool(sender_gradients[0].any()) == (method == "dial")
    assert not sender_gradients[1:].any()


def test_unroll_reproduces_sent_messages_and_resets_them_between_episodes(
    bit_channel_rollouts,
):
    _, network, sequences, next_sequences = bit_channel_rollouts
    agent_output = jax.jit(lambda sequences: network.unroll(*sequences))(sequences)
    # Step 4 starts a second episode. The next sequence stores the carry after it.
    assert sequences.transitions.restarts[3]
    np.testing.assert_allclose(
        agent_output.hidden[4], next_sequences.carry.hidden, atol=1e-6
    )
    present, channel_noise = sequences.view.alive[4], sequences.transitions.extras[4]
    messages = network.channel.send_messages(
        agent_output.features[4], present, channel_noise
    )
    np.testing.assert_allclose(messages, next_sequences.carry.messages, atol=1e-6)


def test_talk_flag_channel_reaches_only_flagged_agent_and_hides_the_sender():
    spec = hs.make_task("game/switch-riddle").spec
    switch = RialChannel(spec, 4, 1, key=KEY)
    embeddings, visitor = jnp.zeros((3, 4)), bool_array(0, 0, 1)
    np.testing.assert_array_equal(
        switch.send_messages(embeddings, visitor, jnp.ones(3, int)), [[0], [0], [1]]
    )
    off, from_0, from_1 = (
        switch.receive_messages(
            embeddings, jnp.array(messages, float)[:, None], visitor
        )
        for messages in ([0, 0, 0], [1, 0, 0], [0, 1, 0])
    )
    np.testing.assert_array_equal(from_0, from_1)
    assert (from_0 != off).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("method", "settings", "is_connected"),
    [
        ("commnet", {}, True),
        ("commnet", {"silent": True}, False),
        ("dial", {}, True),
        ("meta-agent", {}, True),
        ("vdn", {}, False),
        ("ddpg", {}, False),
        ("random", {}, False),
    ],
)
def test_routing_links_living_agents_only_on_an_all_to_all_channel(
    method, settings, is_connected
):
    task = Clock(agents=3)
    controller = RandomController(task.spec)
    if method != "random":
        learner = make_learner(method, task, **settings)
        controller = learner.get_controller(init_learner_state(learner))
    view = task.observe(jnp.float32(1))._replace(alive=bool_array(1, 0, 1))
    links = get_routing(controller, view, controller.reset()).links
    expected = [[0, 2], [2, 0]] if is_connected else []
    assert np.argwhere(links).tolist() == expected


def test_spec_rejects_out_of_range_talk_flag():
    with pytest.raises(hs.UsageError, match="from 0 to 1"):
        dataclasses.replace(Cue().spec, talk_flag=2)


@pytest.mark.parametrize("method", ["vdn", "ippo", "ddpg"])
def test_anonymous_agents_with_equal_observations_take_equal_actions(method):
    task = hs.make_task("game/levers")
    learner = make_learner(method, task)
    controller = learner.get_controller(init_learner_state(learner))
    obs = jnp.eye(500)[:100, None].repeat(5, 1)
    legal = jnp.ones((5, 5), bool)
    actions = jax.jit(
        jax.vmap(lambda obs: controller.act(obs, legal, controller.reset())[0])
    )(obs)
    assert (actions == tree_index(actions.T, 0)[:, None]).all()


def test_anonymous_agents_require_shared_weights():
    learner = make_learner("ddpg", hs.make_task("game/levers"), share_weights=False)
    with pytest.raises(hs.UsageError, match="share-weights true"):
        init_learner_state(learner)
