"""A feed-forward network for each agent, which reads only that agent's input."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.types import Spec
from halfsight.errors import UsageError
from halfsight.networks.layers import Dense, Mlp
from halfsight.networks.pooling import NO_POOLING, PoolingSizes, SetPooling
from halfsight.utils.trees import batch_apply


def check_weight_sharing(spec: Spec, *, shared: bool) -> None:
    """Raise `UsageError` if anonymous agents would have separate weights."""
    if spec.anonymous and not shared:
        raise UsageError(
            "method.share_weights is false, but this task's agents are anonymous "
            "and separate weights would identify them. Use --method.share-weights "
            "true."
        )


class AgentMlp(eqx.Module):
    """An MLP with two hidden layers for each agent.

    Args:
        spec: The task's sizes.
        input_size: The size of one agent's input.
        width: The size of each hidden layer.
        output_size: The size of one agent's output.
        shared: Whether all agents share one set of weights and get a one-hot agent ID.
        pooling_sizes: The sizes of the `SetPooling` applied to the input, if any.
        key: The key for weight initialisation.

    Raises:
        UsageError: If `spec.anonymous` is true and `shared` is false.
    """

    mlp: Mlp
    pooling: SetPooling | None
    shared: bool = eqx.field(static=True)
    anonymous: bool = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        input_size: int,
        width: int,
        output_size: int,
        *,
        shared: bool,
        pooling_sizes: PoolingSizes = NO_POOLING,
        key: PRNGKeyArray,
    ) -> None:
        check_weight_sharing(spec, shared=shared)

        def make_layers(key: PRNGKeyArray) -> tuple[Mlp, SetPooling | None]:
            size, pooling = input_size, None
            if pooling_sizes.width:
                pooling_key = jax.random.fold_in(key, 3)
                pooling = SetPooling(spec, input_size, pooling_sizes, key=pooling_key)
                size = pooling.output_size
            size += spec.agents * shared
            return Mlp(size, width, width, output_size, key=key), pooling

        if shared:
            self.mlp, self.pooling = make_layers(key)
        else:
            keys = jax.random.split(key, spec.agents)
            self.mlp, self.pooling = jax.vmap(make_layers)(keys)
        self.shared = shared
        self.anonymous = spec.anonymous

    @property
    def width(self) -> int:
        return self.mlp.layers[0].bias.shape[-1]

    @property
    def output_size(self) -> int:
        return self.mlp.layers[-1].bias.shape[-1]

    def __call__(
        self, *inputs: Float[Array, "*batch #agent _"]
    ) -> Float[Array, "*batch agent output"]:
        """Apply the network to the concatenation of `inputs` along the last axis.

        Any input but the first may have an agent axis of size 1, which is broadcast.
        """
        *batch, agent_count, _ = shape = inputs[0].shape
        if not self.shared:

            def apply_agent(mlp: Mlp, pooling: SetPooling | None, x: Array) -> Array:
                return batch_apply(mlp, tuple(batch))(pooling(x) if pooling else x)

            apply_agents = jax.vmap(apply_agent, in_axes=(0, 0, -2), out_axes=-2)
            return apply_agents(self.mlp, self.pooling, _concatenate_inputs(inputs))
        if self.pooling:
            inputs = (self.pooling(_concatenate_inputs(inputs)),)
        agent_ids = jnp.zeros(agent_count) if self.anonymous else jnp.eye(agent_count)
        agent_ids = jnp.broadcast_to(agent_ids, (*batch, agent_count, agent_count))
        hidden = _apply_first_layer(self.mlp.layers[0], [*inputs, agent_ids])
        return batch_apply(self.mlp.apply_remaining_layers, shape[:-1])(hidden)

    def compute_features(
        self, inputs: Float[Array, "*batch agent input"]
    ) -> Float[Array, "*batch agent width"]:
        """Return the activations of the last hidden layer."""
        trunk = eqx.tree_at(lambda x: x.mlp.layers, self, self.mlp.layers[:-1])
        return jax.nn.relu(trunk(inputs))


def _concatenate_inputs(inputs: tuple[Array, ...]) -> Array:
    batch_shape = inputs[0].shape[:-1]
    return jnp.concatenate(
        [jnp.broadcast_to(x, (*batch_shape, x.shape[-1])) for x in inputs], -1
    )


def _apply_first_layer(layer: Dense, inputs: list[Array]) -> Array:
    """Multiply the inputs that all agents share once, not once for each agent."""
    groups = itertools.groupby(inputs, key=lambda x: x.shape[-2])
    blocks = [jnp.concatenate(list(group), -1) for _, group in groups]
    block_ends = list(itertools.accumulate(block.shape[-1] for block in blocks))
    output = jnp.broadcast_to(layer.bias, (*inputs[0].shape[:-1], len(layer.bias)))
    weights = jnp.split(layer.weight, block_ends[:-1])
    for block, weight in zip(blocks, weights, strict=True):
        multiply = batch_apply(lambda x, weight=weight: x @ weight, block.shape[:-1])
        output += multiply(block)
    return output
