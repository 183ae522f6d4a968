"""Estimates with 95% intervals (Agarwal et al., 2021; Gorsane et al., 2022)."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

Scores = Float[np.ndarray, " _run"]
_IQM_RESAMPLE_COUNT = 50_000
_RESAMPLE_COUNT = 2000
# Bounds the memory of one batch of bootstrap resamples.
_MAX_BATCH_VALUE_COUNT = 4_000_000


class Estimate(NamedTuple):
    """A scalar or array with its 95% interval, which is NaN for a single run."""

    value: Any
    low: Any
    high: Any

    def format(self, *, is_fraction: bool, digits: int = 4, sign: str = "") -> str:
        """Format as `value [low, high]`, with the same precision for all three.

        Args:
            is_fraction: Whether to show percentages.
            digits: Significant digits in the larger of the value and the half-width.
            sign: The sign option of the format specification, such as "+".
        """
        magnitude = np.nanmax([abs(self.value), (self.high - self.low) / 2, 0])
        exponent = math.floor(math.log10(magnitude)) if 0 < magnitude < math.inf else 0
        if is_fraction:
            format_spec = f"{sign}.{max(-2 - exponent, 1)}%"
        elif -3 <= exponent < 9:
            format_spec = f"{sign}.{max(digits - 1 - exponent, 0)}f"
        else:
            format_spec = f"{sign}.{digits - 1}e"
        interval = f" [{self.low:{format_spec}}, {self.high:{format_spec}}]"
        return f"{self.value:{format_spec}}" + interval * (not math.isnan(self.low))

    def drop_interval(self) -> "Estimate":
        """Return the same value with a NaN interval."""
        return Estimate(self.value, math.nan, math.nan)


def compute_iqm(scores: Float[np.ndarray, "..."], axis: int = -1) -> Any:
    """Return the interquartile mean, which trims 25% (rounded down) at each end."""
    return stats.trim_mean(scores, 0.25, axis=axis)


def estimate_mean(
    scores: Float[np.ndarray, "run ..."], *, is_fraction: bool = False
) -> Estimate:
    """Return the mean over runs, with Student's t interval.

    Args:
        scores: NaN marks a missing value.
        is_fraction: Whether to clip the interval to [0, 1].
    """
    run_count = np.isfinite(scores).sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(scores, 0) / run_count
        variance = np.nansum((scores - mean) ** 2, 0) / (run_count - 1)
        half_width = stats.t.ppf(0.975, run_count - 1) * np.sqrt(variance / run_count)
    bounds = np.array([mean - half_width, mean + half_width])
    return Estimate(mean, *(bounds.clip(0, 1) if is_fraction else bounds))


def estimate_difference(
    first: Scores, second: Scores, *, is_fraction: bool = False
) -> Estimate:
    """Return `first.mean() - second.mean()`, with Welch's t interval.

    The interval is clipped to [-1, 1] if `is_fraction`, and is NaN if either sample
    has fewer than two runs.
    """
    value = first.mean() - second.mean()
    if min(len(first), len(second)) < 2:
        return Estimate(value, np.nan, np.nan)
    # SciPy warns about zero variance, which occurs when all runs win every episode.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        bounds = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return Estimate(value, *(np.clip(bounds, -1, 1) if is_fraction else bounds))


def estimate_pooled_iqm(task_scores: Sequence[Scores]) -> Estimate:
    """Return the IQM of all tasks' scores, with a stratified bootstrap interval."""

    def compute_statistic(*resampled: np.ndarray) -> Any:
        return compute_iqm(np.concatenate(resampled, -1))

    return _run_stratified_bootstrap(
        task_scores, compute_statistic, _IQM_RESAMPLE_COUNT
    )


def estimate_profile(
    task_scores: Sequence[Scores], thresholds: Float[np.ndarray, " threshold"]
) -> Estimate:
    """Return the performance profile, with a stratified bootstrap interval.

    It is the fraction of runs strictly above each threshold, averaged over tasks.
    """

    def compute_statistic(*resampled: np.ndarray) -> Any:
        fractions = (np.less.outer(thresholds, scores).mean(-1) for scores in resampled)
        return sum(fractions) / len(resampled)

    return _run_stratified_bootstrap(task_scores, compute_statistic, _RESAMPLE_COUNT)


def estimate_improvement(first: Sequence[Scores], second: Sequence[Scores]) -> Estimate:
    """Return the probability of improvement, with a stratified bootstrap interval.

    It is P(X > Y) + P(X = Y) / 2 for one run of each method, averaged over tasks.

    Args:
        first: The scores X, with one array for each task.
        second: The scores Y, on the same tasks.
    """

    def compute_statistic(*resampled: np.ndarray) -> Any:
        probabilities = []
        for x, y in zip(resampled[: len(first)], resampled[len(first) :], strict=True):
            # The Mann-Whitney U statistic, divided by the number of pairs.
            n, m = x.shape[-1], y.shape[-1]
            ranks = stats.rankdata(np.concatenate([x, y], -1), axis=-1)[..., :n]
            probabilities.append((ranks.sum(-1) - n * (n + 1) / 2) / (n * m))
        return np.mean(probabilities, 0)

    return _run_stratified_bootstrap(
        [*first, *second], compute_statistic, _RESAMPLE_COUNT
    )


def _run_stratified_bootstrap(
    samples: Sequence[Scores],
    compute_statistic: Callable[..., Any],
    resample_count: int,
) -> Estimate:
    """Resample each of `samples` independently, and take the percentile interval."""
    value = compute_statistic(*samples)
    if min(map(len, samples)) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    result = stats.bootstrap(
        samples,
        lambda *resampled, axis: compute_statistic(*resampled),
        n_resamples=resample_count,
        batch=max(
            _MAX_BATCH_VALUE_COUNT // (sum(map(len, samples)) * np.size(value)), 1
        ),
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)
