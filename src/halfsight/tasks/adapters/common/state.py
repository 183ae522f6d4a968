"""Reads an environment's global state. It loads without JAX."""

import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Num

from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.wrappers import find_method, iterate_layers


def read_optional_state(env: Any, name: str) -> Any:
    """Call the outermost method `name`, or return None if no layer implements it."""
    method = find_method(env, name)
    try:
        return None if method is None else method()
    except NotImplementedError:
        return None
    except (AttributeError, TypeError) as error:
        if _is_forwarding_error(error, env, name):
            return None
        raise


def _is_forwarding_error(error: Exception, env: Any, name: str) -> bool:
    """Return whether a wrapper called the method `name` of a layer that has none."""
    if isinstance(error, TypeError):
        members = [getattr(x, name) for x in iterate_layers(env) if hasattr(x, name)]
        return "not callable" in str(error) and not all(map(callable, members))
    # PettingZoo's default state() reads `metadata` to format its NotImplementedError.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_default = frame.f_globals.get("__name__") == "pettingzoo.utils.env"
    return is_default or getattr(error, "name", None) == name


def flatten_state(state: Any) -> Num[np.ndarray, " state"]:
    """Concatenate nested dicts and sequences of arrays into one vector.

    Raises:
        UsageError: If a value is not numeric.
    """
    if isinstance(state, Mapping):
        state = list(state.values())
    if isinstance(state, list | tuple) and not all(map(np.isscalar, state)):
        return np.concatenate([flatten_state(entry) for entry in state])
    values = np.ravel(state)
    if values.dtype.kind not in "biuf":
        raise UsageError(f"The state has a non-numeric {type(state).__name__}.")
    return values
