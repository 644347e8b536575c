"""Uncertainty over validation samples, and scores of embeddings and of final answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

_RESAMPLES = 1000
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")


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


def mean_over_seeds(runs: Sequence[np.ndarray], counts: np.ndarray, minus: Sequence[np.ndarray] = ()) -> Interval:
    """The same for the mean of several runs, less that of some others. All of them get the same resampled samples."""
    rng, groups = np.random.RandomState(0), [np.array(runs, float), *([-np.array(minus, float)] if minus else [])]

    def resampled() -> float:
        rows = rng.randint(len(counts), size=len(counts))
        sums = [group[:, rows].sum(1) for group in groups]
        return sum(rng.choice(seeds, len(seeds)).mean() for seeds in sums) / counts[rows].sum()

    low, high = np.quantile([resampled() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return Interval(float(sum(group.sum(1).mean() for group in groups) / counts.sum()), float(low), float(high))


def retrieval_ranks(predicted: np.ndarray, actual: np.ndarray, solutions: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each prediction ranks its own solution among the distinct ones, from 1, and how many those are.

    A tie counts against it, so that collapsed embeddings do not look perfect.
    """
    _, first, own = np.unique(solutions, return_index=True, return_inverse=True)
    candidates, ranks = actual[first].T, []
    for rows in np.array_split(np.arange(len(predicted)), -(-len(predicted) // 256)):
        scores = predicted[rows] @ candidates
        ranks.append((scores >= np.take_along_axis(scores, own[rows, None], 1) - 1e-6).sum(1))
    return np.concatenate(ranks), len(first)


def effective_rank(vectors: np.ndarray) -> float:
    """How many directions unit vectors (N, E) use: the exponential of their spectrum's entropy. 1 is collapse."""
    shares = np.linalg.eigvalsh(vectors.T.astype(float) @ vectors).clip(min=1e-30) / len(vectors)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def final_answer(solution: str) -> str:
    """The last number, or else the words in lower case. A lossy tokenizer's "1, 250" and "3. 5" are one number."""
    joined = re.sub(r"(?<=\d), (?=\d{3}(?!\d))", ",", solution)
    joined = re.sub(r"(?<=\d)\. (?=\d+\W*$)", ".", joined)
    joined = re.sub(r"(?<![\w)] )(?<![\w)])- (?=\d)", "-", joined)
    if numbers := _NUMBER.findall(joined):
        return f"{Decimal(numbers[-1].replace(',', '')).normalize():f}"
    return " ".join(re.findall(r"\w+", solution.casefold()))
