"""Checking every byte that training would read."""

import numpy as np

from semdec.progress_bar import progress_bar
from semdec.shards.manifest import MANIFEST, SPLITS, Manifest, damaged
from semdec.shards.samples import content_hash, index_name, text_hash
from semdec.shards.split import Split, fingerprint
from semdec.shards.storage import Location

_SAMPLES_AT_ONCE = 64


def verify(folder: str) -> int:
    """Raise an error that names the first damaged file, or return the number of samples."""
    manifest = Manifest.read(folder)
    for name in manifest.checksums:
        manifest.read_file(folder, name)
    splits = [Split(folder, manifest, name) for name in SPLITS]
    with progress_bar("Checking", "samples", sum(map(len, splits))) as bar:
        for split in splits:
            for start in range(0, len(split), _SAMPLES_AT_ONCE):
                bar.update(_verify_samples(split, np.arange(start, min(len(split), start + _SAMPLES_AT_ONCE))))
    if fingerprint(folder, manifest.shards, manifest.encoder, manifest.text) != manifest.fingerprint:
        raise damaged(Location(folder) / MANIFEST, "its fingerprint is not that of the shards")
    return sum(map(len, splits))


def _verify_samples(split: Split, numbers: np.ndarray) -> int:
    recorded = split.entries(numbers)[["problem", "solution", "content"]].tolist()
    for number, sample, hashes in zip(numbers, split.read(numbers), recorded, strict=True):
        if hashes != (text_hash(sample.text.problem), text_hash(sample.text.solution), content_hash(sample)):
            raise damaged(
                split.folder / index_name(split.tar_of(number)), f"it has the wrong hashes for sample {number}"
            )
    return len(numbers)
