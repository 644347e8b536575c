"""The rows of the table that a sampled softmax compares each label with (Jean et al., 2015).

They follow from the seed, the step and the corpus, so all ranks draw the same ones without a word to each other.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from semdec.batches.mixture import Mixture
from semdec.models.head import Candidates
from semdec.packed import to_device
from semdec.progress_bar import progress_bar
from semdec.world import World

# A larger corpus is counted on evenly spaced samples. The counts only steer the draw, which is unbiased for any.
_COUNTED_SAMPLES, _COUNTED_TOKENS = 1 << 15, 1 << 20
_SAMPLES_PER_READ = 64


class Proposal:
    """Draws exactly `size` distinct rows, fewer than the table has. Frequent tokens are always among them."""

    def __init__(self, counts: np.ndarray, size: int, seed: int) -> None:
        self.chances, self._seed = _chances((counts + 0.3) ** 0.75, size), seed
        self._certain, self._rest = np.flatnonzero(self.chances == 1), np.flatnonzero(self.chances < 1)
        self._ends, self._draws = self.chances[self._rest].cumsum(), size - len(self._certain)

    def draw(self, step: int, device: torch.device) -> Candidates:
        # Systematic sampling: lay the chances end to end, and take the rows under a randomly shifted comb.
        # Unlike a coin for each row, it gives every step the same shapes.
        comb = np.arange(self._draws) + np.random.RandomState([self._seed, step, 1]).random_sample()
        drawn = self._rest[np.searchsorted(self._ends[:-1], comb, side="right")]
        ids = np.sort(np.concatenate([self._certain, drawn]))
        return Candidates(to_device(ids, device), to_device(-np.log(self.chances[ids]).astype(np.float32), device))


def _chances(weights: np.ndarray, size: int) -> np.ndarray:
    """`min(1, c * weights)`, with the `c` that makes them add up to `size`."""
    ordered = np.sort(weights)[::-1]
    scales = (size - np.arange(size)) / ordered[::-1].cumsum()[::-1][:size]  # if the first 0, 1, … rows are certain
    return np.minimum(1, scales.max() * weights)


def target_counts(data: Mixture, world: World, threads: int) -> np.ndarray:
    """(V,): how often each row of the table is a label. All ranks share the reading."""
    sampled = min(len(data), _COUNTED_SAMPLES)
    with world.together():
        tokens = int(data.entries(data.spaced(sampled)[world.rank :: world.size])["target"].sum())
    share = min(1.0, _COUNTED_TOKENS / int(world.sum(torch.tensor(tokens, device=world.device))))
    mine = data.spaced(max(1, round(share * sampled)))[world.rank :: world.size]
    reads = [mine[start : start + _SAMPLES_PER_READ] for start in range(0, len(mine), _SAMPLES_PER_READ)]

    def labels(numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([sample.target[1:] for sample in data.fetch(data.entries(numbers))])

    counts = np.zeros(data.manifest.encoder.shape.table_rows, np.int64)
    with world.together(), ThreadPoolExecutor(threads) as pool:
        for found in progress_bar("Counting tokens", "reads", len(reads), pool.map(labels, reads)):
            np.add.at(counts, found, 1)
    return world.sum(torch.from_numpy(counts).to(world.device)).cpu().numpy()
