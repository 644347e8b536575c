"""Which rank computes which samples of a batch, and in which micro-batch. Every rank works out the same answer."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_MOST_ROUNDS = 64  # past this many samples for each rank, they are dealt in bundles


@dataclass(frozen=True)
class Assignment:
    """All ranks have the same number of micro-batches, because ZeRO-2 reduces gradients in each. Some may be empty."""

    rows: np.ndarray
    """(B,): positions in the batch, rank after rank and micro-batch after micro-batch."""
    bounds: np.ndarray
    """(ranks, micro-batches + 1): where in `rows` each micro-batch starts, and where the rank's last one ends."""

    def micro_batches(self, rank: int) -> list[np.ndarray]:
        return [self.rows[start:stop] for start, stop in pairwise(self.bounds[rank].tolist())]

    def shares(self) -> np.ndarray:
        """(ranks, the largest share): each rank's positions, and then -1."""
        counts = self.bounds[:, -1] - self.bounds[:, 0]
        shares = np.full((len(counts), counts.max()), -1)
        shares[np.arange(counts.max()) < counts[:, None]] = self.rows
        return shares


def assign(costs: np.ndarray, tokens: np.ndarray, ranks: int, micro_tokens: int) -> Assignment:
    """Ranks get nearly equal costs. A micro-batch holds up to `micro_tokens`, or one sample. The last is full."""
    dearest_first = _descending(costs)
    owners = _deal(costs, dearest_first, ranks)
    rows = dearest_first[np.argsort(owners[dearest_first], kind="stable")]
    totals = np.append(0, tokens[rows].clip(1, micro_tokens).cumsum())
    ends = np.bincount(owners, minlength=ranks).cumsum()
    cuts = [np.append(0, ends[:-1])]
    while (cuts[-1] < ends).any():
        cuts.append(np.minimum(ends, np.searchsorted(totals, totals[cuts[-1]] + micro_tokens, side="right") - 1))
    return Assignment(rows[::-1].copy(), len(rows) - np.stack(cuts, 1)[::-1, ::-1])


def _deal(costs: np.ndarray, dearest_first: np.ndarray, ranks: int) -> np.ndarray:
    """Each sample's rank: the dearest sample goes first, to the rank with the least so far."""
    if len(costs) > (most := _MOST_ROUNDS * ranks):
        bundles = np.arange(len(costs)) % most
        sums = np.bincount(bundles, costs)
        return _deal(sums, _descending(sums), ranks)[bundles]
    owners, loads, dealt = np.empty(len(costs), np.min_scalar_type(ranks)), np.zeros(ranks), 0
    while len(samples := dearest_first[dealt : dealt + ranks]):
        # A whole round at once, up to the first rank that has more than one already served in it.
        lightest = np.argsort(loads, kind="stable")[: len(samples)]
        after = loads[lightest] + costs[samples]
        count = 1 + int((loads[lightest[1:]] <= np.minimum.accumulate(after)[:-1]).sum())
        owners[samples[:count]], loads[lightest[:count]] = lightest[:count], after[:count]
        dealt += count
    return owners


def _descending(costs: np.ndarray) -> np.ndarray:
    """An argsort that breaks ties alike on every CPU, at a tenth of a stable one's time."""
    keys = costs.astype(np.float32).view(np.int32).astype(np.int64) << 32 | np.arange(len(costs))
    return np.sort(keys)[::-1] & 0xFFFFFFFF
