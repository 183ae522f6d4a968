"""An agent network for observations that hold images or grids."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.grids import Grid, list_edges
from halfsight.core.types import Blocks, Spec
from halfsight.errors import UsageError
from halfsight.networks.convolution import Convolution, Window
from halfsight.networks.dense_agent import append_one_hots
from halfsight.networks.layers import Dense, Gru
from halfsight.networks.staged_agent import Features, StagedAgentNetwork, make_core

_MIN_LAYER_COUNT = 2
# An axis is downsampled by 4 from the first of these sizes, and by 2 from the second.
_STRIDE_4_SIZE, _STRIDE_2_SIZE = 48, 12


class GridEncoder(eqx.Module):
    """Convolutions with ReLU, until both axes are shorter than 12 cells.

    Args:
        grid: The position and the shape of its input in an observation.
        width: The agent network's hidden size. A layer has a quarter as many channels.
        key: The key for weight initialisation.
    """

    layers: tuple[Convolution, ...]
    grid: Grid = eqx.field(static=True)

    def __init__(self, grid: Grid, width: int, *, key: PRNGKeyArray) -> None:
        layers, (*sizes, channels) = [], (grid.height, grid.width, grid.channels)
        while len(layers) < _MIN_LAYER_COUNT or max(sizes) >= _STRIDE_2_SIZE:
            rows, columns = map(_select_window, sizes)
            layer_key = jax.random.fold_in(key, len(layers))
            layers.append(
                Convolution(rows, columns, channels, max(width // 4, 1), key=layer_key)
            )
            *sizes, channels = layers[-1].output_shape
        self.layers, self.grid = tuple(layers), grid

    @property
    def output_size(self) -> int:
        return math.prod(self.layers[-1].output_shape)

    def __call__(self, obs: Float[Array, " feature"]) -> Float[Array, " output"]:
        grid = self.grid
        x = obs[grid.start : grid.stop]
        if grid.channels_first:
            x = x.reshape(grid.channels, -1).T
        x = x.reshape(grid.height, grid.width, grid.channels)
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return x.ravel()


def _select_window(input_size: int) -> Window:
    if input_size >= _STRIDE_4_SIZE:
        return Window(input_size, 4, 4)
    stride = 2 if input_size >= _STRIDE_2_SIZE else 1
    return Window(input_size, min(input_size, 3), stride)


class ConvAgentNetwork(StagedAgentNetwork):
    """The dense network, with each of `spec.grids` replaced by convolutional features.

    Args:
        spec: The task's sizes.
        output_size: The size of the outputs.
        key: The key for weight initialisation.
        width: The hidden size.
        recurrent: If false, a dense layer replaces the GRU and the carry is empty.

    Raises:
        UsageError: If `spec.grids` is empty.
    """

    grid_encoders: tuple[GridEncoder, ...]
    encoder: Dense
    core: Gru | Dense
    head: Dense
    spec: Spec = eqx.field(static=True)

    @classmethod
    def get_shared_blocks(cls, spec: Spec) -> Blocks:
        blocks = []
        for grid in spec.grids:
            cell_count = grid.height * grid.width
            if grid.channels_first:
                starts = range(grid.start, grid.stop, cell_count)
                blocks += [(start, cell_count, 1) for start in starts]
            else:
                blocks.append((grid.start, cell_count, grid.channels))
        return tuple(blocks)

    def __init__(
        self,
        spec: Spec,
        output_size: int,
        key: PRNGKeyArray,
        *,
        width: int = 64,
        recurrent: bool = True,
    ) -> None:
        if not spec.grids:
            raise UsageError(
                "The conv network needs an image or a grid, but this task's Spec.grids "
                "is empty. An environment needs an observation of rank 2, or of rank 3 "
                "with a known channel axis (--task.grid-axes). Use the dense network "
                "for a vector."
            )
        encoder_key, core_key, head_key, *keys = jax.random.split(
            key, 3 + len(spec.grids)
        )
        self.grid_encoders = tuple(
            GridEncoder(grid, width, key=key)
            for grid, key in zip(spec.grids, keys, strict=True)
        )
        input_size = spec.obs_size + spec.actions + spec.agents
        input_size += sum(
            x.output_size - (x.grid.stop - x.grid.start) for x in self.grid_encoders
        )
        self.encoder = Dense(input_size, width, key=encoder_key)
        self.core = make_core(width, recurrent=recurrent, key=core_key)
        self.head = Dense(width, output_size, key=head_key)
        self.spec = spec

    def encode(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
    ) -> Features:
        segments = jnp.split(obs, list_edges([x.grid for x in self.grid_encoders]))
        segments[1::2] = [encode_grid(obs) for encode_grid in self.grid_encoders]
        inputs = jnp.concatenate(segments)
        return self.encoder(
            append_one_hots(self.spec, inputs, last_action, agent_index)
        )

    def decode(
        self, features: Features, obs: Float[Array, " feature"]
    ) -> Float[Array, " output"]:
        return self.head(features)
