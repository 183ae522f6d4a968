"""Makes an environment's `intrinsic_reward` and `oracle_route` traceable by JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from halfsight.core.offsets import shift_nonzero
from halfsight.core.task import Task
from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.user_errors import DeferredErrors, wrap_user_errors
from halfsight.tasks.adapters.common.wrappers import find_attribute, find_method
from halfsight.tasks.vector.callbacks import make_host_callback


def attach_optional_methods(task: Task, env: Any, errors: DeferredErrors) -> None:
    """Set `intrinsic_reward` and `oracle_route` on `task`, if `env` defines them.

    Args:
        task: The task that adapts `env`. Its `spec` must be set.
        env: The outermost wrapper of the environment.
        errors: Collects what the methods raise inside a compiled program.

    Raises:
        UsageError: If a method's result, or `medium_slots`, has an invalid size.
    """
    spec = task.spec
    if intrinsic_reward := find_method(env, "intrinsic_reward"):
        medium_size = spec.obs_size * _get_medium_slot_count(env, spec.agents)
        compute_reward = _make_traceable(
            intrinsic_reward, spec, errors, (spec.obs_size, medium_size), np.float32
        )
        vars(task)["intrinsic_reward"] = lambda view, medium: compute_reward(
            view.obs, jnp.pad(medium, ((0, 0), (0, medium_size)))[:, :medium_size]
        )
    if oracle_route := find_method(env, "oracle_route"):
        vars(task)["oracle_route"] = _make_traceable(
            oracle_route, spec, errors, (spec.obs_size,), np.int32, max_rank=2
        )


def _make_traceable(
    function: Callable[..., Any],
    spec: Spec,
    errors: DeferredErrors,
    input_sizes: Sequence[int],
    dtype: type,
    max_rank: int = 1,
) -> Callable[..., Any]:
    """Wrap a function of [agent, feature] arrays: in a callback, if it needs NumPy."""
    function = _restore_input_offsets(function, spec)
    samples = [np.ones((spec.agents, size), np.float32) for size in input_sizes]
    with wrap_user_errors():
        shape = np.shape(function(*samples))
    if shape[:1] != (spec.agents,) or len(shape) > max_rank:
        raise UsageError(
            f"{function.__name__} must return one value for each of the {spec.agents} "
            f"agents, got shape {shape}."
        )

    def call_traced(*arrays: Any) -> Array:
        return jnp.asarray(function(*arrays), dtype)

    def call_on_batch(*arrays: Any) -> np.ndarray:
        batches = [x.reshape(-1, *x.shape[-2:]) for x in arrays]
        results = np.zeros((len(batches[0]), *shape), dtype)
        with errors.capture(), wrap_user_errors():
            results[:] = list(map(function, *batches))
        return results.reshape(*arrays[0].shape[:-2], *shape)

    with contextlib.suppress(TypeError, ValueError, AttributeError, IndexError):
        jax.eval_shape(call_traced, *samples)
        return call_traced
    result_shape = jax.ShapeDtypeStruct(shape, dtype)
    return make_host_callback(call_on_batch, result_shape, pure=True)


def _restore_input_offsets(
    function: Callable[..., Any], spec: Spec
) -> Callable[..., Any]:
    """Wrap a function of [agent, feature] arrays so that `spec.obs_offsets` are added.

    A row of a medium takes its receiver's offsets, which agents share if their values
    are of one magnitude. The wrapper needs float64, so it is never compiled.
    """
    if not spec.obs_offsets:
        return function
    offsets = spec.dense_obs_offsets

    @functools.wraps(function)
    def call_with_offsets(*arrays: Any) -> Any:
        return function(
            *(
                shift_nonzero(x, np.tile(offsets, x.shape[-1] // spec.obs_size))
                for x in map(np.asarray, arrays)
            )
        )

    return call_with_offsets


def _get_medium_slot_count(env: Any, agent_count: int) -> int:
    """Return the number of messages per agent that `intrinsic_reward` reads."""
    count = find_attribute(env, "medium_slots", 1)
    if not isinstance(count, int | np.integer) or not 1 <= count <= agent_count:
        raise UsageError(
            f"medium_slots must be an integer from 1 to {agent_count}, got {count!r}."
        )
    return int(count)
