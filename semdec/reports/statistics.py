"""Uncertainty over validation samples and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Interval:
    """A figure, and the range that holds 95% of its bootstrap resamples."""

    value: float
    low: float
    high: float

    def __format__(self, style: str) -> str:
        return f"{self.value:{style}} [{self.low:{style}}, {self.high:{style}}]"


def ratio(totals: np.ndarray, counts: np.ndarray) -> Interval:
    """`totals.sum() / counts.sum()`. Whole samples are resampled, since one sample's tokens are not independent."""
    return mean_over_seeds([totals], counts)


def hit_rate(runs: Sequence[np.ndarray]) -> Interval:
    """The share of true samples. With none or all, every resample is alike, so the binomial's exact bound stands in."""
    samples = len(runs[0])
    found, bound = mean_over_seeds(runs, np.ones(samples)), 0.025 ** (1 / samples)
    return {0.0: Interval(0.0, 0.0, 1 - bound), 1.0: Interval(1.0, bound, 1.0)}.get(found.value, found)


def mean_over_seeds(runs: Sequence[np.ndarray], counts: np.ndarray, minus: Sequence[np.ndarray] = ()) -> Interval:
    """The same for the mean of several runs, less that of some others. All of them get the same resampled samples."""
    rng, groups = np.random.RandomState(0), [np.array(runs, float), *([-np.array(minus, float)] if minus else [])]

    def resampled() -> float:
        rows = rng.randint(len(counts), size=len(counts))
        sums = [group[:, rows].sum(1) for group in groups]
        return sum(rng.choice(seeds, len(seeds)).mean() for seeds in sums) / counts[rows].sum()

    low, high = np.quantile([resampled() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return Interval(float(sum(group.sum(1).mean() for group in groups) / counts.sum()), float(low), float(high))
