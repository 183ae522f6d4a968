"""Converts optimiser state to and from a form that is keyed by parameter name.

In memory, Adam's moments are one flat vector and SOAP's state is lists in leaf order.
Stored like that, they would silently follow any reordering of a network's fields.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from halfsight.methods.optimisers.optimiser import TrainState
from halfsight.storage.tensors import flatten_by_key

Tree = TypeVar("Tree")


def key_by_parameter(tree: Tree) -> Tree:
    """Return `tree` with each optimiser's per-parameter state as dictionaries."""

    def convert(state: TrainState[Any]) -> Any:
        parameters = flatten_by_key(state.online)
        return jax.tree.map(
            lambda node: split_by_parameter(node, parameters, state.updates.ndim),
            state.opt_state,
            is_leaf=lambda node: isinstance(node, list),
        )

    return _replace_opt_states(convert, tree)


def restore_parameter_order(tree: Tree, shapes: Tree) -> Tree:
    """Invert `key_by_parameter`, given the `shapes` of the original pytree."""

    def convert(state: TrainState[Any], expected: TrainState[Any]) -> Any:
        keys = list(flatten_by_key(state.online))

        def join(expected_node: Any, node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            parts = [node[key] for key in keys]
            if isinstance(expected_node, list):
                return parts
            stack_shape = expected.updates.shape
            return np.concatenate([x.reshape(*stack_shape, -1) for x in parts], -1)

        return jax.tree.map(
            join,
            expected.opt_state,
            state.opt_state,
            is_leaf=lambda node: isinstance(node, list),
        )

    return _replace_opt_states(convert, tree, shapes)


def split_by_parameter(
    node: Any, parameters: Mapping[str, Any], stack_ndim: int = 0
) -> Any:
    """Split a list or flat vector in the order of `parameters`. Scalars are kept.

    `stack_ndim` counts the leading axes along which training states are stacked.
    """
    if isinstance(node, list):
        return dict(zip(parameters, node, strict=True))
    if node.ndim == stack_ndim:
        return node
    parts, start = {}, 0
    for key, parameter in parameters.items():
        end = start + math.prod(parameter.shape[stack_ndim:])
        parts[key], start = node[..., start:end].reshape(parameter.shape), end
    return parts


def _replace_opt_states(convert: Callable[..., Any], tree: Any, *others: Any) -> Any:
    def replace(node: Any, *other_nodes: Any) -> Any:
        if not isinstance(node, TrainState):
            return node
        return eqx.tree_at(lambda x: x.opt_state, node, convert(node, *other_nodes))

    return jax.tree.map(
        replace, tree, *others, is_leaf=lambda node: isinstance(node, TrainState)
    )
