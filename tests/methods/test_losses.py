import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from toys import KEY, bool_array

from halfsight.core.actions import (
    gather_action_values,
    sample_epsilon_greedy,
    select_greedy_actions,
)
from halfsight.methods.losses import (
    compute_lambda_returns,
    compute_logit_regression_loss,
    compute_reverse_kl,
    huber_loss,
)


def compute_returns(reward, value, terminated, truncated, td_lambda=0.0):
    return compute_lambda_returns(
        jnp.array(reward, float),
        jnp.array(value, float),
        bool_array(*terminated),
        bool_array(*truncated),
        discount=0.9,
        td_lambda=td_lambda,
    )


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)]
)
def test_truncation_bootstraps_and_termination_does_not(
    terminated, truncated, expected
):
    # 1 + 0.9 * 10, or 1 alone.
    returns = compute_returns([1], [10], [terminated], [truncated])
    assert returns[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terminated", "truncated", "td_lambda", "expected"),
    [
        # 3; 2 + 0.9 (10 + 1.5) = 12.35; 1 + 0.9 (5 + 6.175) = 11.0575.
        ((0, 0, 1), (0, 0, 0), 0.5, (11.0575, 12.35, 3)),
        # 3 + 27 = 30; 2 + 0.9 (10 + 15) = 24.5; 1 + 0.9 (5 + 12.25) = 16.525.
        ((0, 0, 0), (0, 0, 1), 0.5, (16.525, 24.5, 30)),
        ((0, 0, 0), (0, 0, 0), 0.0, (10, 20, 30)),
        # Returns do not propagate across a truncation or a termination.
        ((0, 1, 0), (1, 0, 0), 1.0, (10, 2, 30)),
    ],
)
def test_td_lambda_returns_match_hand_computed_values(
    terminated, truncated, td_lambda, expected
):
    actual = compute_returns([1, 2, 3], [10, 20, 30], terminated, truncated, td_lambda)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("online", "target", "legal", "expected"),
    [
        ((1, 100, 3), (1, 100, 3), (1, 0, 1), 3),
        ((-5, -2, -7), (-5, -2, -7), (1, 0, 1), -5),
        ((1, 5, 3), (4, 2, 9), (1, 1, 1), 2),
        ((1, 5, 3), (4, 2, 9), (1, 0, 1), 9),
    ],
)
def test_double_q_evaluates_online_legal_argmax_with_target_values(
    online, target, legal, expected
):
    online, target = jnp.array(online, float), jnp.array(target, float)
    assert (
        gather_action_values(target, select_greedy_actions(online, bool_array(*legal)))
        == expected
    )


def test_exploration_is_uniform_over_legal_actions():
    legal = jnp.tile(bool_array([0, 1, 0, 1]), (100_000, 1))
    actions = sample_epsilon_greedy(jnp.zeros(legal.shape), legal, jnp.float32(1), KEY)
    frequencies = np.bincount(actions, minlength=4) / len(actions)
    assert frequencies[0] == frequencies[2] == 0
    assert frequencies[1] == pytest.approx(0.5, abs=0.01)


def test_greedy_action_is_legal_for_very_negative_q_values():
    q = jnp.full(4, -1e12)
    assert sample_epsilon_greedy(q, bool_array(0, 1, 0, 1), jnp.float32(0), KEY) == 1


@pytest.mark.parametrize(
    ("probability", "rare_q", "expected"),
    # The mean Q is (-1.1, 0) and (-1.01, 0), and the student is its softmax.
    [(0.9, -20.0, 0.2497), (0.99, -200.0, 0.2670)],
)
@pytest.mark.parametrize("loss", [compute_reverse_kl, compute_logit_regression_loss])
def test_distillation_minimiser_is_softmax_of_mean_q_values(
    probability, rare_q, expected, loss
):
    q = jnp.array([[1.0, 0.0], [rare_q, 0.0]])

    def compute_loss(logit):
        logits = jnp.array([[logit, 0.0]] * 2, float)
        losses = loss(logits, q, jnp.ones((2, 2), bool), temperature=1.0)
        return float(probability * losses[0] + (1 - probability) * losses[1])

    optimal_logit = minimize_scalar(compute_loss, bounds=(-5, 5), method="bounded").x
    assert jax.nn.sigmoid(optimal_logit) == pytest.approx(expected, abs=2e-3)


def test_reverse_kl_ignores_illegal_actions_and_constant_offsets():
    def compute_kl(*q, legal=(1, 1, 0)):
        logits = jnp.array([0.0, 0.0, 7.0])
        return compute_reverse_kl(
            logits, jnp.array(q), bool_array(*legal), temperature=2.0
        )

    # Student (1/2, 1/2), teacher (3/4, 1/4): (ln(2/3) + ln 2) / 2.
    q_gap, expected = 2 * np.log(3).item(), np.log(4 / 3) / 2
    assert compute_kl(q_gap, 0.0, 0.0) == pytest.approx(expected, abs=1e-6)
    assert compute_kl(q_gap, 0.0, 1000.0) == pytest.approx(expected, abs=1e-6)
    assert compute_kl(q_gap + 50, 50.0, 50.0) == pytest.approx(expected, abs=1e-5)
    assert compute_kl(q_gap, 0.0, 0.0, legal=(0, 1, 0)) == 0


def test_regression_gradient_does_not_vanish_for_a_confidently_wrong_student():
    loss, gradient = jax.value_and_grad(compute_logit_regression_loss)(
        jnp.array([30.0, 0.0, 7.0]),
        jnp.array([10.0, 15.0, 99.0]),
        bool_array(1, 1, 0),
        temperature=0.5,
    )
    # The legal errors are 10 and -30, which are ±20 from their mean.
    assert loss == pytest.approx(400)
    np.testing.assert_allclose(gradient, [20, -20, 0])


def test_reverse_kl_gradient_is_zero_with_no_legal_actions():
    loss, gradient = jax.value_and_grad(
        lambda logits: compute_reverse_kl(
            logits, jnp.ones(2), bool_array(0, 0), temperature=0.1
        )
    )(jnp.ones(2))
    assert loss == 0
    np.testing.assert_array_equal(gradient, 0)


def test_reverse_kl_has_no_gradient_for_teacher_q_values():
    gradients = jax.grad(
        lambda *args: compute_reverse_kl(*args, bool_array(1, 1), temperature=1.0),
        argnums=(0, 1),
    )(jnp.zeros(2), jnp.array([1.0, 0.0]))
    assert np.abs(gradients[0]).min() > 0
    np.testing.assert_array_equal(gradients[1], 0)


@pytest.mark.parametrize(("delta", "expected"), [(0.0, (0.25, 9)), (1.0, (0.25, 5))])
def test_huber_loss_is_linear_beyond_delta(delta, expected):
    # At 1 the square has value 1 and slope 2, so an error of 3 gives 1 + 2 * 2.
    np.testing.assert_allclose(huber_loss(jnp.array([0.5, -3.0]), delta), expected)
