"""SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each weight matrix's gradients.

Adam scales each weight by itself, so it is slow to find a signal that lies in the
difference of correlated inputs, such as a landmark's position minus the agent's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

_BETA_2 = 0.99
_PRECONDITION_FREQUENCY = 40
# A longer axis is not preconditioned: eigendecomposition has cubic cost.
_MAX_PRECONDITIONER_SIZE = 256


class Side(NamedTuple):
    """The covariance of a matrix's gradients along one axis, and its eigenvectors."""

    covariance: Float[Array, "*agent size size"]
    basis: Float[Array, "*agent size size"]

    @classmethod
    def init(cls, shape: tuple[int, ...]) -> "Side":
        """Zero covariance and the identity basis, in which SOAP's step is Adam's."""
        return cls(jnp.zeros(shape), jnp.broadcast_to(jnp.eye(shape[-1]), shape))


class SoapState(NamedTuple):
    adam: Any
    """Its moments are in the rotated coordinates."""
    sides: list[dict[int, Side]]
    """For each parameter in leaf order, by axis."""


def scale_by_soap() -> optax.GradientTransformation:
    adam = optax.scale_by_adam(b2=_BETA_2)

    def init(params: Any) -> SoapState:
        sides = list(_init_sides(params))
        return SoapState(adam.init(jax.tree.leaves(params)), sides)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, SoapState]:
        grads, treedef = jax.tree.flatten(updates)
        state = state._replace(
            sides=list(map(_accumulate_covariances, grads, state.sides))
        )
        state = _update_bases_if_due(state)
        bases = [{axis: side.basis for axis, side in s.items()} for s in state.sides]
        steps, adam_state = adam.update(list(map(_rotate, grads, bases)), state.adam)
        inverses = jax.tree.map(jnp.matrix_transpose, bases)
        directions = map(_rotate, jax.tree.leaves(steps), inverses)
        return treedef.unflatten(directions), state._replace(adam=adam_state)

    return optax.GradientTransformation(init, update)


def _init_sides(params: Any) -> Iterator[dict[int, Side]]:
    """Yield each leaf's sides. A leaf with two or more axes is a stack of matrices.

    A module exempts arrays by naming them in `elementwise_fields`: a bias, for one,
    has two axes once it is stacked over agents that share no weights.
    """

    def is_submodule(node: Any) -> bool:
        return node is not params and isinstance(node, eqx.Module)

    exempt = getattr(params, "elementwise_fields", ())
    for path, node in jax.tree.leaves_with_path(params, is_submodule):
        if is_submodule(node):
            yield from _init_sides(node)
        elif node.ndim < 2 or (exempt and path[0].name in exempt):
            yield {}
        else:
            yield {
                axis: Side.init((*node.shape[:-2], size, size))
                for axis, size in zip((-2, -1), node.shape[-2:], strict=True)
                if 1 < size <= _MAX_PRECONDITIONER_SIZE
            }


def _rotate(matrix: Array, bases: dict[int, Array]) -> Array:
    """The matrix's coordinates in the bases of its rows (-2) and columns (-1)."""
    for axis, basis in bases.items():
        matrix = basis.mT @ matrix if axis == -2 else matrix @ basis
    return matrix


def _accumulate_covariances(grad: Array, sides: dict[int, Side]) -> dict[int, Side]:
    def accumulate(axis: int, side: Side) -> Side:
        product = grad @ grad.mT if axis == -2 else grad.mT @ grad
        return side._replace(covariance=_BETA_2 * side.covariance + product)

    return {axis: accumulate(axis, side) for axis, side in sides.items()}


def _compute_eigenvectors(
    matrices: Float[Array, "*agent size size"],
) -> Float[Array, "*agent size size"]:
    if matrices.ndim == 2:
        return jnp.linalg.eigh(matrices)[1]
    # Given a stack, JAX's LAPACK call waits for the thread pool that it is running on.
    # With a device on each of the pool's threads, it deadlocks.
    return jax.lax.map(_compute_eigenvectors, matrices)


# Vectorised over a batch of seeds, `cond` would do the work whether due or not.
@jax.custom_batching.sequential_vmap
def _update_bases_if_due(state: SoapState) -> SoapState:
    is_due = state.adam.count % _PRECONDITION_FREQUENCY == 0
    return jax.lax.cond(is_due, _update_bases, lambda state: state, state)


def _update_bases(state: SoapState) -> SoapState:
    """Recompute the eigenvectors, and rotate Adam's moments into the new basis."""
    new_sides = [
        {
            axis: side._replace(basis=_compute_eigenvectors(side.covariance))
            for axis, side in sides.items()
        }
        for sides in state.sides
    ]
    basis_changes = [
        {axis: old[axis].basis.mT @ new[axis].basis for axis in old}
        for old, new in zip(state.sides, new_sides, strict=True)
    ]
    mu_rotated = list(map(_rotate, state.adam.mu, basis_changes))
    # Eigenvectors come in order of variance, so each keeps its index's second moment.
    # The floor bounds the step where momentum rotates into a low-variance direction.
    nu_floored = jax.tree.map(
        lambda nu, mu: jnp.maximum(nu, mu**2), state.adam.nu, mu_rotated
    )
    return SoapState(state.adam._replace(mu=mu_rotated, nu=nu_floored), new_sides)
