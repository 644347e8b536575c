"""The index beside each tar: where its samples are, and what sharing out a batch needs to know of them."""

import io
from collections.abc import Iterator

import numpy as np

from semdec.data.manifest import damaged
from semdec.data.storage import Location
from semdec.errors import summary

INDEX = np.dtype(
    [
        ("offset", "<u8"),  # where the sample's tar members start,
        ("size", "<u8"),  # how many bytes they take,
        ("checksum", "<u8"),  # and the hash of those bytes
        ("source", "<i4"),  # lengths of the three id arrays
        ("target", "<i4"),
        ("y", "<i4"),
        ("problem", "<u8"),  # hashes of two texts, which tell repeats apart without a read
        ("solution", "<u8"),
        ("content", "<u8"),  # hash of all texts and ids: the sample's part in the fingerprint
    ]
)
_HEADER_BYTES = 256  # what `np.save` gives this type, at any length
_FILES_AT_ONCE = 64


def index_name(tar: str) -> str:
    return f"{tar.removesuffix('.tar')}.index.npy"


def read_indexes(folder: Location, counts: dict[str, int]) -> Iterator[np.ndarray]:
    """Each tar's whole index, checked against its count in the manifest and the size of the tar."""
    sizes, tars = folder.sizes(), list(counts)
    if missing := [name for name in (*tars, *map(index_name, tars)) if name not in sizes]:
        raise damaged(folder, f"{folder / missing[0]} is missing")
    for start in range(0, len(tars), _FILES_AT_ONCE):
        ranges = [(name, 0, sizes[name]) for name in map(index_name, tars[start : start + _FILES_AT_ONCE])]
        for tar, content in zip(tars[start:], folder.read_ranges(ranges), strict=False):
            try:
                index = np.load(io.BytesIO(content))
            except (ValueError, EOFError) as error:
                raise damaged(folder / index_name(tar), summary(error)) from error
            if index.dtype != INDEX or len(index) != counts[tar] or not index["size"].all():
                raise damaged(folder / index_name(tar), f"it does not list the manifest's {counts[tar]} samples")
            if sizes[tar] < index[-1]["offset"] + index[-1]["size"]:
                raise damaged(folder / tar, "it is cut short")
            yield index


def read_records(folder: Location, tars: list[str], shards: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The record at each of these places in these tars' indexes, with one read for each run of neighbours."""
    firsts = np.flatnonzero((np.diff(places, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0))
    runs = zip(shards[firsts].tolist(), places[firsts].tolist(), np.diff(firsts, append=len(places)), strict=True)
    size = INDEX.itemsize
    ranges = [(index_name(tars[shard]), _HEADER_BYTES + place * size, int(n) * size) for shard, place, n in runs]
    contents = folder.read_ranges(ranges)
    for (name, _, wanted), content in zip(ranges, contents, strict=True):
        if len(content) < wanted or not np.frombuffer(content, INDEX)["size"].all():
            raise damaged(folder / name, "it does not list all of the manifest's samples")
    return np.frombuffer(b"".join(contents), INDEX)
