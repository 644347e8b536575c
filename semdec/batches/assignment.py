"""These functions divide a global batch among the ranks, and cut each rank's samples into micro-batches.

They are deterministic, so all ranks reach the same assignment without communicating.
"""

from typing import NamedTuple

import numpy as np

from semdec.batches.lengths import count_tokens, sample_lengths
from semdec.batches.static_shapes import StaticShapes
from semdec.models.flops import Flops

# A batch with more samples per rank than this is assigned in groups of samples, which bounds the time that it takes.
_MAX_ITEMS_PER_RANK = 64


class MicroBatchPlan(NamedTuple):
    """A `MicroBatchPlan` says how one rank's samples are cut into micro-batches."""

    slots: list[np.ndarray]
    """For each micro-batch, its samples' slots. A slot is a sample's index among the rank's samples."""
    bins: list[np.ndarray]
    """For each micro-batch, its samples' bins in ascending order. They are all 0 unless the static shapes have bins."""
    fits_static_shapes: bool
    """Whether there are static shapes, and every micro-batch is within them."""


def assign_batch(entries: np.ndarray, flops: Flops, ranks: int) -> np.ndarray:
    """Assign the samples that have these index entries to ranks by their FLOPs. See `assign_by_cost`."""
    if ranks == 1:
        return np.arange(len(entries))[None]
    return assign_by_cost(flops.sample_flops(entries), ranks)


def assign_by_cost(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Assign samples to ranks so that the ranks' total costs are nearly equal.

    Return a matrix with a row for each rank, which lists the batch indices of that rank's samples in ascending order,
    padded with -1. Every rank gets a sample if there are enough.
    """
    sample_ranks = _choose_ranks(costs, ranks)
    counts = np.bincount(sample_ranks, minlength=ranks)
    is_filled = np.arange(counts.max()) < counts[:, None]
    assignment = np.full(is_filled.shape, -1)
    assignment[is_filled] = np.argsort(sample_ranks, kind="stable")
    return assignment


def plan_micro_batches(entries: np.ndarray, micro_tokens: int, static_shapes: StaticShapes | None) -> MicroBatchPlan:
    """Cut one rank's samples, given by their index entries, into consecutive micro-batches that are as full as can be.

    A micro-batch is limited by `static_shapes` if they are given, and otherwise by `micro_tokens`. A sample that
    exceeds the limit by itself gets its own micro-batch.
    """
    all_slots = []
    all_bins = []
    all_fit = True
    start = 0
    while start < len(entries):
        if static_shapes:
            count, bins = static_shapes.fill_micro_batch(entries[start:])
        else:
            count = _count_within_tokens(entries[start:], micro_tokens)
            bins = np.zeros(count, int)
        if count == 0:  # the next sample is too long
            count = 1
            bins = np.zeros(1, int)
            all_fit = False
        by_bin = np.argsort(bins, kind="stable")  # the samples that share a bin must be adjacent
        all_slots.append(start + by_bin)
        all_bins.append(bins[by_bin])
        start += count
    return MicroBatchPlan(all_slots, all_bins, fits_static_shapes=all_fit and static_shapes is not None)


def _count_within_tokens(entries: np.ndarray, micro_tokens: int) -> int:
    """Return how many samples from the start of `entries` fit in `micro_tokens` tokens."""
    candidates = entries[:micro_tokens]  # every sample has at least one token
    tokens = count_tokens(sample_lengths(candidates)) + 1  # the labels leave out BOS, which counts here
    return int((tokens.cumsum() <= micro_tokens).sum())


def _choose_ranks(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Return each sample's rank. In order of decreasing cost, each sample goes to the rank with the lowest load."""
    max_items = _MAX_ITEMS_PER_RANK * ranks
    if len(costs) > max_items:
        sample_groups = np.arange(len(costs)) % max_items
        group_costs = np.bincount(sample_groups, weights=costs)
        return _choose_ranks(group_costs, ranks)[sample_groups]

    sample_ranks = np.empty(len(costs), np.min_scalar_type(ranks))
    loads = np.zeros(ranks)
    unassigned = _argsort_descending(costs)
    while len(unassigned):
        # Taking one sample at a time would be slow. So pair the next samples with the ranks in order of load, and
        # accept the pairs for as long as the one-at-a-time rule would have made the same choice. That is until a rank
        # which has just received a sample still has a lower load than the next rank in the order.
        samples = unassigned[:ranks]
        candidates = np.argsort(loads, kind="stable")[: len(samples)]
        new_loads = loads[candidates] + costs[samples]
        lowest_new_load = np.minimum.accumulate(new_loads)
        accepted = 1 + int((loads[candidates[1:]] <= lowest_new_load[:-1]).sum())

        sample_ranks[samples[:accepted]] = candidates[:accepted]
        loads[candidates[:accepted]] = new_loads[:accepted]
        unassigned = unassigned[accepted:]
    return sample_ranks


def _argsort_descending(costs: np.ndarray) -> np.ndarray:
    """Return the indices that sort non-negative costs in descending order, with the same tie-breaking on every CPU.

    A stable argsort would take ten times as long. Instead, each cost and its index are packed into one unique int64.
    """
    cost_bits = costs.astype(np.float32).view(np.int32)  # non-negative floats sort as their bit patterns do
    keys = (cost_bits.astype(np.int64) << 32) | np.arange(len(costs))
    return np.sort(keys)[::-1] & 0xFFFFFFFF
