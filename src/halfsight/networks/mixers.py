"""Mixers, which combine per-agent Q-values (utilities) into the joint value Q_tot.

Each satisfies the individual-global-max (IGM) condition: the agents' greedy actions
together maximise Q_tot.
"""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

from halfsight.core.types import Spec
from halfsight.networks.layers import Dense, Mlp

ChosenQValues = Float[Array, " agent"]


class MixerContext(NamedTuple):
    """A mixer's inputs besides the Q-values of the actions being evaluated."""

    state: Float[Array, "*batch state"]
    """The normalised global state."""
    obs: Float[Array, "*batch agent feature"]
    """The normalised observations."""
    actions: Int[Array, "*batch agent"]
    """The actions being evaluated."""
    best: Float[Array, "*batch agent"]
    """Each agent's maximum Q-value over its legal actions."""


class Mixer(eqx.Module):
    """The base class of mixers. Subclass it and pass `--method.mixer FILE.py:CLASS`.

    It is constructed as `CLASS(spec, key, **options)`, from the task's `Spec` and a
    random key. Its keyword arguments are the settings `method.mixer_options`, and each
    of its arrays is trained.
    """

    positional_parameters: ClassVar[tuple[str, ...]] = ("spec", "key")

    @abc.abstractmethod
    def __call__(
        self, q: ChosenQValues, context: MixerContext
    ) -> Float[Array, "*value"]:
        """Mix the agents' Q-values for one step of one environment.

        Agents act greedily on their individual Q-values, so the result should be
        non-decreasing in each element of `q`. `halfsight check` tests this.

        Args:
            q: Each agent's Q-value of its action in `context.actions`, [agent].
            context: The `state` [state], `obs` [agent, feature], `actions` [agent]
                and maximum legal Q-values `best` [agent] of the step.

        Returns:
            Q_tot as a scalar, or one value per agent, [agent].
        """


class IqlMixer(Mixer):
    """IQL (Tan, 1993): no mixing, so each Q_i is fitted to the team's return."""

    def __call__(self, q: ChosenQValues, context: MixerContext) -> ChosenQValues:
        return q


class VdnMixer(Mixer):
    """VDN: Q_tot = Σ_i q_i (Sunehag et al., 2018)."""

    def __call__(self, q: ChosenQValues, context: MixerContext) -> Scalar:
        return q.sum()


def _make_hypernetwork(*sizes: int, key: PRNGKeyArray) -> Mlp:
    # A constant state normalises to 0. With zero biases, the mixing weights and their
    # gradients would then stay at 0.
    return Mlp(*sizes, key=key, random_bias=True)


class MultiHeadMlp(eqx.Module):
    """`head_count` hypernetworks of the same `sizes`, applied to the same input."""

    mlps: Mlp

    def __init__(self, head_count: int, *sizes: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, head_count)
        self.mlps = jax.vmap(lambda key: _make_hypernetwork(*sizes, key=key))(keys)

    def __call__(self, x: Float[Array, " input"]) -> Float[Array, "head output"]:
        return jax.vmap(lambda mlp: mlp(x))(self.mlps)


class QmixMixer(Mixer):
    """QMIX: Q_tot = ELU(q |W₁(s)| + b₁(s)) · |w₂(s)| + b₂(s) (Rashid et al., 2018).

    Args:
        spec: The sizes of the task.
        width: The embedding size of the mixing network.
        hyper_width: The hidden size of the hypernetworks for W₁ and w₂.
        key: The random key for initialisation.
    """

    first_weights: Mlp
    first_bias: Dense
    second_weights: Mlp
    second_bias: Mlp

    def __init__(
        self, spec: Spec, width: int, hyper_width: int, *, key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, 4)
        hyper_sizes = (spec.state_size, hyper_width)
        self.first_weights = _make_hypernetwork(
            *hyper_sizes, spec.agents * width, key=keys[0]
        )
        self.first_bias = Dense(spec.state_size, width, key=keys[1])
        self.second_weights = _make_hypernetwork(*hyper_sizes, width, key=keys[2])
        self.second_bias = _make_hypernetwork(spec.state_size, width, 1, key=keys[3])

    def __call__(self, q: ChosenQValues, context: MixerContext) -> Scalar:
        state = context.state
        weights = jnp.abs(self.first_weights(state)).reshape(len(q), -1)
        hidden = jax.nn.elu((q[:, None] * weights).sum(0) + self.first_bias(state))
        value = (hidden * jnp.abs(self.second_weights(state))).sum()
        return value + self.second_bias(state)[0]


class QattenMixer(Mixer):
    """Qatten: Q_tot = c(s) + Σ_h |w_h(s)| Σ_i λ_hi q_i (Yang et al., 2020).

    λ_h is a softmax over agents, of a query from the state and a key from each agent.

    Args:
        spec: The sizes of the task.
        width: The size of the queries and keys.
        hyper_width: The hidden size of the networks for the queries and for w.
        head_count: The number of attention heads.
        key: The random key for initialisation.
    """

    queries: MultiHeadMlp
    keys: Dense
    head_weights: Mlp
    constant: Mlp

    def __init__(
        self,
        spec: Spec,
        width: int,
        hyper_width: int,
        head_count: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 4)
        hyper_sizes = (spec.state_size, hyper_width)
        self.queries = MultiHeadMlp(head_count, *hyper_sizes, width, key=keys[0])
        self.keys = Dense(spec.obs_size + spec.agents, head_count * width, key=keys[1])
        self.head_weights = _make_hypernetwork(*hyper_sizes, head_count, key=keys[2])
        self.constant = _make_hypernetwork(spec.state_size, width, 1, key=keys[3])

    def __call__(self, q: ChosenQValues, context: MixerContext) -> Scalar:
        state, queries = context.state, self.queries(context.state)
        agent_features = jnp.concatenate([context.obs, jnp.eye(len(q))], -1)
        keys = jax.vmap(self.keys)(agent_features).reshape(len(q), *queries.shape)
        logits = (keys * queries[None]).sum(-1) * queries.shape[1] ** -0.5
        head_values = (jax.nn.softmax(logits, 0) * q[:, None]).sum(0)
        value = (jnp.abs(self.head_weights(state)) * head_values).sum()
        return value + self.constant(state)[0]


class QplexMixer(Mixer):
    """QPLEX (Wang et al., 2021), with A_i = w_i (q_i - max Q_i) and λ_i(s, a) > 0:

    Q_tot = Σ_i (w_i q_i + b_i) + Σ_i (λ_i - 1) A_i

    The gradient of A_i is stopped, so only the first sum trains the agent networks.

    Args:
        spec: The sizes of the task.
        width: The hidden size of all hypernetworks.
        head_count: The number of attention heads that compute λ.
        layer_count: The number of layers in each head.
        key: The random key for initialisation.
    """

    weights: Mlp
    biases: Mlp
    head_weights: MultiHeadMlp
    agent_gates: MultiHeadMlp
    action_gates: MultiHeadMlp
    action_count: int = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        width: int,
        head_count: int,
        layer_count: int,
        *,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 5)
        state_size, agent_count = spec.state_size, spec.agents
        hidden_sizes = [width] * (layer_count - 1)
        self.weights = _make_hypernetwork(state_size, width, agent_count, key=keys[0])
        self.biases = _make_hypernetwork(state_size, width, agent_count, key=keys[1])
        self.head_weights = MultiHeadMlp(
            head_count, state_size, *hidden_sizes, 1, key=keys[2]
        )
        self.agent_gates = MultiHeadMlp(
            head_count, state_size, *hidden_sizes, agent_count, key=keys[3]
        )
        state_action_size = state_size + agent_count * spec.actions
        self.action_gates = MultiHeadMlp(
            head_count, state_action_size, *hidden_sizes, agent_count, key=keys[4]
        )
        self.action_count = spec.actions

    def __call__(self, q: ChosenQValues, context: MixerContext) -> Scalar:
        state = context.state
        weights = jnp.abs(self.weights(state)) + 1e-10
        advantages = jax.lax.stop_gradient(weights * (q - context.best))
        joint_one_hot = jax.nn.one_hot(context.actions, self.action_count).ravel()
        importance = (
            (jnp.abs(self.head_weights(state)) + 1e-10)
            * jax.nn.sigmoid(self.agent_gates(state))
            * jax.nn.sigmoid(self.action_gates(jnp.concatenate([state, joint_one_hot])))
        ).sum(0)
        return (weights * q + self.biases(state) + (importance - 1) * advantages).sum()
