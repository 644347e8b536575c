"""The order of the samples: an endless stream of epochs, each a seeded permutation of a whole split."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np

from semdec.hashing import hashed

Shuffle = Literal["feistel", "array"]
"""How an epoch is permuted. `array` holds 8 bytes per sample, and is only for runs begun in checkpoint format 1."""

_ROUNDS = 6
_CYCLE, _GOLDEN_STRIDE = 1 << 16, 40503  # steps after which the sets' counts repeat, and 0.618 of that


@dataclass(frozen=True)
class Order:
    samples: int
    seed: int
    shuffle: Shuffle = "feistel"
    without: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The ascending numbers of samples that it never gives."""

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The sample number at each of these positions of the stream."""
        size = self.samples - len(self.without)
        epochs, places = np.divmod(positions, size)
        if self.shuffle == "feistel":
            places = _feistel(places, size, hashed(self.seed, epochs))
        else:
            for epoch in np.unique(epochs).tolist():
                places[epochs == epoch] = _array(size, self.seed, epoch)[places[epochs == epoch]]
        return skipping(places, self.without)

    def of_step(self, step: int, batch_size: int) -> np.ndarray:
        """Steps count from 1."""
        return self.at((step - 1) * batch_size + np.arange(batch_size))


class MixedOrder:
    """Several streams in one. Each step has each stream's share of its samples, rounded up or down.

    The shares lie end to end on a batch, and the lines between them move by a fraction of a sample from step to step.
    """

    def __init__(self, orders: list[Order], shares: np.ndarray, batch_size: int) -> None:
        self._orders, self._batch_size = orders, batch_size
        shifts = (np.arange(_CYCLE) * _GOLDEN_STRIDE % _CYCLE + 0.5) / _CYCLE
        self._ends = (batch_size * shares.cumsum() + shifts[:, None]).astype(np.int64)
        """(cycle, streams): where in each step a stream's samples end,"""
        self._taken = np.diff(self._ends, prepend=0).cumsum(0)
        """and how many it has given by then."""

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Sample numbers, which count through the streams' splits."""
        steps, slots = np.divmod(positions, self._batch_size)
        cycles, steps = np.divmod(steps, _CYCLE)
        owners = (self._ends[steps] <= slots[:, None]).sum(1)
        numbers = cycles * self._taken[-1, owners] + self._taken[steps, owners] - self._ends[steps, owners] + slots
        start = 0
        for at, order in enumerate(self._orders):
            numbers[owners == at] = start + order.at(numbers[owners == at])
            start += order.samples
        return numbers


def skipping(places: np.ndarray, without: np.ndarray) -> np.ndarray:
    """The numbers at these places of 0, 1, 2 and so on, if those ascending ones are left out."""
    return places + np.searchsorted(without - np.arange(len(without)), places, side="right")


def _feistel(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """A Feistel network permutes a power of four. A number past `size` goes through it again (cycle walking)."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    numbers, walking, half = places.astype(np.uint64), np.arange(len(places)), (1 << bits) - 1
    while len(walking):
        left, right = numbers[walking] >> bits, numbers[walking] & half
        for round_ in range(_ROUNDS):
            left, right = right, left ^ hashed(keys[walking] + (right << 8 | round_)) & half
        numbers[walking] = left << bits | right
        walking = walking[numbers[walking] >= size]
    return numbers.astype(np.int64)


@lru_cache(maxsize=3)  # two epochs, and the validation split
def _array(samples: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes. It makes no such promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(samples)
