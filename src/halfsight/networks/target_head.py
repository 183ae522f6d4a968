"""An output head for actions that select a target, such as attacks."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.networks.blocks import get_entities
from halfsight.networks.layers import Dense


class TargetHead(eqx.Module):
    """Computes query(features) · entity_j for the action that targets entity j.

    The query is shared by a block of entities, so a preference such as for low health
    generalises across them. A dense head has to learn it separately for each action.

    Args:
        spec: The task's sizes. `spec.targets` locates the entities in an observation.
        width: The size of the agent's features.
        key: The random key for initialisation.
        embedding_size: If positive, each entity is extended by an embedding of this
            size, and by a constant 1.

    Raises:
        UsageError: If `spec.targets` is empty.
    """

    query: Dense
    targets: tuple[tuple[int, int, int, int], ...] = eqx.field(static=True)
    action_count: int = eqx.field(static=True)

    def __init__(
        self, spec: Spec, width: int, *, key: PRNGKeyArray, embedding_size: int = 0
    ) -> None:
        if not spec.targets:
            raise UsageError(
                "method.aim is true, but this task's Spec.targets is empty. "
                "Use --method.aim false."
            )
        extra_size = embedding_size and embedding_size + 1
        query_size = sum(size + extra_size for *_, size in spec.targets)
        self.query = Dense(width, query_size, key=key)
        self.targets, self.action_count = spec.targets, spec.actions

    def __call__(
        self,
        features: Float[Array, " width"],
        obs: Float[Array, " feature"],
        embeddings: Sequence[Float[Array, "_entity embedding"]] = (),
    ) -> Float[Array, " action"]:
        """Return a term to add to each action's output; 0 if it has no target.

        With an `embedding_size`, `embeddings` has those of each block of targets.
        """
        query, outputs = self.query(features), jnp.zeros(self.action_count)
        for index, (first_action, start, count, size) in enumerate(self.targets):
            entities = get_entities(obs, (start, count, size))
            weights, query = jnp.split(query, [size])
            # For so few features, an unrolled sum is faster than a matrix product.
            products = sum(entities[:, k] * weights[k] for k in range(size))
            if embeddings:
                keys = embeddings[index]
                weights, query = jnp.split(query, [keys.shape[1] + 1])
                products += (keys * weights[None, :-1]).sum(1) + weights[-1]
            padding = jnp.zeros(self.action_count - first_action - count)
            outputs += jnp.concatenate([jnp.zeros(first_action), products, padding])
        return outputs
