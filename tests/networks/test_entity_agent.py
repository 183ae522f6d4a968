"""The entity network, its shared input statistics, and its transfer across sizes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from toys import KEY, SMALL, Clock, bool_array, identity_all_reduce, trace_programs

import halfsight as hs
from halfsight.methods.registry import METHODS
from halfsight.networks.entity_agent import EntityAgentNetwork
from halfsight.networks.normalisation import Normaliser

# One own feature, 3 targets of 2 features, one own feature, and 2 others of 1 feature.
SPEC = hs.Spec(
    agents=2,
    obs_size=10,
    state_size=1,
    actions=5,
    limit=1,
    sets=[(1, 3, 2), (8, 2, 1)],
    targets=[(1, 1, 3, 2)],
)
OBS = np.random.default_rng(0).normal(size=10).astype(np.float32)
OBS[3:5] = 0


class SelectLargest(hs.Task):
    """Each agent must select the entity of the largest value. Action 0 selects none."""

    def __init__(self, agents=2, entities=3, features=1):
        self.spec = hs.Spec(
            agents=agents,
            obs_size=entities * features,
            state_size=1,
            actions=1 + entities,
            limit=1,
            sets=[(0, entities, features)],
            targets=[(1, 0, entities, features)],
        )

    def start(self, key):
        return 1 + jax.random.uniform(key, (self.spec.agents, self.spec.obs_size))

    def advance(self, values, actions, key):
        reward = (actions == 1 + values.argmax(1)).mean(dtype=float)
        return values, hs.Outcome(reward, *bool_array(1, 0))

    def observe(self, values):
        legal = jnp.ones((self.spec.agents, self.spec.actions), bool)
        return hs.View(values, jnp.zeros(1), legal, legal[:, 0])


def apply_network(network, obs, last_action):
    arguments = jnp.asarray(obs), jnp.int32(last_action), jnp.int32(0)
    return np.asarray(network(*arguments, network.initial_carry())[0])


@pytest.mark.parametrize(
    ("last_action", "action_features"),
    [(-1, [0, 0, 0]), (0, [1, 0, 0]), (2, [0, 0, 1]), (4, [0, 1, 0])],
)
def test_input_layer_equals_hypernetwork_with_a_matrix_for_each_entity(
    last_action, action_features
):
    network = EntityAgentNetwork(SPEC, 5, KEY, width=8)
    own_weight, *set_weights, action_weight = np.split(
        np.asarray(network.encoder.weight), [2, 6, 8]
    )
    expected = OBS[[0, 7]] @ own_weight + np.array(action_features) @ action_weight
    sets = OBS[1:7].reshape(3, 2), OBS[8:].reshape(2, 1)
    for entities, weight, layer in zip(
        sets, set_weights, network.entity_encoders, strict=True
    ):
        for entity in entities:
            hidden = np.maximum(entity @ np.asarray(layer.weight) + layer.bias, 0)
            matrix = np.einsum("h,khw->kw", hidden, weight.reshape(len(entity), 2, 8))
            expected += entity @ matrix / (2 * np.sqrt(len(entities)))
    actual = network.encode(jnp.asarray(OBS), jnp.int32(last_action), jnp.int32(0))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("output_size", "output_order"), [(5, [0, 3, 1, 2, 4]), (1, [0])]
)
def test_permuting_entities_permutes_only_their_actions(output_size, output_order):
    network = EntityAgentNetwork(SPEC, output_size, KEY, width=8)
    outputs = apply_network(network, OBS, 3)
    permuted = apply_network(network, OBS[[0, 5, 6, 1, 2, 3, 4, 7, 9, 8]], 1)
    assert len(set(outputs)) == output_size
    np.testing.assert_allclose(permuted, outputs[output_order], atol=1e-6)


def test_parameters_do_not_depend_on_team_sizes():
    def list_shapes(name):
        spec = hs.make_task(f"battle/{name}").spec
        network = jax.eval_shape(lambda: EntityAgentNetwork(spec, spec.actions, KEY))
        return [leaf.shape for leaf in jax.tree.leaves(network)]

    assert list_shapes("3m") == list_shapes("27m_vs_30m")
    assert list_shapes("MMM") == list_shapes("MMM2")


def test_shared_statistics_scale_all_entities_alike_and_keep_absent_ones_zero():
    rows = jnp.array([[1.0, 0.0, 2.0], [3.0, 4.0, 4.0]])
    normaliser = Normaliser.initial_state(3, shared_blocks=((1, 2, 1),))
    normaliser = normaliser.update_normaliser(
        rows, bool_array(1, 1), identity_all_reduce
    )
    # The entities' root mean square is √((0 + 4 + 16 + 16) / 4) = 3.
    np.testing.assert_allclose(normaliser(rows[0]), [-1, 0, 2 / 3], atol=1e-6)
    resized = normaliser.pool_blocks(((1, 3, 1),))
    np.testing.assert_allclose(resized(jnp.array([3.0, 0, 3, 6])), [1, 0, 1, 2], 1e-6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Clock().spec, r"Spec\.sets is empty"),
        (dataclasses.replace(SPEC, targets=[(1, 3, 2, 2)]), "2 features at index 3"),
    ],
)
def test_task_without_matching_sets_is_rejected(spec, message):
    with pytest.raises(hs.UsageError, match=message):
        EntityAgentNetwork(spec, spec.actions, KEY)


@pytest.mark.parametrize("method", ["elp-plus", "cw-qmix", "pqn", "elp-ppo", "maddpg"])
def test_method_traces_with_the_entity_network_in_every_role(method):
    roles = {"network", "teacher_network", "critic_network"}
    settings = dict.fromkeys(
        roles & METHODS[method].settings.model_fields.keys(), "entity"
    )
    trace_programs(method, SelectLargest(), **settings)


@pytest.fixture(scope="module", params=["vdn", "ddpg"])
def run(request, tmp_path_factory):
    method = SMALL | {"network": "entity", "batch": 64, "update_every": 16, "chunk": 1}
    return hs.train(
        request.param,
        SelectLargest(),
        steps=8000,
        out=tmp_path_factory.mktemp("entity"),
        settings={"method": method, "eval": {"every": 8000, "episodes": 8}},
    )


def test_policy_plays_another_team_size(run):
    # A random policy scores 1 / 7.
    task = SelectLargest(agents=3, entities=6)
    assert hs.evaluate(run.path, task, episodes=64)["return"] > 0.8


def test_policy_is_rejected_for_entities_of_another_size(run):
    with pytest.raises(hs.UsageError, match="this task has 2 agents, 6 features"):
        hs.evaluate(run.path, SelectLargest(features=2))


def test_exported_policy_selects_the_same_actions(run, tmp_path):
    policy = hs.load_policy(run.path)
    session = onnxruntime.InferenceSession(hs.export(run.path, out=tmp_path / "p.onnx"))
    legal = np.ones((2, 4), bool)
    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    for obs in np.random.default_rng(0).uniform(1, 2, (8, 2, 3)).astype(np.float32):
        actions, _ = session.run(None, {"obs": obs, "legal": legal, "memory": memory})
        assert actions.tolist() == policy.act(obs, legal, policy.reset())[0].tolist()
