"""Training reads an endless sequence of epochs, each of which is a seeded permutation of the samples.

The sample at any position of that sequence is computed directly, so a data loader has no state to save.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from semdec.hashing import hash_integers

Shuffle = Literal["feistel", "array"]
"""The way in which an epoch is permuted.

"feistel" needs no memory. "array" stores the permutation at 8 bytes per sample, and is only used to resume a run whose
first checkpoint had format 1.
"""

Sampling = Literal["random", "even"]
"""The way in which a job picks the training samples that it measures, such as those whose tokens it counts.

"even" takes them at equal intervals, which can miss every second row. It is only used to resume a run that began so.
"""

_FEISTEL_ROUNDS = 6

# `MixedOrder` repeats its per-step sample counts after this many steps.
_CYCLE_STEPS = 1 << 16
# The cycle's length divided by the golden ratio. Multiples of this stride cover the cycle evenly.
_GOLDEN_STRIDE = 40503


@dataclass(frozen=True)
class Order:
    """An `Order` is the endless shuffled sequence of the samples of one split."""

    samples: int
    """The number of samples in the split."""
    seed: int
    shuffle: Shuffle = "feistel"
    excluded: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The sorted numbers of the samples that are left out of every epoch."""

    def sample_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of the sample at each of these positions in the sequence."""
        epoch_size = self.samples - len(self.excluded)
        epochs, indices = np.divmod(positions, epoch_size)
        if self.shuffle == "feistel":
            indices = _feistel_permute(indices, epoch_size, keys=hash_integers(self.seed, epochs))
        else:
            for epoch in np.unique(epochs).tolist():
                in_epoch = epochs == epoch
                indices[in_epoch] = _stored_permutation(epoch_size, self.seed, epoch)[indices[in_epoch]]
        return skip_excluded(indices, self.excluded)

    def batch_numbers(self, step: int, batch_size: int) -> np.ndarray:
        """Return the numbers of the samples in a step's batch. Steps count from 1."""
        return self.sample_numbers((step - 1) * batch_size + np.arange(batch_size))


class MixedOrder:
    """A `MixedOrder` interleaves several orders, so that each fills a fixed fraction of every batch.

    A batch is divided into one segment for each order, in proportion to the mixture weights. The segments' boundaries
    are shifted by a fraction of a sample, which differs from step to step, and then rounded down. So each order's count
    in a step is within one sample of its weight, and is right on average.
    """

    def __init__(self, orders: list[Order], weights: np.ndarray, batch_size: int) -> None:
        self._orders = orders
        self._batch_size = batch_size
        shifts = (np.arange(_CYCLE_STEPS) * _GOLDEN_STRIDE % _CYCLE_STEPS + 0.5) / _CYCLE_STEPS
        self._segment_ends = (batch_size * weights.cumsum() + shifts[:, None]).astype(np.int64)
        """The batch index at which each order's segment ends, with the shape (steps in a cycle, orders)."""
        self._cumulative_counts = np.diff(self._segment_ends, prepend=0).cumsum(0)
        """The number of samples that each order has supplied by the end of each step, with the same shape."""

    def sample_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of the sample at each of these positions. The numbers count through all the splits."""
        steps, batch_indices = np.divmod(positions, self._batch_size)
        cycles, cycle_steps = np.divmod(steps, _CYCLE_STEPS)
        order_ids = (self._segment_ends[cycle_steps] <= batch_indices[:, None]).sum(1)

        # A sample's position within its order is counted back from the end of its segment.
        counts_per_cycle = self._cumulative_counts[-1, order_ids]
        count_after_step = cycles * counts_per_cycle + self._cumulative_counts[cycle_steps, order_ids]
        distance_to_segment_end = self._segment_ends[cycle_steps, order_ids] - batch_indices
        order_positions = count_after_step - distance_to_segment_end

        numbers = np.empty_like(order_positions)
        first_number = 0
        for order_id, order in enumerate(self._orders):
            in_order = order_ids == order_id
            numbers[in_order] = first_number + order.sample_numbers(order_positions[in_order])
            first_number += order.samples
        return numbers


def random_sample(size: int, count: int) -> np.ndarray:
    """Return `count` numbers below `size` in a fixed random order, so that no order of the rows can bias them.

    A number is repeated only after all the others have been returned.
    """
    return Order(size, seed=0).sample_numbers(np.arange(count if size else 0))


def skip_excluded(indices: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Index into the sequence 0, 1, 2, ... from which the sorted numbers `excluded` have been removed."""
    kept_before_each_excluded = excluded - np.arange(len(excluded))
    return indices + np.searchsorted(kept_before_each_excluded, indices, side="right")


def _feistel_permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Map each index through the pseudorandom permutation of `range(size)` that its key selects.

    A Feistel network permutes the integers below a power of four. A result that is not below `size` is passed through
    the network again until it is, which is known as cycle walking.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    values = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & half_mask
        for round_number in range(_FEISTEL_ROUNDS):
            round_output = hash_integers(keys[pending] + ((right << 8) | round_number)) & half_mask
            left, right = right, left ^ round_output
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@lru_cache(maxsize=3)  # a batch can span two training epochs, and validation has its own permutation
def _stored_permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy guarantees that the output of RandomState never changes. It gives no such guarantee for Generator.
    return np.random.RandomState([seed, epoch]).permutation(size)
