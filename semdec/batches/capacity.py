"""The fixed sizes of a run's micro-batches. They decide how much is padding, and never the result."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

_USUAL = 0.98  # of the steps fit in each kind of row. One more micro-batch in the others costs less than more padding
_ROW_MULTIPLE = 16
_STEPS, _FEWEST_STEPS, _SAMPLES = 256, 8, 1 << 18  # to make up

Shares = Callable[[np.ndarray], list[np.ndarray]]
"""From a batch's index entries, each rank's."""


def lengths_of(entries: np.ndarray) -> np.ndarray:
    """(N, 4): the rows that each sample takes for its source, its labels, its Y tokens and its spelling."""
    return np.stack([entries["source"], entries["target"] - 1, entries["y"], entries["spelling"]], 1).astype(np.int64)


def tokens_of(lengths: np.ndarray) -> np.ndarray:
    """What `micro_tokens` counts of those: the labels, and the longer form of the problem."""
    return lengths[..., 1] + np.maximum(lengths[..., 0], lengths[..., 3])


@dataclass(frozen=True)
class Capacity:
    samples: int
    rows: list[int]
    """For sources, labels, Y tokens and spellings,"""
    longest: list[int]
    """and in one sequence of each."""
    bytes: int
    share: int
    """Samples in all of a rank's micro-batches."""
    passes: int
    """Micro-batches in a usual step."""

    @staticmethod
    def of(entries: np.ndarray, longest: np.ndarray, batch_size: int, micro_tokens: int, shares: Shares) -> "Capacity":
        """For batches of samples like these, in a set whose sequences have at most these (4,) lengths.

        It has no part of the run's own order, so a job that resumes finds the sizes that it has compiled for.
        """
        rng, steps = np.random.RandomState(0), min(_STEPS, max(_FEWEST_STEPS, _SAMPLES // batch_size))
        batches = [shares(entries[rng.randint(len(entries), size=batch_size)]) for _ in range(steps)]
        totals = [[_needs(share).cumsum(0) for share in batch if len(share)] for batch in batches]
        widest = max(len(share) for batch in batches for share in batch)
        fewest = int(np.median([max(tokens_of(total[-1]) for total in batch) for batch in totals])) // micro_tokens
        for passes in count(min(widest, max(1, fewest))):
            fullest = np.array([np.max([_fullest(total, passes) for total in batch], 0) for batch in totals])
            usual = np.quantile(fullest[:, :4], _USUAL, axis=0, method="higher")
            if tokens_of(usual) <= micro_tokens or passes >= widest:
                break
        # A sample that is longer still is not worth the padding of every step. Its own step runs at its exact sizes.
        rows = np.maximum(usual, lengths_of(entries).max(0).clip(max=micro_tokens)).clip(min=1)
        rows += -rows % _ROW_MULTIPLE
        size, samples = np.maximum(fullest[:, 4:].max(0), [entries["size"].max(), 1]).tolist()
        return Capacity(
            samples=int(samples),
            rows=rows.tolist(),
            longest=np.minimum(rows, longest).clip(min=1).tolist(),
            bytes=2 * int(size),
            share=min(batch_size, widest + widest // 2 + 2),
            passes=passes,
        )

    def holds(self, entries: np.ndarray) -> int:
        """How many of the first of these samples fit in one micro-batch."""
        needs = _needs(entries[: self.samples])
        fit = (needs[:, :4] <= self.longest).all(1) & (needs[:, :5].cumsum(0) <= (*self.rows, self.bytes)).all(1)
        return int(np.logical_and.accumulate(fit).sum())


def _needs(entries: np.ndarray) -> np.ndarray:
    """(N, 6): each sample's four kinds of rows, its bytes, and 1."""
    return np.column_stack([lengths_of(entries), entries["size"].astype(np.int64), np.ones(len(entries), np.int64)])


def _fullest(totals: np.ndarray, parts: int) -> np.ndarray:
    """The most of each need in any of these many equal parts, from the running totals."""
    ends = np.arange(1, parts + 1) * len(totals) // parts
    return np.diff(totals[ends[ends > 0] - 1], axis=0, prepend=0).max(0)
