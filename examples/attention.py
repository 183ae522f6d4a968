"""An agent network that attends to the entities that its actions target.

halfsight train qmix battle/3m --method.network examples/attention.py:Attention
"""

import equinox as eqx
import jax
import jax.numpy as jnp

import halfsight as hs


class Attention(hs.AgentNetwork):
    """One query from the whole observation, a key for each entity, and then an LSTM.

    Args:
        hidden_size: The size of the embeddings and of the LSTM's state.
        heads: The number of attention heads, which must divide hidden_size.
    """

    query_encoder: eqx.nn.Linear
    action_embedding: eqx.nn.Embedding
    entity_encoder: eqx.nn.Linear
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    core: eqx.nn.LSTMCell
    head: eqx.nn.Linear
    entity_block: tuple[int, int, int] = eqx.field(static=True)

    def __init__(
        self,
        spec: hs.Spec,
        output_size: int,
        key: jax.Array,
        *,
        hidden_size: int = 32,
        heads: int = 2,
    ) -> None:
        # A block is (first feature, entity count, features per entity).
        blocks = [target[1:] for target in spec.targets] + list(spec.sets)
        if not blocks:
            raise hs.UsageError(
                "Attention needs a task with Spec.targets or Spec.sets."
            )
        self.entity_block = blocks[0]
        keys, size = jax.random.split(key, 6), hidden_size
        self.query_encoder = eqx.nn.Linear(spec.obs_size, size, key=keys[0])
        self.action_embedding = eqx.nn.Embedding(
            weight=0.1 * jax.random.normal(keys[1], (spec.actions + 1, size))
        )
        self.entity_encoder = eqx.nn.Linear(self.entity_block[2], size, key=keys[2])
        self.attention = eqx.nn.MultiheadAttention(heads, size, key=keys[3])
        self.norm = eqx.nn.LayerNorm(size)
        self.core = eqx.nn.LSTMCell(size, size, key=keys[4])
        self.head = eqx.nn.Linear(2 * size, output_size, key=keys[5])

    def initial_carry(self) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(self.core.hidden_size), jnp.zeros(self.core.hidden_size)

    def __call__(
        self,
        obs: jax.Array,
        last_action: jax.Array,
        agent_index: jax.Array,
        carry: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array, tuple[jax.Array, jax.Array]]:
        start, count, size = self.entity_block
        entities = obs[start : start + count * size].reshape(count, size)
        entities = jax.nn.relu(jax.vmap(self.entity_encoder)(entities))
        # last_action is -1 on an episode's first step.
        query = self.query_encoder(obs) + self.action_embedding(last_action + 1)
        summary = self.attention(query[None], entities, entities)[0]
        embedding = jax.nn.relu(self.norm(query + summary))
        carry = self.core(embedding, carry)
        features = jnp.concatenate([embedding, carry[0]])
        return self.head(features), features, carry
