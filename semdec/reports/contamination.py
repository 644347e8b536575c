"""Which validation samples a run has trained on: by their problem, or by their answer and nearly their features."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.batches.mixture import problems_held_out
from semdec.shards.channels import centre_and_scale
from semdec.shards.samples import Sample
from semdec.shards.split import ShardSet, Split, among
from semdec.terminal import progress_bar

_AT_ONCE, _MOST_BYTES = 64, 1 << 30
_NEAR = 0.05  # of a channel's scale. Rounding to bf16 moves a usual embedding by a tenth of that
_DIRECTIONS = 32  # random ones, along which a distance is measured


def seen_in(sets: Sequence[ShardSet], val: Split, entries: np.ndarray, guarded: bool) -> np.ndarray:
    """Places in these entries. Only training samples with the solution and the length of one of them are read."""
    train, held_out = Split(*sets[0], "train", more=sets[1:]), problems_held_out(sets if guarded else [])

    def sharing(field: Callable[[np.ndarray], np.ndarray], some: np.ndarray) -> np.ndarray:
        wanted = np.unique(field(some))
        return train.entries(
            train.where(lambda index: among(field(index), wanted) & ~among(index["problem"], held_out))
        )

    seen = np.isin(entries["problem"], sharing(itemgetter("problem"), entries)["problem"])
    left = np.flatnonzero(~seen)
    twins = sharing(_keys, entries[left])
    if 0 < twins["size"].sum() <= _MOST_BYTES:
        point = _as_points(train)
        ours, keys = np.stack([point(sample) for sample in _samples(val, entries[left])]), _keys(entries[left])
        groups = {key: np.flatnonzero(keys == key) for key in np.unique(_keys(twins)).tolist()}
        for key, sample in zip(_keys(twins).tolist(), _samples(train, twins), strict=True):
            seen[left[groups[key]]] |= np.square(ours[groups[key]] - point(sample)).mean(1) < _NEAR**2
    return np.flatnonzero(seen)


def _keys(entries: np.ndarray) -> np.ndarray:
    return entries["solution"] + entries["source"].astype(np.uint64)


def _as_points(split: Split) -> Callable[[Sample], np.ndarray]:
    """They are near where an encoder is given the same ids or, if there are none, where Data A is near."""
    if split.manifest.encoder.has_token_ids:
        return lambda sample: np.array([xxh3_64_intdigest(sample.source.tobytes()) >> 12], float)
    entries = split.entries(split.spaced(min(len(split), 256)))
    vectors = np.array([sample.a for sample in _samples(split, entries)], float)
    _, scale = centre_and_scale(vectors)
    directions = np.random.RandomState(0).normal(size=(len(scale), _DIRECTIONS)) / (scale[:, None] * len(scale) ** 0.5)
    return lambda sample: sample.a @ directions


def _samples(split: Split, entries: np.ndarray) -> Iterator[Sample]:
    parts = [entries[start : start + _AT_ONCE] for start in range(0, len(entries), _AT_ONCE)]
    return (s for part in progress_bar("Finding repeats", "reads", len(parts), parts) for s in split.fetch(part))
