"""Adapts a user's Equinox module to code that trains every leaf of a pytree."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from halfsight.core.types import Carry
from halfsight.errors import UsageError
from halfsight.utils.plugin_errors import attribute_errors, check_arrays, check_tuple
from halfsight.utils.plugins import PluginFactory


@dataclasses.dataclass(frozen=True)
class _Structure:
    """All of a module but its arrays. It is compared by how it was constructed.

    A constructor may create functions, which would make equal modules compare unequal.
    """

    factory: PluginFactory
    arguments: Hashable
    names: tuple[str, ...]
    treedef: Any = dataclasses.field(compare=False)
    static_module: Any = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_with_keys_class
class PluginModule:
    """A plug-in as a pytree whose leaves are its parameters, keyed by field path.

    Leaves that are not arrays, such as an MLP's activation, are held as static data.
    """

    def __init__(self, structure: _Structure, parameters: Iterable[Any]) -> None:
        self._structure = structure
        self.parameters = dict(zip(structure.names, parameters, strict=True))

    @classmethod
    def create(
        cls, factory: PluginFactory, *arguments: Hashable, key: PRNGKeyArray
    ) -> "PluginModule":
        """Construct `CLASS(*arguments, key, **options)`.

        Raises:
            UsageError: If the constructor fails, or an array is not float32.
        """
        with attribute_errors(f"{factory.class_name}.__init__"):
            module = factory(*arguments, key)
        arrays, static_module = eqx.partition(module, eqx.is_array)
        paths_and_leaves, treedef = jax.tree.flatten_with_path(arrays)
        parameters = {
            jax.tree_util.keystr(path, simple=True, separator="."): jnp.asarray(leaf)
            for path, leaf in paths_and_leaves
        }
        for name, leaf in parameters.items():
            if leaf.dtype != jnp.float32:
                raise UsageError(
                    f"{factory.class_name}.{name} has the dtype {leaf.dtype}, but "
                    "each array in a plug-in is trained and must be float32. Store a "
                    "constant as a tuple, or compute it in __call__."
                )
        structure = _Structure(
            factory, arguments, tuple(parameters), treedef, static_module
        )
        # The cast removes weak types, which an optimiser step would change.
        return cls(structure, (x.astype(jnp.float32) for x in parameters.values()))

    @property
    def factory(self) -> PluginFactory:
        return self._structure.factory

    @property
    def module(self) -> Any:
        """The user's object."""
        arrays = self._structure.treedef.unflatten(self.parameters.values())
        return eqx.combine(arrays, self._structure.static_module)

    def format_method(self, name: str = "__call__") -> str:
        return f"{self.factory.class_name}.{name}"

    def __call__(self, *arguments: Any) -> Any:
        with attribute_errors(self.format_method()):
            return self.module(*arguments)

    def call_with_carry(
        self, result_names: tuple[str, ...], *arguments: Any
    ) -> tuple[Any, ...]:
        """Call a module whose last argument and result are a carry, and check it."""
        results = self(*arguments)
        check_tuple(self.format_method(), results, *result_names, "carry")
        carry = _to_arrays(results[-1])
        check_arrays(self.format_method(), "carry", carry, arguments[-1])
        return *results[:-1], carry

    def make_initial_carry(self) -> Carry:
        """Return the module's `initial_carry()`, which cannot read its parameters."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self)
        name = self.format_method("initial_carry")
        with attribute_errors(f"{name}, which cannot depend on parameter values,"):
            return _to_arrays(shapes.module.initial_carry())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Structure]:
        children = [
            (jax.tree_util.GetAttrKey(k), x) for k, x in self.parameters.items()
        ]
        return children, self._structure

    @classmethod
    def tree_unflatten(
        cls, structure: _Structure, parameters: Iterable[Any]
    ) -> "PluginModule":
        return cls(structure, parameters)


def _to_arrays(tree: Any) -> Any:
    """Convert each leaf, such as a Python number, to an array with a strong dtype."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def make_float_shape(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
