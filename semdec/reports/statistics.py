"""The measures of a model beside its loss, and their uncertainty over validation samples and seeds."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

_RESAMPLES = 1000
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+|/\d+)?|\.\d+)")
_SENTENCE_MARKS = frozenset(".,;:!?¡¿…'\"\u2018\u2019“”„«»。、\uff0c\uff01\uff1f\uff1a\uff1b،؛؟।")
_SPELLINGS = (
    ("[\u2010-\u2013\u2212\ufe63\uff0d]", "-"),
    (r"- ?[$€£¥₹] ?(?=\d)", "-"),
    (r"\\ ?[dt]?frac ?{ ?(-? ?\d+) ?} ?{ ?(\d+) ?}", r"\1/\2"),
    # A lossy tokenizer writes "1, 250", "3. 5", "- 4" and "3 / 4".
    (r"(?<=\d), (?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\. (?=\d+\W*$)", "."),
    (r"(?<![\w)] )(?<![\w)])- (?=\d)", "-"),
    (r"(?<=\d) / (?=\d)", "/"),
)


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
    """The last number or fraction, or else the words and symbols in lower case."""
    for pattern, replacement in _SPELLINGS:
        solution = re.sub(pattern, replacement, solution)
    if numbers := _NUMBER.findall(solution):
        number, slash, denominator = numbers[-1].replace(",", "").partition("/")
        return f"{Decimal(number).normalize():f}{slash}{denominator}"
    text = unicodedata.normalize("NFC", solution.casefold())
    parts = "".join(c if unicodedata.category(c)[0] in "LMN" else f" {c} " for c in text).split()
    return " ".join([part for part in parts if part not in _SENTENCE_MARKS] or parts)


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
