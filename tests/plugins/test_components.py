"""Custom networks, channels and auxiliary losses within each family's learner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_plugins import (
    Broadcast,
    Delayed,
    FeedForward,
    PredictReward,
    Recurrent,
    Weighted,
)
from toys import (
    KEY,
    Clock,
    Cue,
    collect_rollouts,
    init_learner_state,
    make_learner,
    run_update,
    to_sequence_batch,
    trace_programs,
)

import halfsight as hs
from halfsight.methods.registry import METHODS
from halfsight.networks.agents import Architecture
from halfsight.networks.communication.plugin_channel import PluginChannel
from halfsight.networks.dense_agent import DenseAgentNetwork
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.utils.plugins import Plugin, PluginFactory
from halfsight.utils.trees import tree_index


def make_factory(role, cls, **options):
    return PluginFactory.create(role, Plugin.load(cls), options)


@pytest.mark.parametrize("method", METHODS)
def test_method_traces_with_a_plugin_in_every_role_that_it_has(method):
    entry = METHODS[method]
    is_ddpg = entry.family == "ddpg"
    network = FeedForward if is_ddpg else Recurrent
    settings = dict.fromkeys(["network", "teacher_network", "critic_network"], network)
    settings |= dict.fromkeys(
        ["auxiliary_loss", "teacher_auxiliary_loss"], PredictReward
    )
    if not entry.settings.has_builtin_channel:
        settings["channel"] = Broadcast if is_ddpg else Delayed
    if method.startswith("elp"):
        settings["mixer"] = Weighted
    if method in ("maddpg", "maddpg-m"):
        settings["share_weights"] = False
    fields = entry.settings.model_fields
    task = hs.make_task("spread/unicast-fixed") if is_ddpg else Cue()
    trace_programs(method, task, **{k: x for k, x in settings.items() if k in fields})


@pytest.mark.parametrize(
    "settings",
    [
        {"network": Recurrent, "channel": Delayed},
        {"network": Recurrent, "slots": 1},
        {"channel": Delayed, "recurrent": False},
    ],
    ids=["both", "medium", "channel"],
)
def test_unroll_matches_acting_step_by_step_across_an_episode_boundary(settings):
    task = Cue(delay=3)
    learner = make_learner("vdn", task, **settings)
    state = init_learner_state(learner)
    network = state.model.online.network
    sequences = to_sequence_batch(collect_rollouts(task, learner, state, 7, count=2)[1])
    view, transitions, carry = sequences
    assert transitions.restarts[:-1].any()
    replayed = jax.jit(lambda x: network.unroll(*x).outputs)(sequences)
    act, carry = jax.jit(lambda *inputs: network(*inputs)), tree_index(carry, 0)
    for time in range(7):
        step_view, step = tree_index(tree_index((view, transitions), time), 0)
        output = act(step_view, carry, step.extras)
        np.testing.assert_allclose(replayed[time, 0], output.outputs, atol=1e-5)
        carry = learner.reset() if step.restarts else output.to_state(step.actions)


def test_builtin_network_gives_the_same_outputs_as_a_plugin():
    task = Cue(delay=3)
    learner = make_learner("vdn", task)
    rollouts = collect_rollouts(task, learner, init_learner_state(learner), 7, count=2)
    sequences = to_sequence_batch(rollouts[1])
    plugin = make_factory("network", DenseAgentNetwork, width=8)
    builtin, custom = (
        MultiAgentNetwork(task.spec, architecture, key=KEY).unroll(*sequences).outputs
        for architecture in (
            Architecture(8, True),
            Architecture(1, False, network=plugin),
        )
    )
    np.testing.assert_allclose(custom, builtin, atol=1e-6)


class Echo(hs.AgentNetwork):
    """Its features are its inputs."""

    def __init__(self, spec, output_size, key):
        pass

    def __call__(self, obs, last_action, agent_index, carry):
        indices = jnp.stack([last_action, agent_index]).astype(float)
        return jnp.zeros(2), jnp.concatenate([obs, indices]), carry


class SumOfObservations(hs.Channel):
    def __init__(self, spec, key):
        pass

    def __call__(self, obs, present, carry):
        return jnp.full((len(obs), 1), obs.sum()), carry


def apply_echo(spec, view, **arguments):
    architecture = Architecture(1, False, network=make_factory("network", Echo))
    network = MultiAgentNetwork(spec, architecture, key=KEY, **arguments)
    return network(view, network.initial_state()).features.tolist()


VIEW = hs.View(
    jnp.array([[1.0], [2.0], [4.0]]),
    jnp.array([7.0]),
    jnp.ones((3, 2), bool),
    jnp.array([True, False, True]),
)


@pytest.mark.parametrize(
    ("anonymous", "indices"), [(False, [0, 1, 2]), (True, [0] * 3)]
)
def test_network_gets_state_only_as_a_teacher_and_no_index_if_anonymous(
    anonymous, indices
):
    sizes = {"agents": 3, "obs_size": 1, "state_size": 1, "actions": 2, "limit": 1}
    spec = hs.Spec(**sizes, anonymous=anonymous)
    pairs = list(zip([1, 2, 4], indices, strict=True))
    assert apply_echo(spec, VIEW) == [[obs, -1, index] for obs, index in pairs]
    teacher_inputs = apply_echo(spec, VIEW, uses_state=True)
    assert teacher_inputs == [[obs, 7, -1, index] for obs, index in pairs]


def test_absent_agent_neither_sends_nor_receives_on_a_custom_channel():
    spec = Clock(agents=3).spec
    channel = PluginChannel(make_factory("channel", SumOfObservations), spec, KEY)
    assert [row[1] for row in apply_echo(spec, VIEW, channel=channel)] == [5, 0, 5]
    links = channel.get_routing(VIEW.obs, VIEW.alive, VIEW.alive, None).links
    assert np.argwhere(links).tolist() == [[0, 2], [2, 0]]


class NextState(hs.AuxiliaryLoss):
    """The loss is the next state, and its gradient by `offset` is 1."""

    offset: jax.Array

    def __init__(self, spec, feature_size, key):
        self.offset = jnp.zeros(())

    def __call__(self, features, context):
        return jnp.full(len(features), context.next_state[0] + self.offset)


@pytest.mark.parametrize(("terminates", "expected"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(("method", "name"), [("vdn", "td"), ("ippo", "actor")])
def test_auxiliary_loss_never_sees_the_next_episode(method, name, terminates, expected):
    task = Clock(limit=3, terminates=terminates)
    learner = make_learner(method, task, auxiliary_loss=NextState)
    state = init_learner_state(learner)
    sequences = to_sequence_batch(collect_rollouts(task, learner, state, 3)[0])
    losses = run_update(learner, state, sequences)[1]
    # The next states are 1, 2, and then 3 after a truncation or 0 after a termination.
    assert losses[f"{name}_auxiliary_loss"] == pytest.approx(expected)


def test_auxiliary_weight_scales_the_gradient_and_not_the_logged_losses():
    task, rows = Clock(limit=3), []
    for weight in (0, 3):
        learner = make_learner(
            "vdn", task, auxiliary_loss=NextState, auxiliary_weight=weight
        )
        state = init_learner_state(learner)
        sequences = to_sequence_batch(collect_rollouts(task, learner, state, 3)[0])
        rows.append(run_update(learner, state, sequences)[1])
    squared_norms = [float(row.pop("td_grad_norm")) ** 2 for row in rows]
    assert squared_norms[1] - squared_norms[0] == pytest.approx(3**2, rel=1e-3)
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    ("role", "cls"), [("network", Recurrent), ("channel", Delayed)]
)
def test_ddpg_rejects_a_recurrent_plugin(role, cls):
    with pytest.raises(
        hs.UsageError, match=f"{cls.__name__}.initial_carry must return"
    ):
        trace_programs("ddpg", Cue(), **{role: cls})
