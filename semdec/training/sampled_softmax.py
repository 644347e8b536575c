"""The rows of the table that a sampled softmax compares each label with (Jean et al., 2015).

They follow from the seed, the step and the corpus, so all ranks draw the same ones without a word to each other.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from semdec.batches.mixture import Mixture
from semdec.cluster.world import World
from semdec.models.head import Candidates
from semdec.saved.checkpoint import Draw
from semdec.terminal import progress_bar

# A larger corpus is counted on evenly spaced samples. The counts only steer the draw, which is unbiased for any.
_COUNTED_SAMPLES, _COUNTED_TOKENS = 1 << 15, 1 << 20
_SAMPLES_PER_READ = 64
_UNSEEN_SHARE = 1 / 8  # of the rows, where the seen tokens could take them all


class NegativeSampler:
    """Draws exactly `size` distinct rows, fewer than the table has. Frequent tokens are always among them."""

    def __init__(
        self, counts: np.ndarray, size: int, seed: int, device: torch.device, draw: Draw = "seen_first"
    ) -> None:
        weights, self._seed, self._rng = (counts + 0.3) ** 0.75, seed, np.random.RandomState()
        chances = _seen_first(weights, counts > 0, size) if draw == "seen_first" else _chances(weights, size)
        certain, rest = np.flatnonzero(chances == 1), np.flatnonzero(chances < 1)
        teeth, log_weights = np.arange(size - len(certain), dtype=float), -np.log(chances).astype(np.float32)
        self._certain, self._rest, self._ends, self._teeth, self._log_weights = (
            torch.from_numpy(x).to(device) for x in (certain, rest, chances[rest].cumsum()[:-1], teeth, log_weights)
        )

    def shift(self, step: int) -> float:
        """All that is random in this step's draw."""
        self._rng.seed([self._seed, step, 1])
        return self._rng.random_sample()

    def draw(self, shift: Tensor) -> Candidates:
        # Systematic sampling: lay the chances end to end, and take the rows under a randomly shifted comb.
        # Unlike a coin for each row, it gives every step the same shapes.
        drawn = self._rest[torch.searchsorted(self._ends, self._teeth + shift, right=True)]
        ids = torch.cat([self._certain, drawn]).sort().values
        return Candidates(ids, self._log_weights[ids])


def _seen_first(weights: np.ndarray, is_seen: np.ndarray, size: int) -> np.ndarray:
    """Chances that give the unseen tokens the rows that the seen ones leave, or else a small share.

    By their weights they would take nearly all the rows of a small set, whose own tokens would seldom be negatives.
    """
    seen, chances = int(is_seen.sum()), np.empty(len(weights))
    for_unseen = min(len(weights) - seen, max(size - seen, _UNSEEN_SHARE * size))
    chances[is_seen] = _chances(weights[is_seen], size - for_unseen)
    chances[~is_seen] = _chances(weights[~is_seen], for_unseen)
    return chances


def _chances(weights: np.ndarray, size: float) -> np.ndarray:
    """`min(1, c * weights)`, with the `c` that makes them add up to `size`."""
    if size >= len(weights):
        return np.ones(len(weights))
    certain, ordered = np.arange(math.ceil(size)), np.sort(weights)
    scales = (size - certain) / ordered.cumsum()[::-1][certain]  # if the first 0, 1, … rows are certain
    return np.minimum(1, scales.max() * weights)


def target_counts(data: Mixture, world: World, threads: int) -> np.ndarray:
    """(V,): how often each row of the table is a label. All ranks share the reading."""
    sampled = min(len(data.train), _COUNTED_SAMPLES)
    with world.together():
        tokens = int(data.train.entries(data.spaced(sampled)[world.rank :: world.size])["target"].sum())
    share = min(1.0, _COUNTED_TOKENS / int(world.all_reduce_sum(torch.tensor(tokens, device=world.device))))
    mine = data.spaced(max(1, round(share * sampled)))[world.rank :: world.size]
    reads = [mine[start : start + _SAMPLES_PER_READ] for start in range(0, len(mine), _SAMPLES_PER_READ)]

    def labels(numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([target[1:] for target in data.train.targets(data.train.entries(numbers))])

    counts = np.zeros(data.manifest.encoder.shape.table_rows, np.int64)
    with world.together(), ThreadPoolExecutor(threads) as pool:
        for found in progress_bar("Counting tokens", "reads", len(reads), pool.map(labels, reads)):
            np.add.at(counts, found, 1)
    return world.all_reduce_sum(torch.from_numpy(counts).to(world.device)).cpu().numpy()
