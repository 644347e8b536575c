"""Which rank computes which of a batch's samples, and in which micro-batch. All ranks get the same answer."""

from dataclasses import dataclass

import numpy as np

from semdec.config import Config
from semdec.models.flops import sample_flops
from semdec.shards.manifest import EncoderShape

_MOST_ROUNDS = 64  # past this many samples for each rank, they are dealt in bundles


@dataclass(frozen=True)
class Assignment:
    rows: np.ndarray
    """(B,): positions in the batch, rank after rank. Each rank's cheapest sample comes first."""
    bounds: np.ndarray
    """(ranks + 1,): where in `rows` each rank's share starts, and where the last one ends."""
    tokens: np.ndarray
    """(B,), by position in the batch."""
    micro_tokens: int

    def micro_batches(self, rank: int) -> list[np.ndarray]:
        """Each holds up to `micro_tokens`, or one sample. The last is the fullest, because it is embedded only once."""
        left, found = self.rows[self.bounds[rank] : self.bounds[rank + 1]], list[np.ndarray]()
        while len(left):
            totals_from_the_end = self.tokens[left[::-1][: self.micro_tokens]].cumsum()
            count = max(1, int((totals_from_the_end <= self.micro_tokens).sum()))
            found.append(left[-count:])
            left = left[:-count]
        return found[::-1]

    def shares(self) -> np.ndarray:
        """(ranks, the largest share): each rank's positions, and then -1."""
        counts = np.diff(self.bounds)
        shares = np.full((len(counts), counts.max()), -1)
        shares[np.arange(counts.max()) < counts[:, None]] = self.rows
        return shares


def assign_batch(entries: np.ndarray, config: Config, shape: EncoderShape, ranks: int) -> Assignment:
    costs, tokens = sample_flops(entries, config, shape), entries["source"] + entries["target"]
    return assign(costs, tokens, ranks, config.train.micro_tokens)


def assign(costs: np.ndarray, tokens: np.ndarray, ranks: int, micro_tokens: int) -> Assignment:
    """Ranks get nearly equal costs. Each gets a sample, if there are enough."""
    dearest_first = _descending(costs)
    owners = _deal(costs, dearest_first, ranks)
    rows = dearest_first[np.argsort(owners[dearest_first], kind="stable")]
    counts = np.bincount(owners, minlength=ranks)
    return Assignment(rows[::-1].copy(), np.append(0, counts[::-1].cumsum()), tokens, micro_tokens)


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
