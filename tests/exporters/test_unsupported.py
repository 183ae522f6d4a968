"""Operations that have no translation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from halfsight.errors import UsageError
from halfsight.exporters.translator import trace_graph

X = np.float32([1, 2, 3])
CASES = {
    "`lgamma` has no": lambda x: lax.lgamma(x) + 1,
    "`erf_inv` has no": lambda x: lax.scan(lambda c, y: (c, lax.erf_inv(y)), 0, x)[1],
    "`digamma` has no": lambda x: lax.cond(x[0] > 0, lambda y: lax.digamma(y), abs, x),
    "with the type complex64": lambda x: jnp.abs(x.astype(jnp.complex64)),
    "`while` with a variable": lambda x: lax.while_loop(jnp.any, jnp.zeros_like, x),
    "`scatter` with a function": lambda x: x.at[0].apply(jnp.sin),
    "`pure_callback` has no": lambda x: jax.pure_callback(np.sin, X, x),
    "`random_seed` has no": lambda x: jax.random.normal(jax.random.key(x.argmax())),
    "`random_fold_in` has no": lambda x: jax.random.bits(fold_in(x.argmax())),
}


def fold_in(number):
    return jax.random.fold_in(jax.random.key(0), number)


def get_error(function):
    with pytest.raises(UsageError) as error:
        trace_graph(function, {"x": X}, ["y"])
    return str(error.value)


@pytest.mark.parametrize("expected", CASES)
def test_error_names_the_operation_and_the_file(expected):
    message = get_error(CASES[expected])
    assert expected in message
    assert f"It is called at {__file__}:" in message


def test_error_quotes_the_line_that_the_output_depends_on():
    cached = jax.jit(lax.lgamma)

    def function(x):
        cached(x)
        return eqx.nn.Lambda(cached)(x)

    line = function.__code__.co_firstlineno + 2
    assert f"py:{line}: return eqx.nn.Lambda(cached)(x)\n" in get_error(function)


def test_error_has_no_line_if_only_libraries_call_the_operation():
    assert "called at" not in get_error(lax.lgamma)


def test_unused_operations_and_debug_prints_are_dropped(assert_matches_jax):
    def function(x):
        jax.debug.print("{}", x)
        outputs, _features = jax.jit(lambda y: (y + 1, lax.lgamma(y)))(x)
        return outputs

    assert_matches_jax(function, X)
