"""The fixed sizes of a run's micro-batches. They decide how much is padding, and never the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

_USUAL = 0.98  # of the steps fit in each kind of row. One more micro-batch in the others costs less than more padding
_ROW_MULTIPLE = 16
_OPEN_BINS = 12  # that a sample is tried in. Older ones are nearly full
# Sequences may be this much longer than the length that this share of the steps stays within. That takes in all of a
# set with a short tail. A step with an outlier runs eagerly, which costs less than room for it in every step.
_HEADROOM, _WITHOUT_OUTLIER = 2, 0.9
_HEADROOM_IN_BINS = 1.25  # whose cells all cost time, where flash attention passes over what is empty
_STEPS, _FEWEST_STEPS, _SAMPLES = 256, 8, 1 << 18  # to make up
_PROBLEM, _BYTES, _COUNT, _BINS = [0, 3], 4, 5, 6  # columns of `_needs`

Shares = Callable[[np.ndarray], list[np.ndarray]]
"""From a batch's index entries, each rank's."""


def lengths_of(entries: np.ndarray) -> np.ndarray:
    """(N, 4): the rows that each sample takes for its source, its labels, its Y tokens and its spelling."""
    return np.stack([entries["source"], entries["target"] - 1, entries["y"], entries["spelling"]], 1).astype(np.int64)


def tokens_of(lengths: np.ndarray) -> np.ndarray:
    """What `micro_tokens` counts of those: the labels, and the longer form of the problem."""
    return lengths[..., 1] + np.maximum(lengths[..., 0], lengths[..., 3])


@dataclass(frozen=True)
class StaticShapes:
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
    bins: int
    """Rows of a copy head's padded batch, or 0. Each has room for the longest answer and the longest problem."""

    @staticmethod
    def of(entries: np.ndarray, batch_size: int, micro_tokens: int, shares: Shares, copies: bool) -> "StaticShapes":
        """For batches of samples like these.

        It has no part of the run's own order, so a job that resumes finds the sizes that it has compiled for.
        """
        longest = _longest(lengths_of(entries), batch_size, micro_tokens, _HEADROOM_IN_BINS if copies else _HEADROOM)
        fitting = entries[(lengths_of(entries) <= longest).all(1)]
        entries = fitting if len(fitting) else entries
        rng, steps = np.random.RandomState(0), min(_STEPS, max(_FEWEST_STEPS, _SAMPLES // batch_size))
        batches = [shares(entries[rng.randint(len(entries), size=batch_size)]) for _ in range(steps)]
        totals = [[_needs(share, longest, copies).cumsum(0) for share in batch if len(share)] for batch in batches]
        widest = max(len(share) for batch in batches for share in batch)
        fewest = int(np.median([max(tokens_of(total[-1]) for total in batch) for batch in totals])) // micro_tokens
        for passes in count(min(widest, max(1, fewest))):
            fullest = np.array([np.max([_fullest(total, passes) for total in batch], 0) for batch in totals])
            usual = np.quantile(fullest, _USUAL, axis=0, method="higher")
            if tokens_of(usual) <= micro_tokens or passes >= widest:
                break
        return StaticShapes(
            samples=int(fullest[:, _COUNT].max()),
            rows=_rounded_up(np.maximum(usual[:4], longest)).tolist(),
            longest=longest.tolist(),
            bytes=2 * int(max(fullest[:, _BYTES].max(), entries["size"].max())),
            share=min(batch_size, widest + widest // 2 + 2),
            passes=passes,
            bins=max(1, int(usual[_BINS])) if copies else 0,
        )

    def holds(self, entries: np.ndarray) -> int:
        """How many of the first of these samples fit in one micro-batch."""
        needs = _needs(entries[: self.samples], self.longest, self.bins > 0)
        room = *self.rows, self.bytes, self.samples, self.bins
        fit = (needs[:, :4] <= self.longest).all(1) & (needs.cumsum(0) <= room).all(1)
        return int(np.logical_and.accumulate(fit).sum())


def _longest(lengths: np.ndarray, batch_size: int, micro_tokens: int, headroom: float) -> np.ndarray:
    """(4,): the longest sequence of each kind that a micro-batch has room for."""
    usual = np.quantile(lengths, _WITHOUT_OUTLIER ** (1 / batch_size), axis=0, method="higher")
    longest = lengths.max(0, where=lengths <= headroom * usual, initial=1).clip(max=_rounded_up(micro_tokens))
    longest[_PROBLEM] = _rounded_up(longest[_PROBLEM])  # a GPU's attention takes a bias for multiples of 8 keys
    return longest


def _rounded_up(rows: Any) -> Any:
    return rows + -rows % _ROW_MULTIPLE


def _needs(entries: np.ndarray, longest: Sequence[int] | np.ndarray, copies: bool) -> np.ndarray:
    """(N, 7): each sample's four kinds of rows, its bytes, 1, and whether it needs a new bin."""
    lengths = lengths_of(entries)
    bins = first_fit(lengths, longest) if copies else np.full(len(entries), -1)
    opens = np.diff(np.maximum.accumulate(bins), prepend=-1)
    return np.column_stack([lengths, entries["size"].astype(np.int64), np.ones(len(entries), np.int64), opens])


def first_fit(lengths: np.ndarray, longest: Sequence[int] | np.ndarray) -> np.ndarray:
    """Each sample's bin: the first that has room for its answer, with the prefix, and for its problem."""
    kind = 3 if lengths[:, 3].any() else 0  # a copy head reads the spelling if there is one
    bins, rooms = list[int](), list[tuple[int, int]]()
    for answer, problem in zip((lengths[:, 1] + 1).tolist(), lengths[:, kind].tolist(), strict=True):
        at = max(0, len(rooms) - _OPEN_BINS)
        while at < len(rooms) and (answer > rooms[at][0] or problem > rooms[at][1]):
            at += 1
        if at == len(rooms):
            rooms.append((int(longest[1]) + 1, int(longest[kind])))
        rooms[at] = rooms[at][0] - answer, rooms[at][1] - problem
        bins.append(at)
    return np.array(bins, int)


def _fullest(totals: np.ndarray, parts: int) -> np.ndarray:
    """The most of each need in any of these many equal parts, from the running totals."""
    ends = np.arange(1, parts + 1) * len(totals) // parts
    return np.diff(totals[ends[ends > 0] - 1], axis=0, prepend=0).max(0)
