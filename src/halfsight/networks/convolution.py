"""Convolutional layers, each for one unbatched [height, width, channel] input.

They are written as matrix products: inside a loop, XLA's CPU backend takes 4 to 10
times as long over the gradient of `lax.conv_general_dilated`.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.networks.layers import Dense

# Up to this input size, one dense product is faster than extracting patches.
_MAX_DENSE_INPUT_SIZE = 512


class Window(NamedTuple):
    """The positions of a kernel along one axis of its input."""

    input_size: int
    kernel_size: int
    stride: int

    @property
    def output_size(self) -> int:
        """The number of positions that cover the input. The last may overhang it."""
        return math.ceil((self.input_size - self.kernel_size) / self.stride) + 1

    @property
    def overhang(self) -> int:
        return (self.output_size - 1) * self.stride + self.kernel_size - self.input_size

    def make_selection(self) -> Float[np.ndarray, "input kernel output"]:
        """Return 1 where a kernel offset at an output position reads an input index."""
        inputs, offsets, outputs = np.ogrid[
            : self.input_size, : self.kernel_size, : self.output_size
        ]
        return (inputs == offsets + self.stride * outputs).astype(np.float32)


class Convolution(eqx.Module):
    """A 2D cross-correlation, whose input is zero-padded only to fill the last window.

    Args:
        rows: The kernel's positions along the height.
        columns: Its positions along the width.
        input_channels: The number of input channels.
        output_channels: The number of output channels.
        key: The random key for initialisation.
    """

    kernel: Dense
    """Its input is a flattened [kernel height, kernel width, channel] patch."""
    rows: Window = eqx.field(static=True)
    columns: Window = eqx.field(static=True)

    def __init__(
        self,
        rows: Window,
        columns: Window,
        input_channels: int,
        output_channels: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        patch_size = rows.kernel_size * columns.kernel_size * input_channels
        self.kernel = Dense(patch_size, output_channels, key=key)
        self.rows, self.columns = rows, columns

    @property
    def output_shape(self) -> tuple[int, int, int]:
        channels = self.kernel.bias.shape[-1]
        return self.rows.output_size, self.columns.output_size, channels

    def __call__(
        self, x: Float[Array, "height width channel"]
    ) -> Float[Array, "output_height output_width output_channel"]:
        if x.size <= _MAX_DENSE_INPUT_SIZE:
            outputs = self._apply_as_dense(x)
        else:
            patches = _extract_patches(
                _extract_patches(x, self.columns, 1), self.rows, 0
            )
            outputs = jax.vmap(self.kernel)(patches.reshape(-1, patches.shape[-1]))
        return outputs.reshape(self.output_shape)

    def _apply_as_dense(
        self, x: Float[Array, "height width channel"]
    ) -> Float[Array, " output"]:
        """Multiply by the convolution's Toeplitz matrix, which a batch shares."""
        rows, columns = self.rows, self.columns
        weight = self.kernel.weight.reshape(
            rows.kernel_size, columns.kernel_size, x.shape[-1], -1
        )
        matrix = jnp.einsum(
            "hiu,wjv,ijco->hwcuvo",
            rows.make_selection(),
            columns.make_selection(),
            weight,
            precision="highest",
        )
        bias = jnp.tile(self.kernel.bias, rows.output_size * columns.output_size)
        return x.ravel() @ matrix.reshape(x.size, -1) + bias


def _extract_patches(
    x: Float[Array, "height width channel"], window: Window, axis: int
) -> Float[Array, "output_height output_width patch"]:
    """Concatenate the cells of each window along `axis` into the last axis."""
    x = jnp.pad(x, [(0, window.overhang * (index == axis)) for index in range(3)])
    span = (window.output_size - 1) * window.stride + 1
    return jnp.concatenate(
        [
            jax.lax.slice_in_dim(x, offset, offset + span, window.stride, axis)
            for offset in range(window.kernel_size)
        ],
        -1,
    )
