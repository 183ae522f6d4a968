from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    KEY,
    Cue,
    identity_all_reduce,
    init_learner_state,
    make_learner,
    make_random_sequences,
)

from halfsight.core.types import Spec
from halfsight.networks.agent_mlp import AgentMlp
from halfsight.networks.layers import Gru
from halfsight.networks.normalisation import Normaliser
from halfsight.storage import tensors
from halfsight.storage.migrations.tensors import migrate_tensors


def test_gru_output_and_jacobian_match_equinox():
    gru, reference = Gru(3, key=KEY), eqx.nn.GRUCell(3, 3, use_bias=False, key=KEY)
    weights = (gru.from_input.weight.T, gru.from_hidden.weight.T)
    reference = eqx.tree_at(
        lambda cell: (cell.weight_ih, cell.weight_hh), reference, weights
    )
    x, hidden = jax.random.normal(KEY, (2, 3))
    np.testing.assert_allclose(gru(x, hidden), reference(x, hidden), atol=1e-6)
    jacobians = [jax.jacrev(cell, (0, 1))(x, hidden) for cell in (gru, reference)]
    np.testing.assert_allclose(*jacobians, atol=1e-6)


@given(st.sampled_from([0.0, -3.0, 1e4]), st.sampled_from([0.1, 1.0, 1e3]))
def test_normaliser_matches_moments_of_masked_rows(offset, scale):
    rng = np.random.default_rng(0)
    rows = (offset + scale * rng.normal(size=(3, 50, 2))).astype(np.float32)
    mask = rng.random((3, 50)) < 0.7
    normaliser = Normaliser.initial_state(2)
    for batch, batch_mask in zip(rows, mask, strict=True):
        normaliser = normaliser.update_normaliser(
            jnp.asarray(batch), jnp.asarray(batch_mask), identity_all_reduce
        )
    valid_rows = rows[mask].astype(np.float64)
    np.testing.assert_allclose(normaliser.mean, valid_rows.mean(0), atol=0.02 * scale)
    np.testing.assert_allclose(normaliser.variance, valid_rows.var(0), rtol=0.02)


def update_on_batches(normaliser, batches):
    def update_on_batch(normaliser, rows):
        return normaliser.update_normaliser(
            rows, jnp.isfinite(rows[:, 0]), identity_all_reduce
        ), None

    return jax.lax.scan(update_on_batch, normaliser, jnp.asarray(batches))[0]


@pytest.mark.parametrize("batch_size", [100, 500_000])
def test_normaliser_is_accurate_over_millions_of_rows_with_an_offset(batch_size):
    offset, scale = np.array([4.5e6, 1000, 0]), np.array([10, 0.01, 1e-5])
    noise = np.random.default_rng(0).normal(size=(2_000_000, 3))
    # A late drift moves the mean by less than float32's spacing in each small batch.
    noise[1_000_000:] += 1
    rows = (offset + scale * noise).astype(np.float32)
    normaliser = update_on_batches(
        Normaliser.initial_state(3), rows.reshape(-1, batch_size, 3)
    )
    mean, std = rows.mean(0, np.float64), rows.std(0, np.float64)
    np.testing.assert_allclose((np.asarray(normaliser.mean) - mean) / std, 0, atol=0.05)
    np.testing.assert_allclose(normaliser.std, std, rtol=5e-3)


def test_normaliser_count_is_exact_beyond_float32_integer_precision():
    normaliser = replace(Normaliser.initial_state(1), count=jnp.float32(2**24))
    normaliser = update_on_batches(normaliser, np.zeros((1000, 1, 1), np.float32))
    assert normaliser.count == 2**24 + 1000


def test_migrated_normaliser_without_residuals_keeps_its_scale(tmp_path):
    path, shapes = tmp_path / "old.safetensors", {"obs": Normaliser.initial_state(1)}
    stored = {"mean": [4.5e6], "variance": [100], "count": 50}
    tensors.save(path, {"obs": {k: np.float32(x) for k, x in stored.items()}}, {})
    arrays = migrate_tensors(shapes, tensors.load(path).arrays)
    loaded = jax.device_put(tensors.fill(shapes, arrays, path))
    # The old std was 10 + 4.5.
    np.testing.assert_allclose(loaded["obs"](jnp.array([4.5e6 + 29])), 2, rtol=1e-6)


def test_normaliser_maps_constant_feature_to_zero_and_clips_outliers():
    normaliser = Normaliser.initial_state(2).update_normaliser(
        jnp.zeros((4, 2)), jnp.ones(4, bool), identity_all_reduce
    )
    np.testing.assert_array_equal(normaliser(jnp.array([0.0, 1.0])), [0, 5])


def test_initial_normaliser_is_identity():
    np.testing.assert_allclose(
        Normaliser.initial_state(2)(jnp.array([3.0, -80.0])), [3, -80]
    )


@pytest.mark.parametrize("shared", [True, False])
def test_agent_mlp_broadcasts_input_shared_by_all_agents(shared):
    spec = Spec(agents=3, obs_size=1, state_size=1, actions=1, limit=1)
    network = AgentMlp(spec, 7, 8, 2, shared=shared, key=KEY)
    network = jax.tree.map(lambda x: x + 0.1, network)
    inputs = jax.random.normal(KEY, (5, 3, 7))
    inputs = inputs.at[..., 2:6].set(inputs[:, :1, 2:6])
    actual = network(inputs[..., :2], inputs[:, :1, 2:6], inputs[..., 6:])
    for agent in range(3):
        x = np.asarray(inputs[:, agent])
        if shared:
            x = np.hstack([x, np.tile(np.eye(3)[agent], (5, 1))])
        for layer in network.mlp.layers:
            weight, bias = (w if shared else w[agent] for w in vars(layer).values())
            expected = x @ np.asarray(weight) + np.asarray(bias)
            x = np.maximum(expected, 0)
        np.testing.assert_allclose(actual[:, agent], expected, atol=1e-5)


@pytest.mark.parametrize("method", ["qmix", "mappo", "maddpg"])
def test_state_scale_multiplies_normalised_state_but_not_observations(method):
    learner = make_learner(method, Cue(), state_scale=0.25)
    view = make_random_sequences(learner).view
    view = view._replace(state=7 + 30 * view.state, alive=jnp.ones_like(view.alive))
    scaled = learner.update_normaliser(
        init_learner_state(learner), view, identity_all_reduce
    ).normalisers(view)
    np.testing.assert_allclose(scaled.state.std((0, 1)), 0.25, rtol=1e-3)
    np.testing.assert_allclose(scaled.obs.std((0, 1, 2)), 1, rtol=1e-3)
