"""A channel on which only the k agents with the highest priority broadcast.

halfsight train maddpg spread/broadcast-fixed --method.channel examples/top_k.py:TopK
"""

import equinox as eqx
import jax
import jax.numpy as jnp

import halfsight as hs


class TopK(hs.Channel):
    """Each agent computes a priority from its observation, and the top k send theirs.

    Selection has no gradient, so the backward pass uses that of a softmax over the
    priorities: the straight-through estimator.

    Args:
        k: The number of agents that broadcast on each step.
        hidden_size: The hidden size of the network that computes priorities.
    """

    priority: hs.Mlp
    k: int = eqx.field(static=True)

    def __init__(
        self, spec: hs.Spec, key: jax.Array, *, k: int = 1, hidden_size: int = 32
    ) -> None:
        if not 1 <= k <= spec.agents:
            raise hs.UsageError(f"k must be from 1 to {spec.agents}, got {k}.")
        self.priority = hs.Mlp(spec.obs_size + spec.agents, hidden_size, 1, key=key)
        self.k = k

    def __call__(
        self, obs: jax.Array, present: jax.Array, carry: None
    ) -> tuple[jax.Array, None]:
        priorities = self.compute_priorities(obs, present)
        selection = jax.nn.one_hot(jax.lax.top_k(priorities, self.k)[1], len(obs))
        probabilities = jax.nn.softmax(priorities)[None]
        selection += probabilities - jax.lax.stop_gradient(probabilities)
        message = (selection @ obs).ravel()
        return jnp.tile(message[None], (len(obs), 1)), carry

    def get_senders(self, obs: jax.Array, present: jax.Array) -> jax.Array:
        senders = jax.lax.top_k(self.compute_priorities(obs, present), self.k)[1]
        return jnp.tile(senders[None], (len(obs), 1))

    def compute_priorities(self, obs: jax.Array, present: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([obs, jnp.eye(len(obs))], -1)
        return jnp.where(present, jax.vmap(self.priority)(inputs)[:, 0], -1e9)
