"""The negative sampler of the sampled softmax (Jean et al., 2015), and the token counts that it needs.

A step's negatives depend only on the seed, the step and the corpus, so all ranks draw the same ones without
communicating.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from semdec.batches.mixture import Mixture
from semdec.batches.order import Sampling
from semdec.cluster.world import World
from semdec.models.head import Candidates
from semdec.saved.checkpoint import NegativeDistribution
from semdec.terminal import progress_bar

# Past these limits, tokens are counted on some of the samples only. The softmax's normalizer is estimated without
# bias whatever the counts are.
_MAX_COUNTED_SAMPLES = 1 << 15
_MAX_COUNTED_TOKENS = 1 << 20
_SAMPLES_PER_READ = 64
_MIN_UNSEEN_SHARE = 1 / 8  # the fraction of each draw that is reserved for tokens with a count of 0


class NegativeSampler:
    """A `NegativeSampler` draws exactly `num_negatives` unique token ids per step, fewer than the vocabulary has.

    A token's probability of being drawn grows with its count, and the most frequent tokens are always drawn.

    It uses systematic sampling: each token gets an interval as long as its probability, the intervals are laid end to
    end, and the tokens at the points `offset + 0, offset + 1, ...` are drawn. Unlike an independent draw per token,
    this gives every step the same shapes.
    """

    def __init__(
        self,
        counts: np.ndarray,
        num_negatives: int,
        seed: int,
        device: torch.device,
        draw: NegativeDistribution = "seen_first",
    ) -> None:
        self._seed = seed
        self._rng = np.random.RandomState()

        weights = (counts + 0.3) ** 0.75
        if draw == "seen_first":
            probabilities = _seen_first_probabilities(weights, counts > 0, num_negatives)
        else:
            probabilities = _inclusion_probabilities(weights, num_negatives)
        certain_ids = np.flatnonzero(probabilities == 1)
        uncertain_ids = np.flatnonzero(probabilities < 1)
        interval_boundaries = probabilities[uncertain_ids].cumsum()[:-1]
        points = np.arange(num_negatives - len(certain_ids), dtype=float)
        log_weights = -np.log(probabilities).astype(np.float32)

        self._certain_ids = torch.from_numpy(certain_ids).to(device)
        self._uncertain_ids = torch.from_numpy(uncertain_ids).to(device)
        self._interval_boundaries = torch.from_numpy(interval_boundaries).to(device)
        self._points = torch.from_numpy(points).to(device)
        self._log_weights = torch.from_numpy(log_weights).to(device)

    def random_offset(self, step: int) -> float:
        """Return this step's offset in [0, 1), which is the only random input of `draw`."""
        self._rng.seed([self._seed, step, 1])
        return self._rng.random_sample()

    def draw(self, offset: Tensor) -> Candidates:
        """Return the drawn token ids in ascending order, with their log importance weights."""
        intervals = torch.searchsorted(self._interval_boundaries, self._points + offset, right=True)
        ids = torch.cat([self._certain_ids, self._uncertain_ids[intervals]]).sort().values
        return Candidates(ids, self._log_weights[ids])


def _seen_first_probabilities(weights: np.ndarray, is_seen: np.ndarray, num_negatives: int) -> np.ndarray:
    """Return inclusion probabilities that favour the tokens that occur in the corpus.

    Unseen tokens get the part of the draw that the seen ones cannot fill, and at least `_MIN_UNSEEN_SHARE` of it. By
    weight alone they would fill nearly the whole draw for a small corpus, whose tokens would then rarely be negatives.
    """
    num_seen = int(is_seen.sum())
    num_unseen = len(weights) - num_seen
    unseen_draws = min(num_unseen, max(num_negatives - num_seen, _MIN_UNSEEN_SHARE * num_negatives))
    probabilities = np.empty(len(weights))
    probabilities[is_seen] = _inclusion_probabilities(weights[is_seen], num_negatives - unseen_draws)
    probabilities[~is_seen] = _inclusion_probabilities(weights[~is_seen], unseen_draws)
    return probabilities


def _inclusion_probabilities(weights: np.ndarray, total: float) -> np.ndarray:
    """Return `min(1, scale * weights)`, with the scale that makes the result sum to `total`."""
    if total >= len(weights):
        return np.ones(len(weights))
    # For each k, find the scale on the assumption that the k largest weights are capped at 1. The largest is correct.
    num_capped = np.arange(math.ceil(total))
    uncapped_weight = np.sort(weights).cumsum()[::-1][num_capped]
    scales = (total - num_capped) / uncapped_weight
    return np.minimum(1, scales.max() * weights)


def count_target_tokens(data: Mixture, world: World, threads: int, sampling: Sampling = "random") -> np.ndarray:
    """Count how often each vocabulary entry is a label in the training data. All ranks call this and split the work."""
    sample_numbers = data.pick_samples(_num_samples_to_count(data, world, sampling), sampling)[world.rank :: world.size]
    read_starts = range(0, len(sample_numbers), _SAMPLES_PER_READ)
    reads = [sample_numbers[start : start + _SAMPLES_PER_READ] for start in read_starts]

    def read_labels(numbers: np.ndarray) -> np.ndarray:
        targets = data.train.read_targets(data.train.entries(numbers))
        return np.concatenate([target[1:] for target in targets])  # BOS is not a label

    vocabulary_size = data.manifest.encoder.shape.table_rows
    counts = np.zeros(vocabulary_size, np.int64)
    with world.fail_together(), ThreadPoolExecutor(threads) as pool:
        for labels in progress_bar("Counting tokens", "reads", len(reads), pool.map(read_labels, reads)):
            np.add.at(counts, labels, 1)
    return world.all_reduce_sum(torch.from_numpy(counts).to(world.device)).cpu().numpy()


def _num_samples_to_count(data: Mixture, world: World, sampling: Sampling) -> int:
    """Return how many samples stay within the limits on counted samples and tokens. All ranks must call this."""
    num_samples = min(len(data.train), _MAX_COUNTED_SAMPLES)
    with world.fail_together():
        rank_entries = data.train.entries(data.pick_samples(num_samples, sampling)[world.rank :: world.size])
        rank_tokens = int(rank_entries["target"].sum())
    total_tokens = int(world.all_reduce_sum(torch.tensor(rank_tokens, device=world.device)))
    fraction = min(1.0, _MAX_COUNTED_TOKENS / total_tokens)
    return max(1, round(fraction * num_samples))
