"""Host callbacks: calls from a compiled program to Python."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import PyTree


def make_host_callback(
    function: Callable[..., Any],
    result_shapes: PyTree[jax.ShapeDtypeStruct],
    *,
    pure: bool = False,
) -> Callable[..., Any]:
    """Return a traceable version of `function`.

    Args:
        function: Takes and returns pytrees of NumPy arrays.
        result_shapes: The shapes and dtypes of its result.
        pure: Whether it has no side effects. Only then is `vmap` supported, under
            which `function` gets arrays with additional leading axes.
    """

    def call_with_numpy(*arguments: Any) -> Any:
        return function(*jax.tree.map(np.asarray, arguments))

    def write_outputs(context: Any, outputs: Any, *arguments: Any) -> None:
        results = call_with_numpy(*arguments)
        jax.tree.map(lambda out, x: np.copyto(np.asarray(out), x), outputs, results)

    # `io_callback` and `pure_callback` copy a large argument on the CPU backend's
    # thread pool. With a device per core, every thread may be blocked in a callback,
    # which is a deadlock.
    if jax.default_backend() == "cpu":
        return buffer_callback(
            write_outputs,
            result_shapes,
            has_side_effect=not pure,
            vmap_method="broadcast_all" if pure else None,
        )
    if pure:
        return lambda *arguments: jax.pure_callback(
            call_with_numpy, result_shapes, *arguments, vmap_method="broadcast_all"
        )
    return lambda *arguments: io_callback(call_with_numpy, result_shapes, *arguments)
