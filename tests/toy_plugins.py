"""Small plug-ins of every kind."""

import equinox as eqx
import jax
import jax.numpy as jnp

import halfsight as hs


class FeedForward(hs.AgentNetwork):
    """Its MLP has leaves that are not arrays, and one that is a new function."""

    mlp: eqx.nn.MLP
    head: hs.Dense

    def __init__(self, spec, output_size, key, *, size: int = 5):
        input_size = spec.obs_size + 1
        self.mlp = eqx.nn.MLP(input_size, size, 4, 1, lambda x: jnp.tanh(x), key=key)
        self.head = hs.Dense(size, output_size, key=key)

    def __call__(self, obs, last_action, agent_index, carry):
        features = self.mlp(jnp.append(obs, agent_index.astype(float)))
        return self.head(features), features, carry


class Recurrent(FeedForward):
    """Its carry is nested, is not zero initially, and has leaves of three dtypes."""

    def initial_carry(self):
        trace = jnp.full(self.mlp.in_size - 1, 0.1)
        return {"trace": trace, "counters": (3, jnp.array([True, False]))}

    def __call__(self, obs, last_action, agent_index, carry):
        count, flags = carry["counters"]
        trace = 0.5 * carry["trace"] + obs
        shift = (count + last_action).astype(float) / 9 + flags[0].astype(float)
        outputs, features, _ = super().__call__(trace + shift, 0, agent_index, None)
        return outputs, features, {"trace": trace, "counters": (count + 1, ~flags)}


class Broadcast(hs.Channel):
    encoder: hs.Dense

    def __init__(self, spec, key, size=2):
        self.encoder = hs.Dense(spec.obs_size, size, key=key)

    def __call__(self, obs, present, carry):
        total = jax.vmap(self.encoder)(obs).sum(0, keepdims=True)
        return jnp.tile(total, (len(obs), 1)), carry


class Delayed(Broadcast):
    agent_count: int = eqx.field(static=True)

    def __init__(self, spec, key):
        super().__init__(spec, key)
        self.agent_count = spec.agents

    def initial_carry(self):
        return jnp.ones((self.agent_count, 2))

    def __call__(self, obs, present, carry):
        return carry, super().__call__(obs, present, None)[0]


class PredictReward(hs.AuxiliaryLoss):
    head: hs.Dense

    def __init__(self, spec, feature_size, key):
        self.head = hs.Dense(feature_size, 1, key=key)

    def __call__(self, features, context):
        return (self.head(features.mean(0))[0] - context.reward) ** 2


class Weighted(hs.Mixer):
    weights: jax.Array
    bias: float

    def __init__(self, spec, key, *, bias=0.0):
        self.weights, self.bias = jnp.ones(spec.agents), bias

    def __call__(self, q, context):
        return jnp.abs(self.weights) @ q + self.bias
