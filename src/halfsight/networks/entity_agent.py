"""An agent network that is invariant to the order and the number of entities."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from halfsight.core.types import Blocks, Spec
from halfsight.errors import UsageError
from halfsight.networks.blocks import get_entities, split_blocks
from halfsight.networks.layers import Dense, Gru
from halfsight.networks.staged_agent import Features, StagedAgentNetwork, make_core
from halfsight.networks.target_head import TargetHead

_WIDTH_PER_EMBEDDING_UNIT = 4


class EntityAgentNetwork(StagedAgentNetwork):
    """HPN, the hyper policy network (Hao et al., 2023), on the entities of `spec.sets`.

    The input layer adds Σ_j x_j W(x_j) / √n for each set, where the hypernetwork W has
    one hidden layer g. That is linear in Σ_j x_j ⊗ g(x_j), which is computed instead,
    so that no matrix is made for each entity. An absent entity is zeros, and adds
    nothing. The output for the action that targets entity j is q · [x_j, g(x_j), 1],
    where q is linear in the features.

    No parameter depends on the number of agents or entities, so there is no agent ID,
    and the previous action does not identify its target.

    Args:
        spec: The task's sizes.
        output_size: The size of the outputs. Unless it is the number of discrete
            actions, the outputs are invariant too.
        key: The key for weight initialisation.
        width: The hidden size. That of g is a quarter of it.
        recurrent: If false, a dense layer replaces the GRU and the carry is empty.

    Raises:
        UsageError: If `spec.sets` is empty, or lacks a block of `spec.targets`.
    """

    entity_encoders: tuple[Dense, ...]
    encoder: Dense
    core: Gru | Dense
    head: Dense | None
    """None if every action has a target."""
    target_head: TargetHead | None
    spec: Spec = eqx.field(static=True)
    # `Spec` equality ignores `sets`, so a static spec would not key the jit cache.
    sets: Blocks = eqx.field(static=True)

    @classmethod
    def get_shared_blocks(cls, spec: Spec) -> Blocks:
        return spec.sets

    def __init__(
        self,
        spec: Spec,
        output_size: int,
        key: PRNGKeyArray,
        *,
        width: int = 64,
        recurrent: bool = True,
    ) -> None:
        _check_entities(spec)
        self.spec, self.sets = spec, spec.sets
        keys = iter(jax.random.split(key, 4 + len(spec.sets)))
        embedding_size = max(width // _WIDTH_PER_EMBEDDING_UNIT, 1)
        self.entity_encoders = tuple(
            Dense(size, embedding_size, key=next(keys), random_bias=True)
            for _, _, size in spec.sets
        )
        input_size = spec.obs_size + sum(
            size * (embedding_size - count) for _, count, size in spec.sets
        )
        untargeted_count = len(_list_untargeted_actions(spec))
        self.encoder = Dense(input_size + untargeted_count + 1, width, key=next(keys))
        self.core = make_core(width, recurrent=recurrent, key=next(keys))
        self.target_head, head_size = None, output_size
        if spec.targets and spec.bounds is None and output_size == spec.actions:
            self.target_head = TargetHead(
                spec, width, key=next(keys), embedding_size=embedding_size
            )
            head_size = untargeted_count
        self.head = Dense(width, head_size, key=next(keys)) if head_size else None

    def encode(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
    ) -> Features:
        inputs, _ = split_blocks(obs, self.sets)
        for index, block in enumerate(self.sets):
            entities = get_entities(obs, block)
            products = entities[:, :, None] * self._embed_set(obs, index)[:, None]
            inputs.append(products.sum(0).ravel() * (0.5 * len(entities) ** -0.5))
        is_action = last_action[None] == _list_untargeted_actions(self.spec)
        had_target = (last_action >= 0) & ~is_action.any()
        inputs.append(jnp.append(is_action, had_target).astype(float))
        return self.encoder(jnp.concatenate(inputs))

    def decode(
        self, features: Features, obs: Float[Array, " feature"]
    ) -> Float[Array, " output"]:
        outputs = features[:0] if self.head is None else self.head(features)
        if self.target_head is None:
            return outputs
        embeddings = [
            self._embed_set(obs, _find_set(self.sets, block))[: block[2]]
            for block in self.target_head.targets
        ]
        outputs = _scatter(outputs, _list_untargeted_actions(self.spec), self.spec)
        return outputs + self.target_head(features, obs, embeddings)

    def _embed_set(
        self, obs: Float[Array, " feature"], index: int
    ) -> Float[Array, "entity embedding"]:
        entities = get_entities(obs, self.sets[index])
        return jax.nn.relu(jax.vmap(self.entity_encoders[index])(entities))


def _list_untargeted_actions(spec: Spec) -> Int[np.ndarray, " untargeted"]:
    has_target = np.zeros(spec.actions, bool)
    for first_action, _, entity_count, _ in spec.targets:
        has_target[first_action : first_action + entity_count] = True
    return np.flatnonzero(~has_target).astype(np.int32)


def _scatter(
    values: Float[Array, " untargeted"],
    actions: Int[np.ndarray, " untargeted"],
    spec: Spec,
) -> Float[Array, " action"]:
    """Return `values` at `actions`, and zeros elsewhere, faster than XLA's scatter."""
    gaps = np.diff([-1, *actions, spec.actions]) - 1
    indices = np.flatnonzero(gaps)
    first_segment, *segments = jnp.split(values, indices)
    parts = [first_segment]
    for index, segment in zip(indices, segments, strict=True):
        parts += [jnp.zeros(gaps[index]), segment]
    return jnp.concatenate(parts)


def _find_set(sets: Blocks, target_block: tuple[int, int, int, int]) -> int:
    """Return the index of the set that begins with the entities of `target_block`."""
    _, start, entity_count, size = target_block
    for index, (set_start, set_count, set_size) in enumerate(sets):
        if (set_start, set_size) == (start, size) and entity_count <= set_count:
            return index
    raise UsageError(
        f"The entity network needs each block of Spec.targets to begin a set, but no "
        f"set in {sets} begins with {entity_count} entities of {size} features at "
        f"index {start}."
    )


def _check_entities(spec: Spec) -> None:
    if not spec.sets:
        raise UsageError(
            "The entity network needs entities, but this task's Spec.sets is empty. "
            "Declare them, or use the dense network."
        )
    for block in spec.targets:
        _find_set(spec.sets, block)
