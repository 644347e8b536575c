"""The contamination check finds the validation samples that a run has also trained on."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.batches.mixture import held_out_problems
from semdec.shards.channels import centre_and_scale
from semdec.shards.samples import Sample
from semdec.shards.split import ShardSet, Split, isin_sorted
from semdec.terminal import progress_bar

_SAMPLES_PER_READ = 64
_MAX_CANDIDATE_BYTES = 1 << 30  # The search for near duplicates is skipped if it would have to read more.
_SAMPLES_FOR_SCALE = 256
_NUM_PROJECTIONS = 32  # Distances between Data A vectors are estimated along this many random directions.
# This distance is in units of each channel's scale. Rounding to bf16 moves a typical embedding by a tenth of it.
_DUPLICATE_DISTANCE = 0.05


def find_contaminated(
    train_sets: Sequence[ShardSet], val_split: Split, val_entries: np.ndarray, skips_held_out: bool
) -> np.ndarray:
    """Return the indices in `val_entries` of the samples that also occur in the training splits.

    A sample occurs there if a training sample has the same problem, or has the same solution and source length and
    nearly the same input. `skips_held_out` says whether training left out the problems that any of the sets holds
    out for validation.
    """
    folder, manifest = train_sets[0]
    train_split = Split(folder, manifest, "train", extra_sets=train_sets[1:])
    held_out = held_out_problems(train_sets if skips_held_out else [])

    def matching_train_entries(entries: np.ndarray, key: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the index entries of the training samples that have the same key as any of `entries`."""
        keys = np.unique(key(entries))
        numbers = train_split.find_samples(
            lambda index: isin_sorted(key(index), keys) & ~isin_sorted(index["problem"], held_out)
        )
        return train_split.entries(numbers)

    same_problem = matching_train_entries(val_entries, key=itemgetter("problem"))
    is_contaminated = np.isin(val_entries["problem"], same_problem["problem"])

    # The index narrows the search for near duplicates, so that few training samples have to be read.
    remaining = np.flatnonzero(~is_contaminated)
    candidates = matching_train_entries(val_entries[remaining], key=_solution_and_length)
    if 0 < candidates["size"].sum() <= _MAX_CANDIDATE_BYTES:
        is_contaminated[remaining] = _has_near_duplicate(val_split, val_entries[remaining], train_split, candidates)
    return np.flatnonzero(is_contaminated)


def _has_near_duplicate(
    val_split: Split, val_entries: np.ndarray, train_split: Split, train_entries: np.ndarray
) -> np.ndarray:
    """Return a mask of the validation samples that nearly equal one of the given training samples."""
    sketch = _make_sketcher(train_split)
    val_sketches = np.stack([sketch(sample) for sample in _read_samples(val_split, val_entries)])
    val_keys = _solution_and_length(val_entries)
    train_keys = _solution_and_length(train_entries)
    val_indices_by_key = {key: np.flatnonzero(val_keys == key) for key in np.unique(train_keys).tolist()}

    has_duplicate = np.zeros(len(val_entries), bool)
    for key, train_sample in zip(train_keys.tolist(), _read_samples(train_split, train_entries), strict=True):
        indices = val_indices_by_key[key]
        squared_distances = np.square(val_sketches[indices] - sketch(train_sample)).mean(1)
        has_duplicate[indices] |= squared_distances < _DUPLICATE_DISTANCE**2
    return has_duplicate


def _solution_and_length(entries: np.ndarray) -> np.ndarray:
    """Return one key per sample that combines its solution's hash with its source length."""
    return entries["solution"] + entries["source"].astype(np.uint64)


def _make_sketcher(split: Split) -> Callable[[Sample], np.ndarray]:
    """Return a function that maps a sample to a short vector, such that near duplicates get nearby vectors.

    Text is sketched by a hash of its token ids. Other inputs have no ids, so their Data A is randomly projected.
    """
    if split.manifest.encoder.has_token_ids:
        # The shift leaves 52 bits, which a float holds exactly.
        return lambda sample: np.array([xxh3_64_intdigest(sample.source.tobytes()) >> 12], float)

    entries = split.entries(split.evenly_spaced(min(len(split), _SAMPLES_FOR_SCALE)))
    data_a = np.array([sample.a for sample in _read_samples(split, entries)], float)
    _, channel_scales = centre_and_scale(data_a)
    width = len(channel_scales)
    directions = np.random.RandomState(0).normal(size=(width, _NUM_PROJECTIONS))
    projection = directions / (channel_scales[:, None] * width**0.5)
    return lambda sample: sample.a @ projection


def _read_samples(split: Split, entries: np.ndarray) -> Iterator[Sample]:
    chunks = [entries[start : start + _SAMPLES_PER_READ] for start in range(0, len(entries), _SAMPLES_PER_READ)]
    for chunk in progress_bar("Finding repeats", "reads", len(chunks), chunks):
        yield from split.read_entries(chunk)
