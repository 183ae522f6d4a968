"""Detects agents whose rewards are opposed. It loads without JAX."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

# The second detects rare gains on top of a dense shaping reward.
_GAIN_QUANTILES = (0.5, 0.98)
_MIN_LOSS_FRACTION = 0.75
# Independent rewards have 0.5. The margin allows for correlated steps.
_MIN_OPPOSITE_CHANGE_FRACTION = 0.6
_SIGNIFICANCE_LEVEL = 0.005


def describe_opposed_rewards(
    agent_names: Sequence[str], rewards: Float[np.ndarray, "step agent"]
) -> str | None:
    """Return a warning that names the agents whose rewards are opposed, or None.

    `rewards` holds consecutive steps of any number of episodes, with NaN for an absent
    agent. Sparse rewards need about 1,000 steps.
    """
    pairs = list(itertools.combinations(range(len(agent_names)), 2))
    opponents: dict[int, list[str]] = {}
    for first, second in pairs:
        pair_rewards = rewards[:, [first, second]]
        left, right = pair_rewards[np.isfinite(pair_rewards).all(1)].T
        p_value = min(
            _compute_dense_p_value(left, right),
            *(_compute_sparse_p_value(left, right, q) for q in _GAIN_QUANTILES),
            *(_compute_sparse_p_value(right, left, q) for q in _GAIN_QUANTILES),
        )
        # Bonferroni correction: each pair is tested five times.
        if p_value < _SIGNIFICANCE_LEVEL / (5 * len(pairs)):
            opponents.setdefault(first, []).append(agent_names[second])
    teams: dict[str, list[str]] = {}
    for index, names in opponents.items():
        teams.setdefault(", ".join(names), []).append(agent_names[index])
    if not teams:
        return None
    conflicts = [f"{', '.join(team)} against {other}" for other, team in teams.items()]
    return (
        f"Some agents' rewards are opposed: {'; '.join(conflicts)}. Training puts "
        "all agents on one team reward, in which these gains and losses cancel."
    )


def _compute_sparse_p_value(
    gains: Float[np.ndarray, " step"],
    losses: Float[np.ndarray, " step"],
    quantile: float,
) -> float:
    """Bound the probability that `losses` is as low as observed when `gains` is high.

    The null hypothesis is independence. A gain is above `quantile` and a loss below the
    median, so a constant cost, or the 0 of an uninvolved agent, is not a loss.
    """
    if len(gains) < 2:
        return 1.0
    is_high = gains > np.quantile(gains, quantile)
    # Consecutive steps are correlated, so only the first of a high run is a sample.
    is_sample = is_high[1:] & ~is_high[:-1]
    if not is_sample.any():
        return 1.0
    # Two rewards that drift can pass the first test by coincidence, but not the second.
    return max(
        _compute_low_value_p_value(losses[1:], is_sample),
        _compute_low_value_p_value(np.diff(losses), is_sample),
    )


def _compute_low_value_p_value(
    values: Float[np.ndarray, " step"], is_sample: Bool[np.ndarray, " step"]
) -> float:
    """Bound the probability that most of a random sample of `values` is this low."""
    threshold = np.quantile(values[is_sample], _MIN_LOSS_FRACTION, method="higher")
    if threshold >= np.median(values):
        return 1.0
    is_low = values <= threshold
    return _bound_binomial_tail(is_low[is_sample], is_low.mean())


def _compute_dense_p_value(
    left: Float[np.ndarray, " step"], right: Float[np.ndarray, " step"]
) -> float:
    """Bound the probability that two rewards move in opposite directions so often."""
    products = np.diff(left) * np.diff(right)
    is_opposite = products[products != 0] < 0
    # Sparse credit that goes to one agent at a time also moves in opposite directions.
    if 2 * is_opposite.size <= products.size:
        return 1.0
    return _bound_binomial_tail(is_opposite, _MIN_OPPOSITE_CHANGE_FRACTION)


def _bound_binomial_tail(successes: Bool[np.ndarray, " trial"], rate: float) -> float:
    """Return the Chernoff bound on so many successes, each of probability `rate`."""
    actual = successes.mean()
    if actual <= rate:
        return 1.0
    divergence = actual * np.log(actual / rate)
    if actual < 1:
        divergence += (1 - actual) * np.log((1 - actual) / (1 - rate))
    return float(np.exp(-successes.size * divergence))
