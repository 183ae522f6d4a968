"""Stored tensors do not depend on field order, and nothing is read with a default."""

import dataclasses
import pkgutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import KEY, Clock, identity_all_reduce, make_trainer

import halfsight as hs
from halfsight.methods.optimisers.optimiser import Optimiser
from halfsight.methods.q_learning.settings import ValueSettings
from halfsight.storage import checkpoint, tensors
from halfsight.storage.migrations.fields import FORMAT_1_FIELDS
from halfsight.storage.migrations.tensors import migrate_tensors
from halfsight.storage.optimiser_state import key_by_parameter, restore_parameter_order
from halfsight.storage.policy_file import save_policy

FORMAT_1 = Path(__file__).with_name("stored") / "format-1"


class Original(eqx.Module):
    first: jax.Array
    second: jax.Array


class Reordered(eqx.Module):
    second: jax.Array
    first: jax.Array


def make_parameters(cls):
    first, second = jax.random.normal(KEY, (2, 3, 3))
    return cls(first=first, second=second)


def take_step(optimiser, train_state):
    def compute_losses(params):
        return (params.first**2 + 100 * jnp.sin(params.second)).ravel(), None

    return optimiser.step(
        compute_losses, jnp.ones(9, bool), train_state, identity_all_reduce
    )[0]


@pytest.mark.parametrize("name", ["adam", "soap"])
def test_optimiser_state_survives_a_reordering_of_fields(name, tmp_path):
    optimiser = Optimiser("test", 0.1, ValueSettings(optimiser=name))
    saved = take_step(optimiser, optimiser.init(make_parameters(Original)))
    tensors.save(path := tmp_path / "state.safetensors", key_by_parameter(saved), {})

    shapes = optimiser.init(make_parameters(Reordered))
    loaded = tensors.fill(key_by_parameter(shapes), tensors.load(path).arrays, path)
    loaded = jax.device_put(restore_parameter_order(loaded, shapes))
    actual, expected = (take_step(optimiser, x).online for x in (loaded, saved))
    np.testing.assert_allclose(actual.first, expected.first, atol=1e-4)
    np.testing.assert_allclose(actual.second, expected.second, atol=1e-4)


def test_format_1_adam_vector_is_split_in_the_order_of_the_table(monkeypatch):
    fields = {"first": "old_first", "second": "second"}
    monkeypatch.setitem(FORMAT_1_FIELDS, f"{__name__}.Reordered", fields)
    optimiser = Optimiser("test", 0.1, ValueSettings())
    shapes = optimiser.init(make_parameters(Reordered), target=False)
    old_arrays = {"moments.1.mu": np.arange(18.0), "online.old_first": np.ones((3, 3))}
    arrays = migrate_tensors(shapes, old_arrays)
    assert arrays["opt_state.1.mu.first"].ravel().tolist() == list(range(9))
    assert arrays["opt_state.1.mu.second"].ravel().tolist() == list(range(9, 18))
    assert arrays["online.first"] is old_arrays["online.old_first"]


def test_format_1_matrix_without_a_preconditioner_resumes_with_adams_step():
    optimiser = Optimiser("test", 0.1, ValueSettings(optimiser="soap"))
    shapes = optimiser.init({"kernel": jnp.zeros((3, 2))}, target=False)
    adam = optax.scale_by_adam(b2=0.99)
    first, second = jax.random.normal(KEY, (2, 3, 2))
    with jax.numpy_dtype_promotion("standard"):
        state = adam.update(first, adam.init(first))[1]
        expected = -0.1 * adam.update(second, state)[0]
    old_arrays = {"online.kernel": np.zeros((3, 2), np.float32), "updates": np.int32(1)}
    old_arrays |= tensors.flatten_by_key(
        {"moments.1.adam": state._replace(mu=[state.mu], nu=[state.nu])}
    )
    arrays = migrate_tensors(shapes, old_arrays)
    loaded = tensors.fill(key_by_parameter(shapes), arrays, Path("old"))
    actual = optimiser.step(
        lambda params: ((params["kernel"] * second).sum()[None], None),
        jnp.ones(1, bool),
        jax.device_put(restore_parameter_order(loaded, shapes)),
        identity_all_reduce,
    )[0]
    np.testing.assert_allclose(actual.online["kernel"], expected, rtol=1e-5)


@pytest.mark.parametrize("class_path", FORMAT_1_FIELDS)
def test_migration_table_names_existing_classes_and_fields(class_path):
    cls = pkgutil.resolve_name(class_path)
    names = getattr(cls, "_fields", None) or [x.name for x in dataclasses.fields(cls)]
    assert FORMAT_1_FIELDS[class_path].keys() <= set(names)


@pytest.mark.parametrize("key", ["updates_logged", "seconds"])
def test_checkpoint_without_a_metadata_key_is_rejected(key, tmp_path):
    trainer = make_trainer("vdn", Clock())
    state = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), trainer.get_state_shapes()
    )
    path, metadata = tmp_path / "c.safetensors", {"updates_logged": "3", "seconds": "2"}
    tensors.save(path, key_by_parameter(state), metadata)
    assert checkpoint.load(path, trainer)[1:] == (3, 2.0)

    del metadata[key]
    tensors.save(path, key_by_parameter(state), metadata)
    with pytest.raises(hs.UsageError, match=f"expected a number for '{key}', got None"):
        checkpoint.load(path, trainer)


def test_policy_with_an_unused_tensor_is_rejected(tmp_path):
    path = tmp_path / "policy.safetensors"
    save_policy(path, hs.load_policy(FORMAT_1 / "qtran").controller)
    hs.load_policy(path)
    arrays, metadata, _ = tensors.load(path)
    arrays["extra.weight"] = np.ones(3, np.float32)
    tensors.save(path, arrays, {"controller": metadata["controller"]})
    with pytest.raises(hs.UsageError, match=r"does not use 1 .*'extra\.weight'"):
        hs.load_policy(path)
