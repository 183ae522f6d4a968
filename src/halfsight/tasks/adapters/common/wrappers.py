"""Looks up an environment's optional members, from its outermost wrapper inwards."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

_INNER_ATTRIBUTES = ("env", "aec_env", "par_env", "_env", "unwrapped")
# Their `state` and `render` only call the next layer's, or raise NotImplementedError.
_FORWARDING_MODULES = {
    "gymnasium.core",
    "gymnasium.wrappers.common",
    "pettingzoo.utils.conversions",
    "pettingzoo.utils.env",
    "pettingzoo.utils.wrappers.base",
    "pettingzoo.utils.wrappers.base_parallel",
    "pettingzoo.utils.wrappers.order_enforcing",
}


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield `env`, then each environment that it wraps, outermost first."""
    visited = set()
    while env is not None:
        yield env
        visited.add(id(env))
        candidates = (getattr(env, name, None) for name in _INNER_ATTRIBUTES)
        env = next(
            (x for x in candidates if id(x) not in visited and hasattr(x, "step")), None
        )


def find_attribute(env: Any, name: str, default: Any = None) -> Any:
    """Return the attribute `name` of the outermost layer that has one."""
    layers = (layer for layer in iterate_layers(env) if hasattr(layer, name))
    return getattr(next(layers, None), name, default)


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
    """Return the outermost implementation of the method `name`, or None."""
    for layer in iterate_layers(env):
        method = getattr(layer, name, None)
        if callable(method) and _get_module_name(method) not in _FORWARDING_MODULES:
            return method
    return None


def find_instance(env: Any, module: str, class_name: str) -> Any:
    """Return the outermost layer of this class or a subclass, without importing it."""
    for layer in iterate_layers(env):
        classes = type(layer).__mro__
        if any((x.__module__, x.__name__) == (module, class_name) for x in classes):
            return layer
    return None


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` declares the parameter `name`."""
    return name in inspect.signature(function).parameters


def _get_module_name(definition: Any) -> str:
    return getattr(definition, "__module__", None) or ""
