"""Media with several slots, the value methods' medium, and sets in observations."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY, Clock, Cue, bool_array, init_learner_state, make_learner

import halfsight as hs
from halfsight.networks.action_heads import ExplorationNoise, SenderSelectionHead
from halfsight.networks.communication.gumbel_medium import GumbelMedium
from halfsight.networks.communication.routing import select_senders
from halfsight.networks.pooling import PoolingSizes, SetPooling

SENDER_LOGITS = jnp.array([[0.1, 0.9, 0.2], [0.3, 0.2, 0.8], [0.7, 0.4, 0.2]])
ALL_PRESENT = jnp.ones(3, bool)
SIZES = {"agents": 3, "obs_size": 9, "state_size": 1, "actions": 2, "limit": 1}


def test_slots_contain_distinct_senders_in_descending_logit_order():
    expected = [[2, 1], [0, 2], [1, 0]]
    assert select_senders(SENDER_LOGITS, ALL_PRESENT, 2).tolist() == expected
    route = SenderSelectionHead(0.0, 2).compute_greedy_actions(
        SENDER_LOGITS, SENDER_LOGITS > 0
    )
    assert select_senders(route, ALL_PRESENT, 2).tolist() == expected
    encoded = SenderSelectionHead(0.0, 2).encode_actions(route)
    assert encoded.T.tolist() == [[0, 1, 1], [1, 0, 1], [1, 1, 0]]


def test_route_exploration_is_uniform_over_ordered_sender_pairs():
    logits = jnp.broadcast_to(SENDER_LOGITS[:, :1], (6000, 3, 1))
    routes, _ = SenderSelectionHead(1.0, 2).sample_actions(
        logits, logits > 0, logits, ExplorationNoise(0, 0, 0), KEY
    )
    pairs = jax.vmap(lambda route: select_senders(route, ALL_PRESENT, 2)[0])(routes)
    unique_pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    assert list(map(tuple, unique_pairs)) == list(itertools.permutations(range(3), 2))
    np.testing.assert_allclose(counts, 1000, rtol=0.1)


def test_maddpg_m_receives_the_observation_of_each_slots_sender():
    task = hs.make_task("spread/scattered")
    learner = make_learner("maddpg-m", task, slots=2)
    controller, step = (
        learner.get_controller(init_learner_state(learner)),
        task.reset(KEY)[1],
    )
    _, medium = controller.act(step.obs, step.legal, controller.reset())
    logits = controller.channel.sender_logits(step.obs)
    senders = np.argsort(-np.asarray(logits), 0)[:2].T
    np.testing.assert_array_equal(medium.route, senders)
    np.testing.assert_array_equal(medium.messages, step.obs[senders])


@pytest.mark.parametrize(
    ("method", "slots", "message"),
    [
        ("qmix", 3, "the task has 2 agents"),
        ("elp", 3, "the task has 2 agents"),
        ("dial", 1, "method.slots must be 0"),
    ],
)
def test_invalid_slot_count_is_rejected(method, slots, message):
    with pytest.raises(hs.UsageError, match=message):
        init_learner_state(make_learner(method, Cue(), slots=slots))


def test_hidden_state_depends_only_on_local_and_received_observations():
    learner = make_learner("elp", Clock(agents=4), slots=1)
    controller = learner.get_controller(init_learner_state(learner))
    obs = jnp.arange(1.0, 5)[:, None]
    legal = jnp.ones((4, 2), bool)
    jacobian = jax.jacobian(
        lambda obs: controller.act(obs, legal, controller.reset())[1].hidden
    )(obs)
    senders = np.asarray(controller.channel.sender_logits(obs)).argmax(0)
    allowed = np.eye(4, dtype=bool) | np.eye(4, dtype=bool)[senders]
    assert allowed.sum() > 4
    np.testing.assert_array_equal(np.abs(jacobian).sum((1, 3)) > 0, allowed)


def test_get_routing_reports_the_senders_selected_from_normalised_observations():
    task = Clock(agents=4)
    learner = make_learner("vdn", task, slots=2)
    controller = learner.get_controller(init_learner_state(learner))
    normaliser = dataclasses.replace(controller.normaliser, mean=jnp.array([30.0]))
    controller = dataclasses.replace(controller, normaliser=normaliser)
    obs = jnp.array([[10.0], [20], [40], [50]])
    view = task.observe(jnp.float32(0))._replace(obs=obs)
    routes = controller.channel.compute_routes(normaliser(obs), view.alive)
    routing = controller.get_routing(view, controller.reset())
    np.testing.assert_array_equal(routing.senders, routes.argmax(1).T)


@pytest.mark.parametrize("channel_noise", [None, jnp.array([[99.0], [0], [99]])])
def test_absent_agents_neither_send_nor_receive_and_extra_slots_are_empty(
    channel_noise,
):
    medium = GumbelMedium(hs.Spec(**SIZES), 4, 2, 1, key=KEY)
    obs, present = jax.random.normal(KEY, (3, 9)), bool_array(0, 1, 0)
    routes = medium.compute_routes(obs, present, channel_noise)
    assert routes[..., 0].tolist() == [[0, 1, 0], [0, 0, 0]]
    embeddings = medium.embed_observations(
        jnp.zeros((3, 4)), obs, present, channel_noise
    )
    assert np.asarray(embeddings).any(-1).tolist() == [False, True, False]


def test_pooling_and_its_gradient_match_a_reference_mean_over_each_set():
    spec = hs.Spec(**SIZES, sets=[[1, 3, 2]])
    pooling = SetPooling(spec, 2 * 9 + 1, PoolingSizes(2, 5), key=KEY)
    x = jax.random.normal(KEY, (19,))

    def apply_reference(pooling, last_input):
        context = jnp.append(x[np.array([0, 7, 8, 9, 16, 17])], last_input)
        biases = pooling.context_layer(context).reshape(2, 5)
        (weights,) = pooling.item_weights
        pooled = []
        for index, items in enumerate([x[1:7], x[10:16]]):
            hidden = items.reshape(3, 2) @ weights[:, index] + biases[index][None]
            pooled.append(jax.nn.relu(hidden).mean(0))
        return jnp.concatenate([context, *pooled])

    def apply_pooling(pooling, last_input):
        return pooling(x.at[-1].set(last_input))

    for transform in (lambda f: f, lambda f: jax.jacobian(f, (0, 1))):
        actual, expected = (
            jax.jit(transform(f))(pooling, x[-1])
            for f in (apply_pooling, apply_reference)
        )
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected
        )


@pytest.mark.parametrize(
    "sets",
    [
        [(1, 5, 2)],
        [(0, 2, 2), (3, 1, 1)],
        [(0, 0, 1)],
        [(0, 2)],
        [(0, 1.5, 2)],
        (0, 1, 1),
    ],
)
def test_spec_rejects_sets_that_do_not_fit_the_observation(sets):
    with pytest.raises(hs.UsageError, match="sets must be"):
        hs.Spec(**SIZES, sets=sets)


def test_pooling_is_rejected_on_a_task_without_sets():
    with pytest.raises(hs.UsageError, match=r"Spec\.sets is empty"):
        init_learner_state(make_learner("ddpg", Clock(), set_width=4))
