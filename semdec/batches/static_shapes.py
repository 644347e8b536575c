"""`torch.compile` and CUDA graphs require every micro-batch to have the same shapes. This module chooses those shapes.

The choice affects only speed and memory, and never the result. Large shapes waste time on padding. Small shapes need
more micro-batches, and a step that has a sample too long for them runs eagerly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from semdec.batches.lengths import Lengths, count_tokens, sample_lengths, unstack_lengths

_Count = TypeVar("_Count", int, np.ndarray)

# The shapes are chosen by simulating enough steps to draw this many samples, within these limits.
_SIMULATED_SAMPLES = 1 << 18
_MIN_SIMULATED_STEPS = 8
_MAX_SIMULATED_STEPS = 256

# Each token capacity is large enough for this share of the steps. The other steps take one more micro-batch, which
# costs less than more padding in every step.
_CAPACITY_QUANTILE = 0.98

# A sequence is an outlier if it exceeds, by more than a headroom factor, the length that this share of the steps stays
# within. A dataset with a short tail thus has no outliers. A step with an outlier runs eagerly, which costs less than
# leaving room for the outlier in every step.
_OUTLIER_FREE_SHARE = 0.9
_HEADROOM = 2
_HEADROOM_WITH_BINS = 1.25  # flash attention skips padding, but a copy head computes on all the padding in its bins

_TOKEN_MULTIPLE = 16
_MAX_OPEN_BINS = 12  # `first_fit` tries only this many of the newest bins, because older bins are nearly full

SplitAmongRanks = Callable[[np.ndarray], list[np.ndarray]]
"""A function that takes the index entries of a global batch, and returns each rank's entries."""


@dataclass(frozen=True)
class StaticShapes:
    """`StaticShapes` gives the sizes to which every micro-batch of a job is padded."""

    samples: int
    """The maximum number of samples in a micro-batch."""
    tokens: Lengths[int]
    """The number of tokens of each kind in a micro-batch, including padding."""
    max_lengths: Lengths[int]
    """The maximum length of a single sequence of each kind."""
    bytes: int
    """The maximum total size of a micro-batch's samples, as they are stored in their tars."""
    bins: int
    """The number of bins in a micro-batch, or 0 if the model has no copy head.

    A copy head works on a padded 2-D batch, and a bin is one row of that batch. A bin has room for the longest answer
    and the longest problem, so several short samples can share it.
    """
    rank_samples: int
    """The maximum number of samples in all of a rank's micro-batches in one step."""
    passes: int
    """The number of micro-batches that a rank runs in a typical step."""

    @staticmethod
    def measure(
        entries: np.ndarray, batch_size: int, micro_tokens: int, split_among_ranks: SplitAmongRanks, has_copy_head: bool
    ) -> "StaticShapes":
        """Choose static shapes by simulating steps whose samples are drawn from these index entries.

        The simulation does not use the run's own seed, so a resumed job gets the shapes that it has compiled before.
        """
        headroom = _HEADROOM_WITH_BINS if has_copy_head else _HEADROOM
        longest = _max_sequence_lengths(sample_lengths(entries), batch_size, micro_tokens, headroom)
        is_within_limits = (sample_lengths(entries) <= longest).all(1)
        if is_within_limits.any():
            entries = entries[is_within_limits]

        steps = _simulate_steps(entries, batch_size, split_among_ranks)
        max_rank_samples = max(len(rank_entries) for step in steps for rank_entries in step)
        passes, token_capacity = _choose_passes(steps, micro_tokens, max_rank_samples)
        token_capacity = _round_up(np.maximum(token_capacity, longest))

        byte_totals = _running_totals(steps, lambda rank_entries: rank_entries["size"].astype(np.int64).cumsum())
        max_bytes = max(_peak_per_step(byte_totals, passes).max(), entries["size"].max())

        bins = 0
        if has_copy_head:
            bin_totals = _running_totals(steps, lambda rank_entries: _bins_in_use(rank_entries, longest))
            bins = max(1, int(_capacity(bin_totals, passes)))

        # The limits on bytes and on a rank's samples cost no compute, so both get a generous margin.
        return StaticShapes(
            samples=math.ceil(max_rank_samples / passes),
            tokens=Lengths._make(token_capacity.tolist()),
            max_lengths=longest,
            bytes=2 * int(max_bytes),
            bins=bins,
            rank_samples=min(batch_size, max_rank_samples + max_rank_samples // 2 + 2),
            passes=passes,
        )

    @staticmethod
    def from_json(values: dict[str, Any]) -> "StaticShapes":
        """Rebuild static shapes from their `vars`, after JSON has turned each `Lengths` into a list."""
        fields = dict(values)
        for name, value in values.items():
            if isinstance(value, list):
                fields[name] = Lengths._make(value)
        return StaticShapes(**fields)

    def fill_micro_batch(self, entries: np.ndarray) -> tuple[int, np.ndarray]:
        """Take samples from the start of `entries` until the next one does not fit in a micro-batch.

        Return the number of samples taken, and the bin of each. Without a copy head, every sample's bin is 0.
        """
        entries = entries[: self.samples]
        lengths = sample_lengths(entries)
        fits = (lengths <= self.max_lengths).all(1)
        fits &= (lengths.cumsum(0) <= self.tokens).all(1)
        fits &= entries["size"].cumsum() <= self.bytes
        if self.bins:
            bins = first_fit(lengths, self.max_lengths)
            fits &= bins < self.bins
        else:
            bins = np.zeros(len(entries), int)
        count = len(entries) if fits.all() else int(fits.argmin())
        return count, bins[:count]


def first_fit(lengths: np.ndarray, longest: Sequence[int]) -> np.ndarray:
    """Put each sample in the first bin that has room for both its answer and its problem, and return the bins (N,).

    `lengths` is a lengths array (N, 4), and `longest` gives the size of a bin in the same order.
    """
    columns = unstack_lengths(lengths)
    limits = Lengths._make(map(int, longest))
    if columns.retokenized.any():  # a copy head reads the retokenized source if there is one
        problem_lengths = columns.retokenized
        problem_limit = limits.retokenized
    else:
        problem_lengths = columns.source
        problem_limit = limits.source
    # The decoder puts one prefix position before each answer.
    answer_lengths = columns.labels + 1
    answer_limit = limits.labels + 1

    sample_bins: list[int] = []
    answer_room: list[int] = []
    problem_room: list[int] = []
    for answer_length, problem_length in zip(answer_lengths.tolist(), problem_lengths.tolist(), strict=True):
        bin_count = len(answer_room)
        i = max(0, bin_count - _MAX_OPEN_BINS)
        while i < bin_count and (answer_length > answer_room[i] or problem_length > problem_room[i]):
            i += 1
        if i == bin_count:
            answer_room.append(answer_limit)
            problem_room.append(problem_limit)
        answer_room[i] -= answer_length
        problem_room[i] -= problem_length
        sample_bins.append(i)
    return np.array(sample_bins, int)


def _max_sequence_lengths(lengths: np.ndarray, batch_size: int, micro_tokens: int, headroom: float) -> Lengths[int]:
    """Return the greatest length of each kind in a lengths array, ignoring outliers."""
    # If each sample is within a length with probability p, then a whole batch is within it with p ** batch_size.
    sample_quantile = _OUTLIER_FREE_SHARE ** (1 / batch_size)
    outlier_threshold = headroom * np.quantile(lengths, sample_quantile, axis=0, method="higher")
    maxima = lengths.max(0, where=lengths <= outlier_threshold, initial=1).clip(max=_round_up(micro_tokens))
    longest = Lengths._make(maxima.tolist())
    # A GPU's attention kernel accepts a bias only if the number of keys is a multiple of 8.
    return longest._replace(source=_round_up(longest.source), retokenized=_round_up(longest.retokenized))


def _round_up(tokens: _Count) -> _Count:
    return tokens + -tokens % _TOKEN_MULTIPLE


_PerStepAndRank = list[list[np.ndarray]]
"""An array for each rank in each simulated step. A rank that gets no samples in a step is left out."""


def _simulate_steps(entries: np.ndarray, batch_size: int, split_among_ranks: SplitAmongRanks) -> _PerStepAndRank:
    """Draw random batches from these index entries, and return each rank's entries in each batch."""
    rng = np.random.RandomState(0)
    step_count = min(_MAX_SIMULATED_STEPS, max(_MIN_SIMULATED_STEPS, _SIMULATED_SAMPLES // batch_size))
    steps = []
    for _ in range(step_count):
        batch = entries[rng.randint(len(entries), size=batch_size)]
        steps.append([rank_entries for rank_entries in split_among_ranks(batch) if len(rank_entries)])
    return steps


def _choose_passes(steps: _PerStepAndRank, micro_tokens: int, max_passes: int) -> tuple[int, np.ndarray]:
    """Return the fewest micro-batches per rank that keep each within `micro_tokens`, and their token capacity (4,)."""
    token_totals = _running_totals(steps, lambda rank_entries: sample_lengths(rank_entries).cumsum(0))
    busiest_rank_tokens = [max(count_tokens(rank_totals[-1]) for rank_totals in step) for step in token_totals]
    lower_bound = int(np.median(busiest_rank_tokens)) // micro_tokens
    passes = min(max_passes, max(1, lower_bound))
    while True:
        token_capacity = _capacity(token_totals, passes)
        if count_tokens(token_capacity) <= micro_tokens or passes == max_passes:
            return passes, token_capacity
        passes += 1


def _running_totals(steps: _PerStepAndRank, accumulate: Callable[[np.ndarray], np.ndarray]) -> _PerStepAndRank:
    """Apply `accumulate` to each rank's entries. It returns how much of a resource is in use after each sample."""
    return [[accumulate(rank_entries) for rank_entries in step] for step in steps]


def _bins_in_use(entries: np.ndarray, longest: Lengths[int]) -> np.ndarray:
    """Return the number of bins that are in use after each of these samples is added."""
    return np.maximum.accumulate(first_fit(sample_lengths(entries), longest)) + 1


def _capacity(totals: _PerStepAndRank, passes: int) -> np.ndarray:
    """Return the amount of a resource that is enough for every micro-batch in nearly all steps."""
    return np.quantile(_peak_per_step(totals, passes), _CAPACITY_QUANTILE, axis=0, method="higher")


def _peak_per_step(totals: _PerStepAndRank, passes: int) -> np.ndarray:
    """Return, for each step, the largest amount of a resource that any micro-batch uses.

    Each rank's samples are cut into `passes` micro-batches with equal numbers of samples.
    """
    peaks = []
    for step in totals:
        usage = []
        for rank_totals in step:
            ends = np.arange(1, passes + 1) * len(rank_totals) // passes
            totals_at_ends = rank_totals[ends[ends > 0] - 1]
            usage.append(np.diff(totals_at_ends, axis=0, prepend=0))
        peaks.append(np.concatenate(usage).max(0))
    return np.array(peaks)
