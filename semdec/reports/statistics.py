"""Uncertainty over validation samples and seeds."""

from collections.abc import Callable, Sequence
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
    paired = ([np.stack([run, counts], 1) for run in group] for group in (runs, minus))
    return bootstrap(lambda totals: totals[0] / totals[1], *paired)


def bootstrap(
    figure: Callable[[np.ndarray], float], runs: Sequence[np.ndarray], minus: Sequence[np.ndarray] = ()
) -> Interval:
    """The same for any figure of a run's totals, where each run is (samples, k) and adds up over its samples."""
    rng, samples = np.random.RandomState(0), len(runs[0])
    groups = [(sign, np.array(group, float)) for sign, group in ((1, runs), (-1, minus)) if len(group)]

    def figures(weights: np.ndarray) -> list[list[float]]:
        return [[sign * figure(totals) for totals in weights @ group] for sign, group in groups]

    def resampled() -> float:
        weights = np.bincount(rng.randint(samples, size=samples), minlength=samples)
        return sum(rng.choice(seeds, len(seeds)).mean() for seeds in figures(weights))

    low, high = np.quantile([resampled() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return Interval(float(sum(map(np.mean, figures(np.ones(samples))))), float(low), float(high))
