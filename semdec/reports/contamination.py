"""The contamination check finds the validation samples that a run, or a run that it started from, has trained on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.batches.mixture import held_out_problems
from semdec.batches.order import random_sample
from semdec.errors import SemdecError
from semdec.saved.lineage import trace_lineage
from semdec.saved.model_folder import ModelFolder, find_whole_mixture
from semdec.shards.channels import centre_and_scale
from semdec.shards.split import ShardSet, Split, isin_sorted
from semdec.terminal import progress_bar

_SAMPLES_PER_READ = 256
_SAMPLES_FOR_SCALE = 256
_NUM_PROJECTIONS = 32  # Distances between Data A vectors are estimated along this many random directions.
# This distance is in units of each channel's scale. Rounding to bf16 moves a typical embedding by a tenth of it.
_DUPLICATE_DISTANCE = 0.05


class Contamination(NamedTuple):
    """A `Contamination` lists the validation samples that a model is known to have trained on."""

    indices: list[int]
    is_complete: bool
    """Whether all of the model's training data was searched. If not, it may have trained on more of the samples."""


def find_contamination(model: ModelFolder, val_folder: str, val_split: Split, val_entries: np.ndarray) -> Contamination:
    """Search the local shards of the model's run and of all its ancestors for the samples in `val_entries`."""
    lineage = trace_lineage(model)
    is_contaminated = np.zeros(len(val_entries), bool)
    num_searched = 0
    for fingerprint in lineage.fingerprints:
        if train_sets := find_whole_mixture(fingerprint, [*lineage.shard_paths, val_folder]):
            with suppress(SemdecError):  # The training split may have been deleted.
                is_contaminated |= _is_in_training(list(train_sets.items()), val_split, val_entries)
                num_searched += 1
    return Contamination(np.flatnonzero(is_contaminated).tolist(), num_searched == len(lineage.fingerprints))


def _is_in_training(train_sets: Sequence[ShardSet], val_split: Split, val_entries: np.ndarray) -> np.ndarray:
    """Return a mask of the samples in `val_entries` that also occur among those that a mixture trains on.

    A sample occurs there if a training sample has the same problem, or has the same solution and source length and
    nearly the same input.
    """
    folder, manifest = train_sets[0]
    train_split = Split(folder, manifest, "train", extra_sets=train_sets[1:])
    held_out = held_out_problems(train_sets)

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
    if len(candidates):
        is_contaminated[remaining] = _has_near_duplicate(val_split, val_entries[remaining], train_split, candidates)
    return is_contaminated


def _has_near_duplicate(
    val_split: Split, val_entries: np.ndarray, train_split: Split, train_entries: np.ndarray
) -> np.ndarray:
    """Return a mask of the validation samples that nearly equal one of the given training samples."""
    array_name = "source" if train_split.manifest.encoder.has_token_ids else "a"
    sketch = _sketch_token_ids if array_name == "source" else _make_sketcher(train_split)
    val_sketches = np.stack([sketch(array) for array in _read_arrays(val_split, val_entries, array_name)])
    val_keys = _solution_and_length(val_entries)
    train_keys = _solution_and_length(train_entries)
    val_indices_by_key = {key: np.flatnonzero(val_keys == key) for key in np.unique(train_keys).tolist()}

    has_duplicate = np.zeros(len(val_entries), bool)
    for key, array in zip(train_keys.tolist(), _read_arrays(train_split, train_entries, array_name), strict=True):
        indices = val_indices_by_key[key]
        squared_distances = np.square(val_sketches[indices] - sketch(array)).mean(1)
        has_duplicate[indices] |= squared_distances < _DUPLICATE_DISTANCE**2
    return has_duplicate


def _solution_and_length(entries: np.ndarray) -> np.ndarray:
    """Return one key per sample that combines its solution's hash with its source length."""
    return entries["solution"] + entries["source"].astype(np.uint64)


def _sketch_token_ids(ids: np.ndarray) -> np.ndarray:
    """Map a text's token ids to a vector of one number, which is far from that of any other ids."""
    return np.array([xxh3_64_intdigest(ids.tobytes()) >> 12], float)  # The shift leaves the 52 bits that a float holds.


def _make_sketcher(split: Split) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that randomly projects Data A to a short vector, so that near duplicates get nearby vectors."""
    entries = split.entries(np.unique(random_sample(len(split), _SAMPLES_FOR_SCALE)))
    _, channel_scales = centre_and_scale(np.array(split.read_problem_array(entries, "a"), float))
    width = len(channel_scales)
    directions = np.random.RandomState(0).normal(size=(width, _NUM_PROJECTIONS))
    projection = directions / (channel_scales[:, None] * width**0.5)
    return lambda data_a: data_a @ projection


def _read_arrays(split: Split, entries: np.ndarray, name: str) -> Iterator[np.ndarray]:
    """Yield one array of each sample. Data B is most of a sample's bytes, and is never read."""
    chunks = [entries[start : start + _SAMPLES_PER_READ] for start in range(0, len(entries), _SAMPLES_PER_READ)]
    for chunk in progress_bar("Finding repeats", "reads", len(chunks), chunks):
        yield from split.read_problem_array(chunk, name)
