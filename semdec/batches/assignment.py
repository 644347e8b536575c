"""Which rank computes which of a batch's samples, and in which micro-batch. All ranks get the same answer."""

import numpy as np

from semdec.batches.static_shapes import StaticShapes, lengths_of, tokens_of
from semdec.models.flops import Flops

_MOST_ROUNDS = 64  # past this many samples for each rank, they are dealt in bundles


def assign_batch(entries: np.ndarray, flops: Flops, ranks: int) -> np.ndarray:
    return assign(flops.of_samples(entries), ranks) if ranks > 1 else np.arange(len(entries))[None]


def assign(costs: np.ndarray, ranks: int) -> np.ndarray:
    """(ranks, the largest share): each rank's positions in the batch, in their order, and then -1.

    Ranks get nearly equal costs. Each gets a sample, if there are enough.
    """
    owners = _deal(costs, _descending(costs), ranks)
    counts = np.bincount(owners, minlength=ranks)
    shares = np.full((ranks, counts.max()), -1)
    shares[np.arange(counts.max()) < counts[:, None]] = np.argsort(owners, kind="stable")
    return shares


def micro_batches(
    share: np.ndarray, micro_tokens: int, static_shapes: StaticShapes | None
) -> tuple[list[np.ndarray], bool]:
    """The places of these entries in parts, each as full as it can be, and whether they are all within a capacity.

    A part is within that, or without one has up to `micro_tokens`. A sample that is too long gets a part to itself.
    """
    parts, start, fits, tokens = [], 0, static_shapes is not None, tokens_of(lengths_of(share)) + 1
    while start < len(share):
        if static_shapes:
            count = static_shapes.holds(share[start:])
        else:
            count = int((tokens[start : start + micro_tokens].cumsum() <= micro_tokens).sum())
        parts.append(np.arange(start, start + max(1, count)))
        start, fits = start + max(1, count), fits and count > 0
    return parts, fits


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
