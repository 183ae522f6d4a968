"""Return estimators and loss functions, as pure functions of arrays."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Scalar

from halfsight.core.learner import Transitions
from halfsight.networks.distributions import Categorical


def compute_lambda_returns(
    reward: Float[Array, " time"],
    next_value: Float[Array, "time *value"],
    terminated: Bool[Array, " time"],
    truncated: Bool[Array, " time"],
    *,
    discount: float | Scalar,
    td_lambda: float | Scalar,
) -> Float[Array, "time *value"]:
    """Return the TD(λ) targets along one sequence of consecutive episodes.

    y_t = r_t + γ (1 - terminated_t) ((1 - λ) v_{t+1} + λ y_{t+1})

    Truncation is not termination: there, as on the last step, y_{t+1} is v_{t+1}.

    Args:
        reward: r_t.
        next_value: v_{t+1}, the value of the view that follows each transition.
        terminated: Whether the transition reached a terminal state.
        truncated: Whether it reached the episode limit.
        discount: γ.
        td_lambda: λ; 0 gives one-step targets.
    """

    def step_back(next_target: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, value, terminated, truncated = step
        blended = value + td_lambda * (next_target - value)
        bootstrap = jnp.where(truncated, value, blended)
        target = reward + discount * jnp.where(terminated, 0.0, bootstrap)
        return target, target

    steps = (reward, next_value, terminated, truncated)
    return jax.lax.scan(step_back, next_value[-1], steps, reverse=True)[1]


def compute_sequence_returns(
    transitions: Transitions,
    next_value: Float[Array, "time batch *value"],
    discount: float | Scalar,
    td_lambda: float | Scalar,
) -> Float[Array, "time batch *value"]:
    """Apply `compute_lambda_returns` to each sequence of a batch."""
    compute = partial(compute_lambda_returns, discount=discount, td_lambda=td_lambda)
    return jax.vmap(compute, in_axes=1, out_axes=1)(
        transitions.reward, next_value, transitions.terminated, transitions.truncated
    )


def compute_gae_returns(
    transitions: Transitions,
    value: Float[Array, "time batch agent"],
    final_value: Float[Array, "1 batch agent"],
    *,
    discount: float | Scalar,
    gae_lambda: float | Scalar,
) -> Float[Array, "time batch agent"]:
    """Return `value` plus its generalised advantage estimate (Schulman et al., 2016).

    GAE is A_t = Σ_k (γ λ)^k δ_{t+k}, with δ_t = r_t + γ v_{t+1} - v_t. The sum
    v_t + A_t equals the λ-return, so subtracting `value` gives the advantages.

    Args:
        transitions: The rewards and episode boundaries.
        value: v_t, the value of the view before each transition.
        final_value: The value of the view after the last transition.
        discount: γ.
        gae_lambda: λ.
    """
    next_value = jnp.concatenate([value[1:], final_value])
    return compute_sequence_returns(transitions, next_value, discount, gae_lambda)


def compute_clipped_surrogate(
    ratio: Float[Array, "*batch"],
    advantage: Float[Array, "*batch"],
    clip: float | Scalar,
) -> Float[Array, "*batch"]:
    """Return PPO's objective, min(ρ A, clip(ρ, 1 ± ε) A) (Schulman et al., 2017).

    Args:
        ratio: ρ, an action's probability divided by that under the behaviour policy.
        advantage: A.
        clip: ε.
    """
    clipped_ratio = jnp.clip(ratio, 1 - clip, 1 + clip)
    return jnp.minimum(ratio * advantage, clipped_ratio * advantage)


def compute_reverse_kl(
    logits: Float[Array, "*batch action"],
    teacher_q: Float[Array, "*batch action"],
    legal: Bool[Array, "*batch action"],
    *,
    temperature: float | Scalar,
) -> Float[Array, "*batch"]:
    """Return ELP's distillation loss, KL(softmax(logits) ‖ softmax(Q / T)).

    Over states that give an agent the same history, the minimiser of the reverse KL is
    the softmax of the mean of Q / T. That of the forward KL is the mean of the softmax.

    Args:
        logits: The student's logits.
        teacher_q: The teacher's Q-values, which receive no gradient.
        legal: The action mask, which applies to both distributions.
        temperature: T.
    """
    teacher_logits = jax.lax.stop_gradient(teacher_q) / temperature
    return Categorical().compute_kl(logits, teacher_logits, legal)


def compute_logit_regression_loss(
    logits: Float[Array, "*batch action"],
    teacher_q: Float[Array, "*batch action"],
    legal: Bool[Array, "*batch action"],
    *,
    temperature: float | Scalar,
) -> Float[Array, "*batch"]:
    """Return the variance, over the legal actions, of logits - Q / T.

    It has the minimiser of `compute_reverse_kl`, and the same arguments. The reverse
    KL's gradient on an action is proportional to the student's probability of it, and
    so vanishes where the student is confidently wrong. This gradient does not.
    """
    errors = logits - jax.lax.stop_gradient(teacher_q) / temperature
    weights = legal.astype(float) / jnp.maximum(
        legal.sum(-1, dtype=float, keepdims=True), 1
    )
    errors = jnp.where(legal, errors, 0.0)
    centred = errors - (weights * errors).sum(-1, keepdims=True)
    return (weights * centred**2).sum(-1)


def huber_loss(
    error: Float[Array, "*batch"], delta: float | Scalar
) -> Float[Array, "*batch"]:
    """Return twice the Huber loss: error² up to |error| = `delta`, and then linear.

    A `delta` of 0 gives the squared error everywhere.
    """
    magnitude = jnp.abs(error)
    clipped = jnp.where(delta > 0, jnp.minimum(magnitude, delta), magnitude)
    return clipped * (2 * magnitude - clipped)
