"""Reading the samples of one split by their numbers."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.errors import summary
from semdec.schema import additions
from semdec.shards.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damaged
from semdec.shards.samples import INDEX, Sample, decode_sample, find_arrays, index_name
from semdec.shards.storage import Location, Place

ENTRY = np.dtype([*INDEX.descr, ("number", "<i8")])
"""An index record with its sample's number, which is all that it takes to read the sample."""
_MOST_HELD = 1 << 20  # samples in a split whose index is kept in memory, at 60 bytes each
_FILES_AT_ONCE = 64
_LARGEST_SAMPLE, _LARGEST_TAR = 1 << 31, 1 << 60  # bytes


class Split:
    """The samples of one split by number, whatever tar they are in. Safe to share between threads.

    Opening a large one reads nothing: each record of its index is read when it is needed.
    """

    def __init__(self, folder: Place, manifest: Manifest, name: str) -> None:
        self.manifest, self.folder, self._counts = manifest, Location(folder) / name, manifest.shards[name]
        self.home = folder
        self.tars, self._starts = list(self._counts), np.cumsum([0, *self._counts.values()])
        self._held = np.concatenate([np.empty(0, INDEX), *self.indexes()]) if len(self) <= _MOST_HELD else None
        self.b_dtypes = frozenset([manifest.b_dtype])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def indexes(self) -> Iterator[np.ndarray]:
        return read_indexes(self.folder, self._counts)

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """The index entries of these samples. No tar is opened."""
        if self._held is None:
            shards = self._shards(numbers)
            records = self._read_records(shards, numbers - self._starts[shards])
        else:
            records = self._held.take(numbers)
        parts = (x.view(np.uint8).reshape(len(x), x.itemsize) for x in (records, numbers.astype("<i8")))
        return np.hstack(list(parts)).view(ENTRY)[:, 0]

    def problems(self) -> np.ndarray:
        """Their hashes, in order of size and each once."""
        return np.unique(np.concatenate([np.empty(0, "<u8"), *(index["problem"].copy() for index in self.indexes())]))

    def where(self, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The numbers of the samples whose index records pass this test."""
        found = (
            start + np.flatnonzero(test(index)) for start, index in zip(self._starts, self.indexes(), strict=False)
        )
        return np.concatenate([np.empty(0, int), *found])

    def longest(self) -> np.ndarray:
        """The entries with the longest source, target and Y tokens. Empty if the index is too large to hold."""
        if self._held is None:
            return np.empty(0, ENTRY)
        return self.entries(np.array([self._held[ids].argmax() for ids in ("source", "target", "y")]))

    def spaced(self, count: int) -> np.ndarray:
        """The numbers of this many samples at even intervals."""
        return np.arange(count) * len(self) // max(1, count)

    def tar_of(self, number: int) -> str:
        return self.tars[int(self._shards(np.array(number)))]

    def read(self, numbers: np.ndarray) -> list[Sample]:
        return self.fetch(self.entries(numbers))

    def fetch(self, entries: np.ndarray) -> list[Sample]:
        ends = entries["size"].astype(np.int64).cumsum()
        buffer = np.empty(entries["size"].sum(), np.uint8)
        self.read_into(entries, buffer, ends - entries["size"].astype(np.int64))
        return [decode_sample(raw.tobytes()) for raw in np.split(buffer, ends)[:-1]]

    def read_into(self, entries: np.ndarray, buffer: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Read these samples to these bytes of the buffer, and check them. Returns where each one's `ARRAYS` start."""
        tars, offsets = [self.tars[shard] for shard in self._shards(entries["number"]).tolist()], entries["offset"]
        ends, whole = starts + entries["size"].astype(np.int64), memoryview(buffer)  # type: ignore[arg-type]
        parts = [whole[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        self.folder.read_into(list(zip(tars, offsets.tolist(), parts, strict=True)))
        for at in np.flatnonzero(np.array(list(map(xxh3_64_intdigest, parts)), np.uint64) != entries["checksum"]):
            how = f"the sample at byte {offsets[at]:,} does not match its checksum in {index_name(tars[at])}"
            raise damaged(self.folder / tars[at], how)
        arrays, agree = find_arrays(buffer, starts, ends, self._array_bytes(entries))
        for at in np.flatnonzero(~agree):
            raise damaged(self.folder / index_name(tars[at]), f"it has the wrong lengths for byte {offsets[at]:,}")
        return arrays

    def _array_bytes(self, entries: np.ndarray) -> np.ndarray:
        manifest, sizes = self.manifest, np.full((len(entries), 7), -1)
        shape, each = manifest.encoder.shape, manifest.encoder.stored_as.itemsize
        sizes[:, 4], sizes[:, 5], sizes[:, 6] = entries["source"], entries["target"], entries["y"]
        if manifest.features != "none":
            sizes[:, 0] = each * shape.a.width
        if manifest.features == "ab":
            sizes[:, 1] = sizes[:, 4] * shape.b.width * (1 if manifest.b_dtype == "int8" else each)
            sizes[:, 2] = 2 * each * shape.b.width if manifest.b_dtype == "int8" else -1
        if manifest.encoder.is_own:
            sizes[:, 3] = 8
        sizes[:, 4:] *= 4
        return sizes

    def _read_records(self, shards: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The record at each of these places in these tars' indexes, with one read for each run of neighbours."""
        firsts = np.flatnonzero((np.diff(places, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0))
        runs = np.stack([shards[firsts], places[firsts], np.diff(firsts, append=len(places))], 1).tolist()
        size = INDEX.itemsize
        ranges = [(index_name(self.tars[shard]), self._header_bytes + at * size, n * size) for shard, at, n in runs]
        contents = self.folder.read_ranges(ranges)
        for (name, _, wanted), content in zip(ranges, contents, strict=True):
            if len(content) < wanted or not _is_plausible(np.frombuffer(content, INDEX)):
                raise damaged(self.folder / name, "it does not list all of the manifest's samples")
        return np.frombuffer(b"".join(contents), INDEX)

    @cached_property
    def _header_bytes(self) -> int:
        """Where the records start. NumPy pads a header to one size for any length, so one index tells for all."""
        name = index_name(self.tars[0])
        start = io.BytesIO(self.folder.read_ranges([(name, 0, 4096)])[0])
        try:
            np.lib.format.read_magic(start)
            _, _, dtype = np.lib.format.read_array_header_1_0(start)
        except ValueError as error:
            raise damaged(self.folder / name, summary(error)) from error
        if dtype != INDEX:
            raise damaged(self.folder / name, "it is not an index of samples")
        return start.tell()

    def _shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin`, which would sort the second again for each tar."""
    return ascending.searchsorted(values, "right") > ascending.searchsorted(values)


def _is_plausible(index: np.ndarray) -> bool:
    """Buffers are made and batches are planned by these numbers, before any checksum can vouch for them."""
    sizes, lengths = index["size"], np.array([index["source"], index["target"], index["y"]])
    in_range = (sizes > 0) & (sizes < _LARGEST_SAMPLE) & (index["offset"] < _LARGEST_TAR)
    return bool((in_range & (lengths >= 0) & (lengths < sizes)).all())


def fingerprint(folder: Place, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Names a set's content: texts, ids, settings and encoder revision, and not how any of it is stored."""
    sizes = [sum(shards[split].values()) for split in SPLITS]
    added = [(k, v.revision if k == "vocabulary" else v) for k, v in additions(encoder).items()]
    digest = hashlib.sha256(json.dumps([encoder.revision, encoder.pooling, *astuple(text), *sizes, *added]).encode())
    for split in SPLITS:
        for index in read_indexes(Location(folder) / split, shards[split]):
            digest.update(index["content"].tobytes())
    return digest.hexdigest()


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
            if index.dtype != INDEX or len(index) != counts[tar] or not _is_plausible(index):
                raise damaged(folder / index_name(tar), f"it does not list the manifest's {counts[tar]} samples")
            if sizes[tar] < index[-1]["offset"] + index[-1]["size"]:
                raise damaged(folder / tar, "it is cut short")
            yield index
