"""The conv network, its input statistics, and uint8 grids in replay."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from toys import (
    KEY,
    SMALL,
    Clock,
    bool_array,
    identity_all_reduce,
    make_learner,
    trace_programs,
)

import halfsight as hs
from halfsight.methods.registry import METHODS
from halfsight.networks.conv_agent import ConvAgentNetwork, GridEncoder
from halfsight.networks.convolution import Convolution, Window
from halfsight.training.costs import estimate_run_memory

RNG = np.random.default_rng(0)


def make_spec(obs_size, *grids):
    return hs.Spec(
        agents=2, obs_size=obs_size, state_size=1, actions=2, limit=1, grids=grids
    )


class SelectColour(hs.Task):
    """One pixel is lit. Each agent must select its channel, or the other if told to."""

    def __init__(self, *, is_uint8=True, brightness=255):
        self.brightness = brightness
        self.spec = make_spec(1 + 14 * 20 * 2, hs.Grid(1, 14, 20, 2, is_uint8=is_uint8))

    def start(self, key):
        return jax.random.randint(key, (2, 2), 0, jnp.array([[2, 14 * 20 * 2]]))

    def advance(self, indices, actions, key):
        reward = (actions == indices.sum(1) % 2).mean(dtype=float)
        return indices, hs.Outcome(reward, *bool_array(1, 0))

    def observe(self, indices):
        image = self.brightness * jax.nn.one_hot(indices[:, 1], 14 * 20 * 2)
        obs = jnp.concatenate([indices[:, :1].astype(float) - 0.5, image], 1)
        return hs.View(obs, jnp.zeros(1), jnp.ones((2, 2), bool), bool_array(1, 1))


@pytest.mark.parametrize(
    ("rows", "columns", "channels", "output_size"),
    [
        (Window(7, 3, 1), Window(6, 3, 2), 3, (5, 3)),
        (Window(1, 1, 1), Window(9, 4, 4), 1, (1, 3)),
        (Window(14, 3, 2), Window(50, 4, 4), 2, (7, 13)),
    ],
)
def test_convolution_equals_a_loop_over_windows(rows, columns, channels, output_size):
    layer = Convolution(rows, columns, channels, 4, key=KEY)
    layer = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(x.dtype), layer)
    x = RNG.normal(size=(rows.input_size, columns.input_size, channels))
    padded, expected = np.pad(x, [(0, 4), (0, 4), (0, 0)]), np.zeros((*output_size, 4))
    for i, j in np.ndindex(output_size):
        patch = padded[i * rows.stride :, j * columns.stride :]
        patch = patch[: rows.kernel_size, : columns.kernel_size]
        expected[i, j] = patch.ravel() @ layer.kernel.weight + layer.kernel.bias
    actual = jax.jit(Convolution.__call__)(jax.device_put(layer), jnp.asarray(x))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [
        (7, 7, [(5, 5), (3, 3)]),
        (1, 4, [(1, 2), (1, 1)]),
        (84, 84, [(21, 21), (10, 10)]),
        (457, 120, [(115, 30), (29, 15), (14, 7), (7, 5)]),
    ],
)
def test_layers_downsample_until_both_axes_are_short(height, width, expected):
    grid = hs.Grid(0, height, width, 3)
    encoder = jax.eval_shape(lambda: GridEncoder(grid, 64, key=KEY))
    assert [x.output_shape for x in encoder.layers] == [(*x, 16) for x in expected]


def test_channels_first_grid_equals_its_transpose_with_channels_last():
    images = RNG.integers(9, size=(6, 4, 5, 2)).astype(np.float32) * [1, 100]

    def compute_outputs(images, channels_first):
        spec = make_spec(40, hs.Grid(0, 4, 5, 2, channels_first))
        obs = images.reshape(6, 40)
        blocks = ConvAgentNetwork.get_shared_blocks(spec)
        normaliser = hs.Normaliser.initial_state(40, shared_blocks=blocks)
        normaliser = normaliser.update_normaliser(
            obs, jnp.ones(6, bool), identity_all_reduce
        )
        network = ConvAgentNetwork(spec, 2, KEY, width=8)
        return network.encode(normaliser(obs[0]), jnp.int32(0), jnp.int32(0))

    compute_outputs = jax.jit(compute_outputs, static_argnums=1)
    np.testing.assert_allclose(
        compute_outputs(images.transpose(0, 3, 1, 2), True),
        compute_outputs(images, False),
        atol=1e-5,
    )


def test_sparse_channel_is_scaled_by_its_root_mean_square_without_clipping():
    # The mean square is (3² + 4²) / 100, so the scale is 2.
    obs = jnp.zeros((1, 100)).at[0, :2].set(jnp.array([3.0, 4.0]))
    blocks = ConvAgentNetwork.get_shared_blocks(make_spec(100, hs.Grid(0, 10, 10)))
    normaliser = hs.Normaliser.initial_state(100, shared_blocks=blocks)
    normaliser = normaliser.update_normaliser(obs, bool_array(1), identity_all_reduce)
    np.testing.assert_allclose(normaliser(obs[0, ::-1])[-3:], [0, 8, 6], rtol=1e-6)


def test_task_without_a_grid_is_rejected():
    with pytest.raises(hs.UsageError, match=r"conv network .* Spec\.grids is empty"):
        ConvAgentNetwork(Clock().spec, 2, KEY)


@pytest.mark.parametrize(
    "grids",
    [[(0, 3, 3)], [(0, 2, 2), (3, 2, 2)], [(0, 0, 2)], [(0, 2.0, 2)], (0, 2, 2)],
)
def test_grids_that_do_not_fit_the_observation_are_rejected(grids):
    with pytest.raises(hs.UsageError, match=r"grids must be .* within 8 features"):
        make_spec(8, *grids)


@pytest.mark.parametrize("method", ["elp-ppo", "meta-agent"])
def test_method_traces_with_the_conv_network_in_every_role(method):
    roles = {"network", "teacher_network", "critic_network"}
    fields = METHODS[method].settings.model_fields
    trace_programs(method, SelectColour(), **dict.fromkeys(roles & set(fields), "conv"))


@pytest.mark.parametrize("has_joined_state", [False, True])
def test_snapshots_of_uint8_grids_rebuild_the_same_views(has_joined_state):
    task = SelectColour()
    task.has_joined_state = has_joined_state
    if has_joined_state:
        task.spec = dataclasses.replace(task.spec, state_size=2 * 561)
    env, env_states = task.batched(1), jnp.array([[[0, 3], [1, 559]]])
    snapshots = jax.jit(env.snapshot)(env_states)
    expected = np.zeros((1, 2, 561))
    expected[0, :, 0], expected[0, [0, 1], [4, 560]] = [-0.5, 0.5], 255
    view = jax.jit(env.rebuild_views)(snapshots)
    np.testing.assert_array_equal(view.obs, expected)
    assert (snapshots.state is None) == has_joined_state
    assert view.state[0].tolist() == (
        expected.ravel().tolist() if has_joined_state else [0]
    )


def test_memory_estimate_counts_one_byte_for_each_uint8_value():
    def estimate_replay_bytes(task):
        learner = make_learner("iql", task)
        return estimate_run_memory(task, learner, learner.settings).replay_bytes

    saved_bytes = estimate_replay_bytes(SelectColour(is_uint8=False))
    saved_bytes -= estimate_replay_bytes(SelectColour())
    # 80 sequences of 7 views, each with 2 images of 560 values.
    assert saved_bytes == 3 * 80 * 7 * 2 * 560


def test_check_rejects_a_uint8_grid_with_other_values():
    with pytest.raises(hs.UsageError, match="features 1:561 is declared as uint8"):
        hs.check(SelectColour(brightness=256))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    method = SMALL | {"network": "conv", "width": 32, "batch": 16, "update_every": 8}
    method |= {"chunk": 1, "learning_rate": 5e-3}
    settings = {"method": method, "eval": {"episodes": 32, "every": 4000}}
    out = tmp_path_factory.mktemp("conv")
    return hs.train("iql", SelectColour(), steps=2400, out=out, settings=settings)


def test_policy_combines_the_image_with_the_vector(run):
    # A policy that ignores either of them scores 1 / 2.
    assert hs.evaluate(run.path, SelectColour(), episodes=32)["return"] > 0.8


def test_checkpoint_stores_the_image_as_uint8(run):
    arrays = safetensors.numpy.load_file(run.checkpoint_file)
    images = arrays["replay.snapshots.obs_segments.1"]
    assert (images.dtype, images.shape[-1], images.max()) == (np.uint8, 560, 255)


def test_exported_policy_selects_the_same_actions(run, tmp_path):
    policy, task = hs.load_policy(run.path), SelectColour()
    session = onnxruntime.InferenceSession(hs.export(run.path, out=tmp_path / "p.onnx"))
    carry, legal = policy.reset(), np.ones((2, 2), bool)
    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    for indices in RNG.integers([2, 560], size=(12, 2, 2)):
        obs = np.asarray(task.observe(jnp.asarray(indices)).obs)
        expected, carry = policy.act(obs, legal, carry)
        inputs = {"obs": obs, "legal": legal, "memory": memory}
        actions, memory = session.run(None, inputs)
        assert actions.tolist() == expected.tolist()
