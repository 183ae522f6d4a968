"""Checks that a user's task returns the shapes and dtypes that its spec declares."""

from typing import Any

import jax
import jax.numpy as jnp

from halfsight.core.task import Task
from halfsight.core.types import Outcome, Spec, View
from halfsight.errors import UsageError
from halfsight.utils.trees import eval_shapes


def validate_task(task: Any) -> Task:
    """Return `task`, or raise a `UsageError` that names its first invalid field."""
    if not isinstance(task, Task):
        raise UsageError(
            "A task is a name such as 'battle/3m', a halfsight.Task, or a function "
            f"that makes a new environment each time it is called, not {task!r}."
        )
    if not isinstance(getattr(task, "spec", None), Spec):
        raise UsageError(f"{type(task).__name__} needs a `spec`, a halfsight.Spec.")
    if task.origin is None and task.pure:
        _check_shapes(task)
    return task


def _check_shapes(task: Task) -> None:
    spec, name = task.spec, type(task).__name__
    env_state = eval_shapes(task.start)
    actions = jax.ShapeDtypeStruct((spec.agents,), jnp.int32)
    if spec.bounds is not None:
        actions = jax.ShapeDtypeStruct((spec.agents, spec.actions), jnp.float32)
    next_env_state, outcome = jax.eval_shape(
        task.advance, env_state, actions, eval_shapes(lambda k: k)
    )
    view = jax.eval_shape(task.observe, env_state)
    if not (isinstance(view, View) and isinstance(outcome, Outcome)):
        raise UsageError(
            f"{name}.observe must return a halfsight.View, and {name}.advance a state "
            "and a halfsight.Outcome."
        )
    expected = {
        "obs": f"float32 {(spec.agents, spec.obs_size)}",
        "state": f"float32 {(spec.state_size,)}",
        "legal": f"bool {(spec.agents, spec.actions)}",
        "alive": f"bool {(spec.agents,)}",
        "reward": "float32 ()",
        "terminated": "bool ()",
        "truncated": "bool ()",
    } | ({"won": "bool ()"} if task.can_win else {})
    fields = view._asdict() | outcome._asdict()
    for field, description in expected.items():
        if (actual := _describe_array(fields[field])) != description:
            raise UsageError(
                f"The `{field}` of {name} is {actual}, but must be {description}."
            )
    first, later = (
        jax.tree.map(_describe_array, state) for state in (env_state, next_env_state)
    )
    if jax.tree.leaves(first) != jax.tree.leaves(later):
        raise UsageError(
            f"{name}.advance must return a state like that of {name}.start, {first}, "
            f"not {later}."
        )


def _describe_array(shape: Any) -> str:
    return "missing" if shape is None else f"{shape.dtype} {shape.shape}"
