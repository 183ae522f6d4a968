"""Action selection under an action mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

NO_ACTION = -1
"""The previous action on an episode's first step. Its one-hot vector is all zeros."""


def select_greedy_actions(
    values: Float[Array, "*batch action"], legal: Bool[Array, "*batch action"]
) -> Int[Array, "*batch"]:
    return jnp.argmax(jnp.where(legal, values, -jnp.inf), axis=-1)


def sample_legal_actions(
    legal: Bool[Array, "*batch action"], key: PRNGKeyArray
) -> Int[Array, "*batch"]:
    return select_greedy_actions(jax.random.uniform(key, legal.shape), legal)


def sample_epsilon_greedy(
    values: Float[Array, "*batch action"],
    legal: Bool[Array, "*batch action"],
    epsilon: Scalar,
    key: PRNGKeyArray,
) -> Int[Array, "*batch"]:
    """Sample ε-greedy actions. Each agent explores independently."""
    return select_greedy_actions(randomise_with_epsilon(values, epsilon, key), legal)


def randomise_with_epsilon(
    values: Float[Array, "*batch action"], epsilon: Scalar, key: PRNGKeyArray
) -> Float[Array, "*batch action"]:
    """Replace each row of `values`, with probability `epsilon`, by uniform noise."""
    noise = jax.random.uniform(key, (*values.shape[:-1], 1 + values.shape[-1]))
    return jnp.where(noise[..., :1] < epsilon, noise[..., 1:], values)


def gather_action_values(
    values: Float[Array, "*batch action"], actions: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Return the entry of `values` at each of the `actions`."""
    # A masked sum, because the gradient of a gather is a slow scatter.
    mask = jax.nn.one_hot(actions, values.shape[-1], dtype=bool)
    return jnp.where(mask, values, 0.0).sum(-1)


def masked_log_softmax(
    logits: Float[Array, "*batch action"], legal: Bool[Array, "*batch action"]
) -> Float[Array, "*batch action"]:
    # A finite floor: -inf would make NaN gradients where nothing is legal.
    return jax.nn.log_softmax(jnp.where(legal, logits, -1e30))
