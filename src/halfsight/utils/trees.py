"""Operations on whole pytrees."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

Tree = TypeVar("Tree")


def tree_where(
    condition: Bool[Array, "*batch"], on_true: Tree, on_false: Tree, axis: int = 0
) -> Tree:
    """Select by `condition`, whose axes lead (`axis` 0) or trail (-1) in each leaf."""

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        ones = (1,) * (false_leaf.ndim - condition.ndim)
        shape = condition.shape + ones if axis == 0 else ones + condition.shape
        return jnp.where(condition.reshape(shape), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def tree_repeat(tree: Tree, count: int) -> Tree:
    """Stack `count` copies of `tree` along a new first axis."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), tree)


def tree_index(tree: Tree, index: int | slice) -> Tree:
    """Index or slice the first axis of every leaf."""
    return jax.tree.map(lambda x: x[index], tree)


def batch_apply(
    function: Callable[..., Any], shape: tuple[int, ...]
) -> Callable[..., Any]:
    """Map `function` over the leading axes `shape` of all its arguments.

    Merging the axes gives XLA plain matrix products, which beat nested `vmap`s.
    """

    def mapped(*arguments: Any) -> Any:
        outputs = jax.vmap(function)(*merge_batch_axes(arguments, shape))
        return split_batch_axes(outputs, shape)

    return mapped


def merge_batch_axes(tree: Tree, shape: tuple[int, ...]) -> Tree:
    """Reshape the leading axes `shape` of every leaf into one."""
    size = math.prod(shape)
    return jax.tree.map(lambda x: x.reshape(size, *x.shape[len(shape) :]), tree)


def split_batch_axes(tree: Tree, shape: tuple[int, ...]) -> Tree:
    """Invert `merge_batch_axes`."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)


def eval_shapes(init: Callable[[PRNGKeyArray], Tree]) -> Tree:
    """Return the shapes and dtypes of `init(key)`, without running it."""
    return jax.eval_shape(lambda: init(jax.random.key(0)))


def count_bytes(tree: Any) -> int:
    """Return the memory size of a pytree of arrays or of `ShapeDtypeStruct`s."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
