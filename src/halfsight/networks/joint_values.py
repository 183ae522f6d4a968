"""Joint action-value networks with no monotonicity constraint, for training only."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

from halfsight.core.types import Spec
from halfsight.networks.layers import Dense, Mlp
from halfsight.networks.mixers import ChosenQValues, Mixer, MixerContext


class CentralMixer(Mixer):
    """Weighted QMIX's Q* = MLP(s, q_1, ..., q_n) + V(s) (Rashid et al., 2020).

    Args:
        spec: The sizes of the task.
        width: The hidden size of both networks.
        key: The random key for initialisation.
    """

    joint: Mlp
    state_value: Mlp

    def __init__(self, spec: Spec, width: int, *, key: PRNGKeyArray) -> None:
        joint_key, value_key = jax.random.split(key)
        input_size = spec.state_size + spec.agents
        self.joint = Mlp(input_size, width, width, width, 1, key=joint_key)
        self.state_value = Mlp(spec.state_size, width, 1, key=value_key)

    def __call__(self, q: ChosenQValues, context: MixerContext) -> Scalar:
        joint = self.joint(jnp.concatenate([context.state, q]))
        return (joint + self.state_value(context.state))[0]


class JointActionResidual(eqx.Module):
    """ELP-plus's w · ReLU(Σ_i (u(f_i) ⊙ e(a_i) + b(f_i))), for agent features f_i.

    One hidden layer can represent any function of the joint action. Its pre-activation
    is a sum over agents, so replacing one agent's action changes only one term.

    Args:
        spec: The sizes of the task.
        feature_size: The size of each f_i.
        width: The hidden size.
        key: The random key for initialisation.
    """

    elementwise_fields: ClassVar[tuple[str, ...]] = ("action_embeddings",)

    gains: Dense
    action_embeddings: Float[Array, "action width"]
    readout: Float[Array, " width"]

    def __init__(
        self, spec: Spec, feature_size: int, width: int, *, key: PRNGKeyArray
    ) -> None:
        gain_key, embedding_key = jax.random.split(key)
        self.gains = Dense(feature_size, 2 * width, key=gain_key)
        self.action_embeddings = jax.random.normal(embedding_key, (spec.actions, width))
        self.readout = jnp.zeros(width)

    def __call__(
        self, features: Float[Array, "agent feature"], actions: Int[Array, " agent"]
    ) -> Scalar:
        return jax.nn.relu(self._compute_terms(features, actions)[2]) @ self.readout

    def evaluate_counterfactuals(
        self, features: Float[Array, "agent feature"], actions: Int[Array, " agent"]
    ) -> Float[Array, "agent action"]:
        """Return the value of each action of each agent, with the others' fixed."""
        gains, action_terms, pre_activation = self._compute_terms(features, actions)
        alternative_terms = gains[:, None] * self.action_embeddings[None]
        hidden = jax.nn.relu(
            (pre_activation[None] - action_terms)[:, None] + alternative_terms
        )
        return (hidden * self.readout[None, None]).sum(-1)

    def _compute_terms(
        self, features: Array, actions: Array
    ) -> tuple[Array, Array, Array]:
        """Return u(f_i), u(f_i) ⊙ e(a_i), and the hidden pre-activation."""
        gains, biases = jnp.split(jax.vmap(self.gains)(features), 2, -1)
        one_hot = jax.nn.one_hot(actions, len(self.action_embeddings))
        action_terms = gains * (one_hot @ self.action_embeddings)
        return gains, action_terms, (action_terms + biases).sum(0)


class QtranJointQ(eqx.Module):
    """QTRAN's Q_jt = MLP(s, Σ_i MLP(h_i, a_i)), and its V(s) (Son et al., 2019).

    Args:
        spec: The sizes of the task.
        feature_size: The size of each agent's features h_i.
        width: The hidden size of the outer MLP and of V.
        key: The random key for initialisation.
    """

    encoder: Mlp
    joint: Mlp
    state_value: Mlp
    action_count: int = eqx.field(static=True)

    def __init__(
        self, spec: Spec, feature_size: int, width: int, *, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, 3)
        embedding_size = feature_size + spec.actions
        self.encoder = Mlp(embedding_size, embedding_size, embedding_size, key=keys[0])
        self.joint = Mlp(spec.state_size + embedding_size, width, width, 1, key=keys[1])
        self.state_value = Mlp(spec.state_size, width, width, 1, key=keys[2])
        self.action_count = spec.actions

    def __call__(
        self,
        features: Float[Array, "agent width"],
        actions: Int[Array, " agent"],
        state: Float[Array, " state"],
    ) -> Scalar:
        one_hot = jax.nn.one_hot(actions, self.action_count)
        agent_inputs = jnp.concatenate([features, one_hot], -1)
        embedding = jax.vmap(self.encoder)(agent_inputs).sum(0)
        return self.joint(jnp.concatenate([state, embedding]))[0]
