"""Action distributions for the policy-gradient methods.

Their methods take the network's outputs (`logits`, or a Gaussian's `mean`) and the
action mask `legal`, each [..., action], and reduce over the last axis.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray

from halfsight.core.actions import (
    gather_action_values,
    masked_log_softmax,
    select_greedy_actions,
)
from halfsight.core.types import Spec
from halfsight.networks.action_heads import make_action_head

Outputs = Float[Array, "*batch action"]
ActionMask = Bool[Array, "*batch action"]
Samples = Num[Array, "..."]
_LOG_SQRT_2PI = 0.5 * math.log(math.tau)


class Categorical(eqx.Module):
    """A categorical distribution: the softmax of the logits of the legal actions."""

    def sample(
        self, logits: Outputs, legal: ActionMask, key: PRNGKeyArray
    ) -> tuple[Samples, Samples]:
        """Return a sample and the action to execute, which are the same."""
        action = select_greedy_actions(
            logits + jax.random.gumbel(key, logits.shape), legal
        )
        return action, action

    def log_prob(
        self, logits: Outputs, legal: ActionMask, sample: Samples
    ) -> Float[Array, "*batch"]:
        return gather_action_values(masked_log_softmax(logits, legal), sample)

    def entropy(self, logits: Outputs, legal: ActionMask) -> Float[Array, "*batch"]:
        log_probs = masked_log_softmax(logits, legal)
        return -jnp.where(legal, jnp.exp(log_probs) * log_probs, 0.0).sum(-1)

    def compute_kl(
        self, logits: Outputs, other_logits: Outputs, legal: ActionMask
    ) -> Float[Array, "*batch"]:
        """Return KL(softmax(logits) ‖ softmax(other_logits)) over legal actions."""
        log_probs = masked_log_softmax(logits, legal)
        other_log_probs = masked_log_softmax(other_logits, legal)
        terms = jnp.exp(log_probs) * (log_probs - other_log_probs)
        return jnp.where(legal, terms, 0.0).sum(-1)


class Gaussian(eqx.Module):
    """A diagonal Gaussian with a learned, input-independent standard deviation.

    Samples are squashed into the task's bounds. That is treated as part of the
    environment, so `log_prob` and `entropy` have no Jacobian term.
    """

    log_std: Float[Array, " action"]
    spec: Spec = eqx.field(static=True)

    def sample(
        self, mean: Outputs, legal: ActionMask, key: PRNGKeyArray
    ) -> tuple[Samples, Samples]:
        """Return a sample, and the action to execute: the sample after squashing."""
        noise = jax.random.normal(key, mean.shape)
        sample = mean + jnp.exp(self._broadcast_log_std(mean)) * noise
        return sample, make_action_head(self.spec).compute_greedy_actions(sample, legal)

    def log_prob(
        self, mean: Outputs, legal: ActionMask, sample: Samples
    ) -> Float[Array, "*batch"]:
        log_std = self._broadcast_log_std(mean)
        z_score = (sample - mean) * jnp.exp(-log_std)
        return -(z_score**2 / 2 + log_std + _LOG_SQRT_2PI).sum(-1)

    def entropy(self, mean: Outputs, legal: ActionMask) -> Float[Array, "*batch"]:
        return (self._broadcast_log_std(mean) + _LOG_SQRT_2PI + 0.5).sum(-1)

    def compute_kl(
        self, mean: Outputs, other_mean: Outputs, legal: ActionMask
    ) -> Float[Array, "*batch"]:
        """Return the KL divergence between Gaussians with these two means.

        `log_std` gets no gradient, or a KL penalty could be lowered by raising it.
        """
        log_std = jax.lax.stop_gradient(self._broadcast_log_std(mean))
        return (((mean - other_mean) * jnp.exp(-log_std)) ** 2 / 2).sum(-1)

    def _broadcast_log_std(self, mean: Outputs) -> Outputs:
        return jnp.broadcast_to(self.log_std, mean.shape)


Distribution = Categorical | Gaussian


def make_distribution(spec: Spec) -> Distribution:
    """Return a `Categorical`, or a `Gaussian` of unit std if `spec` has bounds."""
    if spec.bounds is None:
        return Categorical()
    return Gaussian(jnp.zeros(spec.actions), spec)
