"""Neural network layers, each for one unbatched input vector.

Weights are stored as [input, output], unlike Equinox's. Under `vmap`, XLA then
multiplies without a transpose, which makes a recurrent network take 25% less time.
"""

import itertools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


def norm_relu(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Apply layer normalisation, without a learned scale or offset, and then ReLU."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return jax.nn.relu(centred * jax.lax.rsqrt(variance + 1e-5))


class Dense(eqx.Module):
    """A linear layer, x W + b, with W drawn uniformly from ±1 / √input_size.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        key: The random key for initialisation.
        random_bias: Whether to initialise b like W, instead of to 0.
    """

    elementwise_fields: ClassVar[tuple[str, ...]] = ("bias",)
    """The fields that SOAP does not precondition."""

    weight: Float[Array, "input output"]
    bias: Float[Array, " output"]

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        key: PRNGKeyArray,
        random_bias: bool = False,
    ) -> None:
        bound = input_size**-0.5
        shape = (input_size, output_size)
        self.weight = jax.random.uniform(key, shape, float, -bound, bound)
        self.bias = jnp.zeros(output_size)
        if random_bias:
            key = jax.random.fold_in(key, 1)
            self.bias = jax.random.uniform(key, (output_size,), float, -bound, bound)

    def __call__(self, x: Float[Array, " input"]) -> Float[Array, " output"]:
        return x @ self.weight + self.bias


class Mlp(eqx.Module):
    """A multilayer perceptron with ReLU activations and a linear output.

    Args:
        *sizes: The input size, the hidden sizes and the output size.
        key: The random key for initialisation.
        random_bias: Whether to initialise the biases randomly, instead of to 0.
    """

    layers: tuple[Dense, ...]

    def __init__(
        self, *sizes: int, key: PRNGKeyArray, random_bias: bool = False
    ) -> None:
        self.layers = tuple(
            Dense(*shape, key=jax.random.fold_in(key, index), random_bias=random_bias)
            for index, shape in enumerate(itertools.pairwise(sizes))
        )

    def __call__(self, x: Float[Array, " input"]) -> Float[Array, " output"]:
        return self.apply_remaining_layers(self.layers[0](x))

    def apply_remaining_layers(
        self, x: Float[Array, " width"]
    ) -> Float[Array, " output"]:
        """Apply the remaining layers to `x`, the first layer's pre-activation."""
        for layer in self.layers[1:]:
            x = layer(jax.nn.relu(x))
        return x


class Gru(eqx.Module):
    """A GRU cell whose reset gate applies after the matrix product, as in PyTorch.

    Args:
        width: The size of both the input and the hidden state.
        key: The random key for initialisation.
    """

    from_input: Dense
    from_hidden: Dense

    def __init__(self, width: int, *, key: PRNGKeyArray) -> None:
        input_key, hidden_key = jax.random.split(key)
        self.from_input = Dense(width, 3 * width, key=input_key)
        self.from_hidden = Dense(width, 3 * width, key=hidden_key)

    def __call__(
        self, x: Float[Array, " width"], hidden: Float[Array, " width"]
    ) -> Float[Array, " width"]:
        return _apply_gates(self.from_input(x), self.from_hidden(hidden), hidden)


Gates = Float[Array, " gates"]
Hidden = Float[Array, " width"]


def _apply_gates_forward(
    from_input: Gates, from_hidden: Gates, hidden: Hidden
) -> tuple[Hidden, tuple[Hidden, ...]]:
    x_reset, x_update, x_candidate = jnp.split(from_input, 3)
    h_reset, h_update, h_candidate = jnp.split(from_hidden, 3)
    reset = jax.nn.sigmoid(x_reset + h_reset)
    update = jax.nn.sigmoid(x_update + h_update)
    candidate = jnp.tanh(x_candidate + reset * h_candidate)
    residuals = (reset, update, candidate, h_candidate, hidden)
    return candidate + update * (hidden - candidate), residuals


# Automatic differentiation saves twice as many residuals per step, and is slower.
@jax.custom_vjp
def _apply_gates(from_input: Gates, from_hidden: Gates, hidden: Hidden) -> Hidden:
    return _apply_gates_forward(from_input, from_hidden, hidden)[0]


def _apply_gates_backward(
    residuals: tuple[Hidden, ...], cotangent: Hidden
) -> tuple[Gates, Gates, Hidden]:
    reset, update, candidate, h_candidate, hidden = residuals
    grad_candidate = cotangent * (1 - update) * (1 - candidate**2)
    grad_reset = grad_candidate * h_candidate * reset * (1 - reset)
    grad_update = cotangent * (hidden - candidate) * update * (1 - update)
    return (
        jnp.concatenate([grad_reset, grad_update, grad_candidate]),
        jnp.concatenate([grad_reset, grad_update, grad_candidate * reset]),
        cotangent * update,
    )


_apply_gates.defvjp(_apply_gates_forward, _apply_gates_backward)
