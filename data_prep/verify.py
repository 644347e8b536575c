"""Checking every byte that training would read."""

from pathlib import Path

from tqdm import tqdm

from semdec.data.loader import read_table
from semdec.data.manifest import MANIFEST, SPLITS, Manifest, damaged
from semdec.data.shards import TABLE, Split, content_hash, fingerprint, index_path, text_hash
from semdec.data.tokens import Tokenizers


def verify(folder: Path) -> int:
    """Raise an error that names the first damaged file, or return the number of samples."""
    manifest = Manifest.read(folder)
    Tokenizers.read(folder, manifest.text)
    shape = manifest.encoder.shape
    if read_table(folder).shape != (shape.table_rows, shape.table.width):
        raise damaged(folder / TABLE, "it does not have the manifest's shape")
    splits = [Split(folder, manifest, name) for name in SPLITS]
    for name, split in zip(SPLITS, splits, strict=True):
        entries = ((tar, entry) for tar, index in zip(split.tars, split.indexes, strict=True) for entry in index)
        for number, (tar, entry) in enumerate(tqdm(entries, name, len(split), leave=False, delay=2)):
            sample = split[number]
            hashes = text_hash(sample.text.problem), text_hash(sample.text.solution), content_hash(sample)
            if hashes != entry[["problem", "solution", "content"]].item():
                raise damaged(index_path(tar), f"it has the wrong hashes for sample {number} of the split")
    if fingerprint(folder, manifest.shards, manifest.encoder, manifest.text) != manifest.fingerprint:
        raise damaged(folder / MANIFEST, "its fingerprint is not that of the shards")
    return sum(map(len, splits))
