"""Confidence intervals come from bootstrapping over validation samples and training seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_NUM_RESAMPLES = 1000


@dataclass(frozen=True)
class Interval:
    """An `Interval` is an estimate with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, format_spec: str) -> str:
        return f"{self.value:{format_spec}} [{self.low:{format_spec}}, {self.high:{format_spec}}]"


def bootstrap(
    statistic: Callable[[np.ndarray], float], runs: Sequence[np.ndarray], minus: Sequence[np.ndarray] = ()
) -> Interval:
    """Estimate the mean of a statistic over `runs`, minus its mean over the runs in `minus`.

    Each run is a (samples, K) array of counts, and `statistic` maps their (K,) sum over the samples to a score.
    Both the samples and the runs are resampled. All runs get the same resampled samples, so differences are paired.
    """
    rng = np.random.RandomState(0)
    num_samples = len(runs[0])
    signed_groups = [(1, np.array(runs, float))]
    if len(minus):
        signed_groups.append((-1, np.array(minus, float)))

    def signed_scores(sample_weights: np.ndarray) -> list[list[float]]:
        """Return the score of each run in each group, negated for the group that is subtracted."""
        return [[sign * statistic(totals) for totals in sample_weights @ group] for sign, group in signed_groups]

    def resample() -> float:
        times_drawn = np.bincount(rng.randint(num_samples, size=num_samples), minlength=num_samples)
        return sum(rng.choice(run_scores, len(run_scores)).mean() for run_scores in signed_scores(times_drawn))

    low, high = np.quantile([resample() for _ in range(_NUM_RESAMPLES)], [0.025, 0.975])
    value = sum(np.mean(run_scores) for run_scores in signed_scores(np.ones(num_samples)))
    return Interval(float(value), float(low), float(high))


def mean_over_seeds(runs: Sequence[np.ndarray], counts: np.ndarray, minus: Sequence[np.ndarray] = ()) -> Interval:
    """Estimate the mean of `run.sum() / counts.sum()` over `runs`, minus the same mean over the runs in `minus`.

    Each run has one total per sample, such as its summed loss. `counts` has the divisors, such as its tokens.
    """

    def with_counts(group: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.stack([run, counts], axis=1) for run in group]

    # A resample may draw only empty texts, which have no bytes to divide by.
    return bootstrap(lambda totals: totals[0] / (totals[1] or 1), with_counts(runs), with_counts(minus))


def ratio(totals: np.ndarray, counts: np.ndarray) -> Interval:
    """Estimate `totals.sum() / counts.sum()`. Whole samples are resampled, as their tokens are not independent."""
    return mean_over_seeds([totals], counts)


def hit_rate(runs: Sequence[np.ndarray]) -> Interval:
    """Estimate the share of samples that are hits, given one boolean array per run.

    With no hits or no misses, the bootstrap interval has zero width, so the exact binomial bound is used instead.
    """
    num_samples = len(runs[0])
    interval = mean_over_seeds(runs, np.ones(num_samples))
    binomial_bound = 0.025 ** (1 / num_samples)
    if interval.value == 0:
        return Interval(value=0.0, low=0.0, high=1 - binomial_bound)
    if interval.value == 1:
        return Interval(value=1.0, low=binomial_bound, high=1.0)
    return interval
