"""Equinox's layers, mapped over agents as the library does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox import nn

AGENT_COUNT = 3


def call_layer(layer, x):
    return layer(x)


def attend_with_mask(layer, x):
    # A row whose first feature is negative attends to nothing.
    return layer(x, x, x, mask=(x[:, :1] > 0) & (x[:, 1] > -1))


def specify(layer_type, *arguments, shape, call=call_layer, **options):
    def create_layer(key=None):
        return layer_type(
            *arguments, **options, **({} if key is None else {"key": key})
        )

    return create_layer, shape, call


KEYED_LAYERS = {
    "linear": specify(nn.Linear, 4, "scalar", shape=(4,)),
    "mlp": specify(nn.MLP, 4, 2, 5, 2, shape=(4,)),
    "scanned_mlp": specify(nn.MLP, 4, 2, 5, 3, scan=True, shape=(4,)),
    "gru": specify(nn.GRUCell, 4, 4, shape=(2, 4), call=lambda cell, x: cell(*x)),
    "lstm": specify(
        nn.LSTMCell, 4, 4, shape=(3, 4), call=lambda cell, x: cell(x[0], (x[1], x[2]))
    ),
    "attention": specify(
        nn.MultiheadAttention, 2, 4, shape=(5, 4), call=attend_with_mask
    ),
    "conv1d": specify(nn.Conv1d, 2, 3, 3, 2, "SAME", shape=(2, 8)),
    "circular_conv1d": specify(
        nn.Conv1d, 2, 3, 3, padding=1, padding_mode="CIRCULAR", shape=(2, 6)
    ),
    "conv2d": specify(
        nn.Conv2d, 4, 6, (3, 2), (2, 1), ((2, 1), (0, 1)), (1, 2), 2, shape=(4, 7, 6)
    ),
    "conv3d": specify(nn.Conv3d, 1, 2, 2, shape=(1, 3, 4, 3)),
    "conv_transpose": specify(
        nn.ConvTranspose2d, 2, 3, 3, (2, 3), (1, 0), (1, 3), shape=(2, 4, 5)
    ),
}
UNKEYED_LAYERS = {
    "max_pool": specify(nn.MaxPool2d, 3, 2, 1, use_ceil=True, shape=(2, 6, 7)),
    "average_pool": specify(nn.AvgPool1d, 3, 2, 1, shape=(2, 7)),
    "adaptive_average_pool": specify(nn.AdaptiveAvgPool2d, (2, 3), shape=(2, 5, 7)),
    "adaptive_max_pool": specify(nn.AdaptiveMaxPool1d, 3, shape=(2, 7)),
    "layer_norm": specify(nn.LayerNorm, 6, shape=(6,)),
    "rms_norm": specify(nn.RMSNorm, 6, shape=(6,)),
    "group_norm": specify(nn.GroupNorm, 2, 4, shape=(4, 3)),
    "dropout": specify(nn.Dropout, 0.5, inference=True, shape=(6,)),
    "prelu": specify(nn.PReLU, shape=(6,)),
    "rotary_embedding": specify(nn.RotaryPositionalEmbedding, 4, shape=(3, 4)),
}


def sample_weights(create_layer, sample_normal, *, is_stacked):
    """Use NumPy, since compiling JAX's initialisers would take most of the time."""

    def sample_leaf(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jnp.asarray(sample_normal(*[AGENT_COUNT] * is_stacked, *leaf.shape) / 2)

    return jax.tree.map(sample_leaf, eqx.filter_eval_shape(create_layer))


def apply_to_agents(call, layer, x, *, is_stacked):
    in_axes = (eqx.if_array(0) if is_stacked else None, 0)
    return eqx.filter_vmap(call, in_axes=in_axes)(layer, x)


@pytest.mark.parametrize("name", KEYED_LAYERS | UNKEYED_LAYERS)
def test_layer_matches_jax_with_shared_and_stacked_weights(
    name, assert_matches_jax, sample_normal
):
    create_layer, shape, call = (KEYED_LAYERS | UNKEYED_LAYERS)[name]
    keys = [jax.random.key(0)] * (name in KEYED_LAYERS)
    layers = {
        is_stacked: sample_weights(
            lambda: create_layer(*keys), sample_normal, is_stacked=is_stacked
        )
        for is_stacked in (False, True)
    }
    assert_matches_jax(
        lambda x: [
            apply_to_agents(call, layer, x, is_stacked=is_stacked)
            for is_stacked, layer in layers.items()
        ],
        sample_normal(AGENT_COUNT, *shape),
    )


@pytest.mark.parametrize("is_stacked", [False, True])
def test_embedding_matches_jax_for_last_action_and_agent_index(
    is_stacked, assert_matches_jax, sample_normal
):
    layer = sample_weights(
        lambda: nn.Embedding(4, 5, key=jax.random.key(0)),
        sample_normal,
        is_stacked=is_stacked,
    )
    assert_matches_jax(
        lambda last_actions: [
            apply_to_agents(call_layer, layer, indices, is_stacked=is_stacked)
            for indices in (last_actions, jnp.arange(AGENT_COUNT))
        ],
        np.int32([-1, 0, 3]),
    )


def test_dot_product_attention_matches_jax(assert_matches_jax, sample_normal):
    def attend(query, key, mask):
        attention = jax.nn.dot_product_attention
        return (
            attention(query, key, key, mask=mask),
            attention(query, key[:, :1], key[:, :1], is_causal=True),
        )

    query, key = sample_normal(2, AGENT_COUNT, 5, 2, 4)
    mask = sample_normal(AGENT_COUNT, 2, 5, 5) > 0
    assert_matches_jax(jax.vmap(attend), query, key, mask)
