"""Which validation samples a run has trained on: by their problem, or by their answer and nearly their features."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter

import numpy as np

from semdec.batches.mixture import problems_held_out
from semdec.progress_bar import progress_bar
from semdec.shards.channels import centre_and_scale
from semdec.shards.samples import Sample
from semdec.shards.split import Split

_AT_ONCE = 64
_NEAR = 0.05  # of a channel's scale. Rounding to bf16 moves a usual embedding by a tenth of that


def seen_in(training: list[Split], val: Split, entries: np.ndarray) -> np.ndarray:
    """Places in these entries. Only training samples with the solution and the length of one of them are read."""
    held_out = problems_held_out(training)

    def trained(split: Split, field: Callable[[np.ndarray], np.ndarray], wanted: np.ndarray) -> np.ndarray:
        return split.where(lambda index: np.isin(field(index), wanted) & ~np.isin(index["problem"], held_out))

    same = [split.entries(trained(split, itemgetter("problem"), entries["problem"]))["problem"] for split in training]
    seen = np.isin(entries["problem"], np.concatenate(same))
    left, keys = np.flatnonzero(~seen), _keys(entries)
    twins = [trained(split, _keys, keys[left]) for split in training]
    if any(map(len, twins)):
        ours, places = [_features(sample) for sample in _samples(val, entries["number"][left])], defaultdict(list)
        for at, key in enumerate(keys[left].tolist()):
            places[key].append(at)
        # Ids must be equal.
        scale = centre_and_scale(np.stack(ours))[1] if val.manifest.encoder.is_own else 1e-9
        groups = {key: np.stack([ours[at] for at in some]) for key, some in places.items()}
        for split, numbers in zip(training, twins, strict=True):
            for key, sample in zip(_keys(split.entries(numbers)).tolist(), _samples(split, numbers), strict=True):
                distances = np.square((groups[key] - _features(sample)) / scale).mean(1)
                seen[left[places[key]]] |= distances < _NEAR**2
    return np.flatnonzero(seen)


def _keys(entries: np.ndarray) -> np.ndarray:
    return entries["solution"] + entries["source"].astype(np.uint64)


def _features(sample: Sample) -> np.ndarray:
    """A user's own Data A, or the ids that an encoder makes it from."""
    return sample.source.astype(float) if sample.digest is None else np.asarray(sample.a, np.float32)


def _samples(split: Split, numbers: np.ndarray) -> Iterator[Sample]:
    parts = np.array_split(numbers, 1 + len(numbers) // _AT_ONCE)
    return (
        sample for part in progress_bar("Finding repeats", "reads", len(parts), parts) for sample in split.read(part)
    )
