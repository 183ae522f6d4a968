"""`TargetHead`, and the `Spec.targets` that it reads."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import KEY, Clock, init_learner_state, make_learner

import halfsight as hs
from halfsight.networks.target_head import TargetHead

SIZES = {"agents": 1, "obs_size": 9, "state_size": 1, "actions": 5, "limit": 1}


def test_output_is_dot_product_of_query_and_target_features():
    spec = hs.Spec(**SIZES, targets=[(1, 1, 3, 2), (3, 7, 2, 1)])
    head = TargetHead(spec, 4, key=KEY)
    query = (jnp.zeros_like(head.query.weight), jnp.array([10.0, 1.0, -1.0]))
    head = eqx.tree_at(lambda x: (x.query.weight, x.query.bias), head, query)
    outputs = head(jnp.ones(4), jnp.arange(9.0))
    assert outputs.tolist() == [0, 12, 34, 56 - 7, -8]


def test_jit_cache_distinguishes_specs_with_different_targets():
    apply_head = jax.jit(lambda head: head(jnp.ones(4), jnp.arange(9.0)))
    specs = [hs.Spec(**SIZES, targets=[(action, 1, 1, 2)]) for action in (0, 4)]
    nonzero_indices = [
        np.flatnonzero(apply_head(TargetHead(spec, 4, key=KEY))) for spec in specs
    ]
    assert np.ravel(nonzero_indices).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("3m", ((6, 4, 3, 5),)),
        ("2c_vs_64zg", ((6, 4, 64, 5),)),
        ("3s5z", ((6, 4, 8, 8),)),
        # The Medivac is last, so it observes the other nine in index order.
        ("MMM2", ((6, 4, 12, 8), (6, 100, 9, 8))),
    ],
)
def test_battle_spec_declares_attack_and_heal_targets(name, targets):
    assert hs.make_task(f"battle/{name}").spec.targets == targets


@pytest.mark.parametrize(
    "targets",
    [
        [(0, 1, 5, 2)],
        [(3, 0, 3, 1)],
        [(-1, 0, 1, 1)],
        [(0, 0, 0, 1)],
        [(0, 0, 2, 2), (0, 3, 1, 1)],
        [(0, 0, 2**70, 1)],
        [(0, 1, 2)],
        [(0, 0, 1.5, 2)],
    ],
)
def test_spec_rejects_invalid_targets(targets):
    with pytest.raises(hs.UsageError, match="targets must be"):
        hs.Spec(**SIZES, targets=targets)


def test_aim_is_rejected_for_task_without_targets():
    with pytest.raises(hs.UsageError, match=r"Spec\.targets is empty"):
        init_learner_state(make_learner("qmix", Clock(), aim=True))
