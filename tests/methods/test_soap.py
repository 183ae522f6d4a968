import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from toys import KEY, identity_all_reduce

from halfsight.core.types import Spec
from halfsight.methods.optimisers.optimiser import Optimiser
from halfsight.methods.optimisers.soap import scale_by_soap
from halfsight.methods.q_learning.settings import ValueSettings
from halfsight.networks.joint_values import JointActionResidual
from halfsight.networks.layers import Dense
from halfsight.networks.pooling import PoolingSizes, SetPooling
from halfsight.utils.trees import tree_repeat


def fit_correlated_inputs(name):
    """Fit y = 100 (a - b), where a and b are nearly equal."""
    rng = np.random.default_rng(0)
    a, y = rng.normal(size=(2, 200))
    x, y = jnp.asarray(np.stack([a, a - y / 100], 1), float), jnp.asarray(y, float)
    settings = ValueSettings(optimiser=name, anneal_to=0.01, anneal_steps=200_000)
    optimiser = Optimiser("fit", 0.5, settings)

    def step(train_state, _):
        def compute_losses(params):
            return ((x @ params["weight"])[:, 0] - y) ** 2, None

        return optimiser.step(
            compute_losses, jnp.ones(200, bool), train_state, identity_all_reduce
        )[:2]

    start = optimiser.init({"weight": jnp.zeros((2, 1))})
    return jax.lax.scan(step, start, length=800)[1]["fit_loss"][-1]


def test_soap_finds_a_signal_in_the_difference_of_correlated_inputs():
    assert fit_correlated_inputs("soap") < 0.1
    assert fit_correlated_inputs("adam") > 0.4


def compute_directions(gradients):
    soap = scale_by_soap()

    def step(state, gradient):
        return soap.update(gradient, state)[::-1]

    first = jax.tree.map(lambda x: x[0], gradients)
    with jax.numpy_dtype_promotion("standard"):
        return jax.lax.scan(step, soap.init(first), gradients)[1]


def test_updates_are_equivariant_to_input_rotation():
    rng = np.random.default_rng(0)
    gradients = rng.normal(size=(400, 3, 2)) * np.array([1, 5, 25])[:, None] * [1, 3]
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    unrotated, rotated = (
        np.asarray(
            compute_directions({"weight": jnp.asarray(values, float)})["weight"][-1]
        )
        for values in (gradients, rotation @ gradients)
    )
    # The first step, before there is a basis, leaves a small residual.
    np.testing.assert_allclose(rotated, rotation @ unrotated, atol=0.01)


def test_unshared_agents_have_independent_updates():
    def make_stacked_layer(key):
        keys = jax.random.split(key, 2)
        return jax.vmap(lambda key: Dense(3, 3, key=key, random_bias=True))(keys)

    gradients = jax.vmap(make_stacked_layer)(jax.random.split(KEY, 50))
    changed = jax.tree.map(lambda x: x.at[:, 1].multiply(-7.0), gradients)
    original, other = compute_directions(gradients), compute_directions(changed)
    np.testing.assert_array_equal(original.weight[:, 0], other.weight[:, 0])
    np.testing.assert_array_equal(original.bias[:, 0], other.bias[:, 0])


def get_basis_sizes(params):
    sides = scale_by_soap().init(params).sides
    return [[side.basis.shape[-1] for side in leaf.values()] for leaf in sides]


def test_matrices_are_preconditioned_whatever_their_names():
    # A GRU cell holds weight_ih, weight_hh, bias and bias_n.
    params = (eqx.nn.GRUCell(5, 2, key=KEY), {"kernel": jnp.ones((4, 3))})
    assert get_basis_sizes(params) == [[6, 5], [6, 2], [], [], [4, 3]]


def test_built_in_embeddings_are_not_preconditioned():
    spec = Spec(
        agents=2, obs_size=7, state_size=1, actions=3, limit=1, sets=[(0, 2, 2)]
    )
    assert get_basis_sizes(JointActionResidual(spec, 5, 4, key=KEY)) == [
        [5, 8],
        [],
        [],
        [],
    ]
    pooling = SetPooling(spec, 14, PoolingSizes(2, 4), key=KEY)
    assert get_basis_sizes(pooling) == [[], [6, 8], []]


def test_eigendecomposition_is_never_batched_in_lapack():
    soap, stacked = scale_by_soap(), {"weight": jnp.ones((4, 3, 5))}
    states = tree_repeat(soap.init(stacked), 2)
    update_seeds = jax.jit(jax.vmap(lambda state: soap.update(stacked, state)))
    with jax.numpy_dtype_promotion("standard"):
        program = (
            update_seeds.trace(states).lower(lowering_platforms=("cpu",)).as_text()
        )
    shapes = re.findall(r"@lapack_ssyevd.*: \(tensor<(\w+)xf32>", program)
    assert set(shapes) == {"3x3", "5x5"}
