"""Action heads: they map an actor's logits to actions, and actions to critic inputs."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray

from halfsight.core.actions import (
    masked_log_softmax,
    randomise_with_epsilon,
    select_greedy_actions,
)
from halfsight.core.types import Spec
from halfsight.networks.communication.routing import (
    compute_sender_probabilities,
    compute_slot_logits,
    one_hot_argmax,
)

Logits = Float[Array, "*batch agent output"]
ActionMask = Bool[Array, "*batch agent output"]
Actions = Num[Array, "..."]


class ExplorationNoise(NamedTuple):
    """The parameters of x ← decay · x + Bernoulli(probability) · Normal(0, std²).

    With a probability of 1 it is Ornstein-Uhlenbeck noise.
    """

    std: float | Array
    probability: float | Array
    decay: float | Array


class ActionHead(abc.ABC):
    """The parameterisation of an action space."""

    @abc.abstractmethod
    def compute_greedy_actions(self, logits: Logits, legal: ActionMask) -> Actions:
        """Return the deterministic actions, which are used at execution."""

    @abc.abstractmethod
    def sample_actions(
        self,
        logits: Logits,
        legal: ActionMask,
        noise_state: Logits,
        noise: ExplorationNoise,
        key: PRNGKeyArray,
    ) -> tuple[Actions, Logits]:
        """Return exploratory actions, and the `noise_state` for the next step."""

    @abc.abstractmethod
    def encode_actions(self, actions: Actions) -> Logits:
        """Return `actions` as a critic's input."""

    @abc.abstractmethod
    def relax_actions(
        self, logits: Logits, legal: ActionMask, gumbel_noise: Logits | None
    ) -> Logits:
        """Return encoded actions that are differentiable with respect to `logits`.

        Only `DiscreteHead` uses `gumbel_noise`.
        """


@dataclasses.dataclass(frozen=True)
class ContinuousHead(ActionHead):
    """A sigmoid scaled to the action bounds. Critics get actions in [-1, 1]."""

    bounds: tuple[Any, ...]
    """As in `Spec.bounds`. A dimension with equal bounds is encoded as a constant."""

    def compute_greedy_actions(self, logits: Logits, legal: ActionMask) -> Actions:
        return self._scale_to_bounds(jax.nn.sigmoid(logits))

    def sample_actions(
        self,
        logits: Logits,
        legal: ActionMask,
        noise_state: Logits,
        noise: ExplorationNoise,
        key: PRNGKeyArray,
    ) -> tuple[Actions, Logits]:
        mask_key, sample_key = jax.random.split(key)
        mask_shape = (*noise_state.shape[:-1], 1)
        mask = jax.random.bernoulli(mask_key, noise.probability, mask_shape)
        noise_sample = noise.std * jax.random.normal(sample_key, noise_state.shape)
        noise_state = noise.decay * noise_state + jnp.where(mask, noise_sample, 0.0)
        return self._scale_to_bounds(jax.nn.sigmoid(logits) + noise_state), noise_state

    def encode_actions(self, actions: Actions) -> Logits:
        low, high = self._get_bounds(actions.ndim)
        return 2 * (actions - low) / np.where(high > low, high - low, np.float32(1)) - 1

    def relax_actions(
        self, logits: Logits, legal: ActionMask, gumbel_noise: Logits | None
    ) -> Logits:
        low, high = self._get_bounds(logits.ndim)
        return (2 * (high > low)).astype(np.float32) * jax.nn.sigmoid(logits) - 1

    def _scale_to_bounds(self, fraction: Logits) -> Logits:
        low, high = self._get_bounds(fraction.ndim)
        return jnp.clip(low + fraction * (high - low), low, high)

    def _get_bounds(self, ndim: int) -> np.ndarray:
        """Return the lower and upper bounds, stacked, each with `ndim` axes."""
        box = np.moveaxis(np.array(self.bounds, np.float32), -1, 0)
        return box.reshape(2, *[1] * (ndim + 1 - box.ndim), *box.shape[1:])


@dataclasses.dataclass(frozen=True)
class DiscreteHead(ActionHead):
    """A categorical action. Critics only get exact one-hots, as in execution."""

    action_count: int

    def compute_greedy_actions(self, logits: Logits, legal: ActionMask) -> Actions:
        return select_greedy_actions(logits, legal)

    def sample_actions(
        self,
        logits: Logits,
        legal: ActionMask,
        noise_state: Logits,
        noise: ExplorationNoise,
        key: PRNGKeyArray,
    ) -> tuple[Actions, Logits]:
        noisy_logits = logits + jax.random.gumbel(key, logits.shape)
        return select_greedy_actions(noisy_logits, legal), noise_state

    def encode_actions(self, actions: Actions) -> Logits:
        return jax.nn.one_hot(actions, self.action_count)

    def relax_actions(
        self, logits: Logits, legal: ActionMask, gumbel_noise: Logits | None
    ) -> Logits:
        # Straight-through Gumbel-softmax.
        assert gumbel_noise is not None
        noisy_logits = logits + gumbel_noise
        probabilities = jnp.exp(masked_log_softmax(noisy_logits, legal))
        one_hot = self.encode_actions(select_greedy_actions(noisy_logits, legal))
        return one_hot + (probabilities - jax.lax.stop_gradient(probabilities))


@dataclasses.dataclass(frozen=True)
class SenderSelectionHead(ActionHead):
    """For each output (a receiver), selects the top `slots` legal agents as senders.

    The action is `slots` for the first sender selected, counts down for the following
    ones, and is 0 for the other agents. Exploration is epsilon-greedy.
    """

    epsilon: float | Array
    slots: int = 1

    def compute_greedy_actions(self, logits: Logits, legal: ActionMask) -> Actions:
        slot_logits = compute_slot_logits(logits, legal, self.slots)
        one_hots = [one_hot_argmax(logits) for logits in slot_logits]
        ranks = [(self.slots - slot) * one_hot for slot, one_hot in enumerate(one_hots)]
        return jnp.stack(ranks).sum(0)

    def sample_actions(
        self,
        logits: Logits,
        legal: ActionMask,
        noise_state: Logits,
        noise: ExplorationNoise,
        key: PRNGKeyArray,
    ) -> tuple[Actions, Logits]:
        logits = randomise_with_epsilon(logits.mT, jnp.asarray(self.epsilon), key).mT
        return self.compute_greedy_actions(logits, legal), noise_state

    def encode_actions(self, actions: Actions) -> Logits:
        return jnp.minimum(actions, 1)

    def relax_actions(
        self, logits: Logits, legal: ActionMask, gumbel_noise: Logits | None
    ) -> Logits:
        slot_logits = jnp.stack(compute_slot_logits(logits, legal, self.slots))
        return compute_sender_probabilities(slot_logits).sum(0)


def make_action_head(spec: Spec) -> ActionHead:
    """Return a `ContinuousHead` if `spec` has bounds, else a `DiscreteHead`."""
    if spec.bounds is None:
        return DiscreteHead(spec.actions)
    return ContinuousHead(spec.bounds)
