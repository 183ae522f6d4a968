"""A user's mixer with matrices whose field names do not end in `weight`."""

import equinox as eqx
import jax
import jax.numpy as jnp

import halfsight as hs


class Gated(hs.Mixer):
    cell: eqx.nn.GRUCell
    bias: eqx.nn.Linear

    def __init__(self, spec, key):
        cell_key, bias_key = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(spec.state_size, spec.agents, key=cell_key)
        self.bias = eqx.nn.Linear(spec.state_size, "scalar", key=bias_key)

    def __call__(self, q, context):
        weights = jax.nn.softplus(self.cell(context.state, jnp.ones_like(q)))
        return weights @ q + self.bias(context.state)
