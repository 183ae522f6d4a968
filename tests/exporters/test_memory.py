"""The carry's round trip through the `memory` vector."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from halfsight.errors import UsageError
from halfsight.exporters.onnx_model import build_onnx_model

SPEC = types.SimpleNamespace(agents=2, obs_size=2, actions=1, obs_offsets=())
LEGAL = np.ones((2, 1), bool)


def create_controller(initial_carry, update_carry):
    """Return a controller whose actions are the exact contents of its carry."""

    def act(obs, legal, carry):
        leaves = jax.tree.leaves(carry)
        # float32 is exact for each half of a 32-bit integer.
        leaves += [x % 4096 for x in leaves if x.dtype in (jnp.int32, jnp.uint32)]
        parts = [obs[0], *(x.astype(float).ravel() for x in leaves)]
        return jnp.concatenate(parts), update_carry(carry, obs[0])

    return types.SimpleNamespace(spec=SPEC, reset=lambda: initial_carry, act=act)


def update_nested_carry(carry, obs):
    return {
        "is_first": ~carry["is_first"],
        "floats": {
            "maximum": jnp.maximum(carry["floats"]["maximum"], obs),
            # As a difference from the initial 1e8, this would be rounded to 0.
            "last": obs,
            "half": obs.astype(jnp.float16),
            "brain": obs.astype(jnp.bfloat16),
        },
        "integers": tuple(x * 77 + 5 for x in carry["integers"]),
        "empty": carry["empty"],
    }


NESTED_CARRY = {
    "is_first": np.array([True, False]),
    "floats": {
        "maximum": np.float32([-np.inf, np.inf]),
        "last": np.float32([1e8, np.nan]),
        "half": np.float16([0.1, 2]),
        "brain": np.ones(2, jnp.bfloat16),
    },
    "integers": (np.int32([2**31 - 1, -1]), np.uint32([2**32 - 3]), np.int8([-7])),
    "empty": (None, np.zeros((2, 0), np.float32)),
}
CASES = {
    # 2 booleans, 8 floats, 2 elements for each of 3 wide integers, 1 int8, the flag.
    "nested": (NESTED_CARRY, update_nested_carry, 18),
    "zero": (np.zeros(2, np.float32), lambda carry, obs: carry + obs, 2),
    "scalar": (1.5, lambda carry, obs: carry * obs[0], 2),
    "none": (None, lambda carry, obs: None, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_carry_is_exact_and_zeros_start_an_episode(name, create_session, sample_normal):
    initial_carry, update_carry, size = CASES[name]
    controller = create_controller(initial_carry, update_carry)
    session = create_session(build_onnx_model(controller, "test"))
    assert session.get_inputs()[2].shape == [size]
    act = jax.jit(controller.act)
    for episode in sample_normal(2, 6, 2, 2):
        carry, memory = controller.reset(), np.zeros(size, np.float32)
        for obs in episode:
            expected, carry = act(obs, LEGAL, carry)
            inputs = {"obs": obs, "legal": LEGAL, "memory": memory}
            actions, memory = session.run(None, inputs)
            np.testing.assert_array_equal(actions, expected)


def test_unsupported_leaf_is_named_by_its_path():
    controller = create_controller({"rng": jax.random.key(0)}, lambda carry, _: carry)
    with pytest.raises(UsageError, match=r"carry\['rng'\] has the type key"):
        build_onnx_model(controller, "test")
