"""Reading the samples of one split by their numbers."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import compress
from tokenize import TokenError

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.errors import summary
from semdec.settings.schema import additions, stored
from semdec.shards.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damaged
from semdec.shards.samples import ARRAYS, ID, INDEX, SHORT_INDEX, Sample, decode_sample, find_arrays, index_name, recast
from semdec.shards.storage import Location, PathOrUrl

ENTRY = np.dtype([*INDEX.descr, ("number", "<i8")])
"""An index record with its sample's number, which is all that it takes to read the sample."""
ShardSet = tuple[PathOrUrl, Manifest]
_MOST_HELD = 1 << 20  # samples in a split whose index is kept in memory, at 64 bytes each
_FILES_AT_ONCE = 64
_LARGEST_SAMPLE, _LARGEST_TAR = 1 << 31, 1 << 60  # bytes


class Split:
    """The samples of one split by number, whatever tar they are in. Safe to share between threads.

    Opening a large one reads nothing: each record of its index is read when it is needed.
    """

    def __init__(self, folder: PathOrUrl, manifest: Manifest, name: str, more: Sequence[ShardSet] = ()) -> None:
        """The numbers count on through that split of `more` sets, which must suit the same model."""
        self.manifest, sets = manifest, [(folder, manifest), *more]
        self._folders = [(Location(place) / name, own.shards[name]) for place, own in sets]
        self.tars = [tar for _, counts in self._folders for tar in counts]
        self._starts = np.cumsum([0, *(count for _, counts in self._folders for count in counts.values())])
        self._set_of = np.repeat(np.arange(len(sets)), [len(counts) for _, counts in self._folders])
        """For each tar."""
        self._b_dtypes = np.array([own.b_dtype for _, own in sets])
        self.b_dtypes = frozenset(self._b_dtypes.tolist())
        self._held = np.concatenate([np.empty(0, INDEX), *self.indexes()]) if len(self) <= _MOST_HELD else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def indexes(self) -> Iterator[np.ndarray]:
        return (index for folder, counts in self._folders for index in read_indexes(folder, counts))

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """The index entries of these samples. No tar is opened."""
        records = self._read_records(numbers) if self._held is None else self._held.take(numbers)
        entries = recast(records, ENTRY)
        entries["number"] = numbers
        return entries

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
        """The entries with the longest of each kind of ids. Empty if the index is too large to hold."""
        if self._held is None:
            return np.empty(0, ENTRY)
        return self.entries(np.array([self._held[ids].argmax() for ids in ("source", "target", "y", "spelling")]))

    def spaced(self, count: int) -> np.ndarray:
        """The numbers of this many samples at even intervals."""
        return np.arange(count) * len(self) // max(1, count)

    def file_of(self, number: int, index: bool = False) -> Location:
        """This sample's tar, or that tar's index."""
        shard = int(self._shards(np.array(number)))
        return self._folders[self._set_of[shard]][0] / (index_name(self.tars[shard]) if index else self.tars[shard])

    def read(self, numbers: np.ndarray) -> list[Sample]:
        return self.fetch(self.entries(numbers))

    def fetch(self, entries: np.ndarray) -> list[Sample]:
        buffer, _ = self._read_anew(entries)
        return [
            decode_sample(raw.tobytes()) for raw in np.split(buffer, entries["size"].astype(np.int64).cumsum())[:-1]
        ]

    def targets(self, entries: np.ndarray) -> list[np.ndarray]:
        """Those of `fetch`, without its parsing."""
        buffer, arrays = self._read_anew(entries)
        starts = arrays[:, ARRAYS.index("target")].tolist()
        return [
            np.frombuffer(buffer, ID, n, start) for start, n in zip(starts, entries["target"].tolist(), strict=True)
        ]

    def _read_anew(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = entries["size"].astype(np.int64)
        return (buffer := np.empty(sizes.sum(), np.uint8)), self.read_into(entries, buffer, sizes.cumsum() - sizes)

    def read_into(self, entries: np.ndarray, buffer: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Read these samples to these bytes of the buffer, and check them. Returns where each one's `ARRAYS` start."""
        numbers, offsets = entries["number"], entries["offset"]
        ends, shards = starts + entries["size"].astype(np.int64), self._shards(numbers)
        parts = self._read(shards, str, offsets, buffer, starts, ends)
        for at in np.flatnonzero(np.array(list(map(xxh3_64_intdigest, parts)), np.uint64) != entries["checksum"]):
            index = index_name(self.tars[shards[at]])
            how = f"the sample at byte {offsets[at]:,} does not match its checksum in {index}"
            raise damaged(self.file_of(numbers[at]), how)
        is_int8 = self._b_dtypes[self._set_of[shards]] == "int8"
        arrays, agree = find_arrays(buffer, starts, ends, self._array_bytes(entries, is_int8))
        for at in np.flatnonzero(~agree):
            raise damaged(self.file_of(numbers[at], index=True), f"it has the wrong lengths for byte {offsets[at]:,}")
        return arrays

    def _read(
        self,
        shards: np.ndarray,
        file: Callable[[str], str],
        offsets: np.ndarray,
        buffer: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
    ) -> list[memoryview]:
        """These parts of a buffer, each filled from an offset in a `file` that is named after its tar."""
        whole = buffer.data
        parts = [whole[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        ranges = list(zip((file(self.tars[shard]) for shard in shards.tolist()), offsets.tolist(), parts, strict=True))
        for at, (folder, _) in enumerate(self._folders):
            folder.read_into(list(compress(ranges, (self._set_of[shards] == at).tolist())))
        return parts

    def _array_bytes(self, entries: np.ndarray, is_int8: np.ndarray) -> np.ndarray:
        manifest, sizes = self.manifest, np.full((len(entries), 8), -1)
        shape, each = manifest.encoder.shape, manifest.encoder.stored_as.itemsize
        sizes[:, 4], sizes[:, 6], sizes[:, 7] = entries["source"], entries["target"], entries["y"]
        if manifest.features != "none":
            sizes[:, 0] = each * shape.a.width
        if manifest.features == "ab":
            sizes[:, 1] = sizes[:, 4] * shape.b.width * np.where(is_int8, 1, each)
            sizes[:, 2] = np.where(is_int8, 2 * each * shape.b.width, -1)
        if not manifest.encoder.has_token_ids:
            sizes[:, 3] = 8
        if manifest.encoder.retokenizes:
            sizes[:, 5] = 3 * entries["spelling"]
        sizes[:, 4:] *= 4
        return sizes

    def _read_records(self, numbers: np.ndarray) -> np.ndarray:
        """From the tars' indexes, with one read for each run of neighbours."""
        header_bytes, dtype = self._header
        shards, records, size = self._shards(numbers), np.zeros(len(numbers), dtype), dtype.itemsize
        firsts = np.flatnonzero((np.diff(numbers, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0))
        offsets = header_bytes + size * (numbers - self._starts[shards])[firsts]
        ends = np.append(firsts, len(numbers))[1:]
        self._read(shards[firsts], index_name, offsets, records.view(np.uint8), size * firsts, size * ends)
        records = recast(records, INDEX)
        for number in numbers[~_is_plausible(records)]:
            raise damaged(self.file_of(number, index=True), "it does not list all of the manifest's samples")
        return records

    @cached_property
    def _header(self) -> tuple[int, np.dtype]:
        """Where the records start, and their type. NumPy pads a header to one size, so one index tells for all."""
        name, folder = index_name(self.tars[0]), self._folders[self._set_of[0]][0]
        start = io.BytesIO(folder.read_ranges([(name, 0, 4096)])[0])
        try:
            np.lib.format.read_magic(start)
            _, _, dtype = np.lib.format.read_array_header_1_0(start)
        except (ValueError, TokenError) as error:
            raise damaged(folder / name, summary(error)) from error
        if dtype not in (INDEX, SHORT_INDEX):
            raise damaged(folder / name, "it is not an index of samples")
        return start.tell(), dtype

    def _shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1


def among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """`np.isin`, which would sort the second again for each tar."""
    return ascending.searchsorted(values, "right") > ascending.searchsorted(values)


def _is_plausible(index: np.ndarray) -> np.ndarray:
    """Buffers are made and batches are planned by these numbers, before any checksum can vouch for them."""
    sizes, lengths = index["size"], np.array([index["source"], index["target"], index["y"], index["spelling"]])
    in_range = (sizes > 0) & (sizes < _LARGEST_SAMPLE) & (index["offset"] < _LARGEST_TAR)
    return (in_range & (lengths >= 0) & (lengths < sizes)).all(0) & (index["target"] > 0)


def fingerprint(folder: PathOrUrl, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Names a set's content: texts, ids, settings and encoder revision, and not how any of it is stored."""
    sizes = [sum(shards[split].values()) for split in SPLITS]
    added = [(key, stored(encoder)[key]) for key in additions(encoder)]
    added = [(key, value["revision"] if key == "vocabulary" else value) for key, value in added]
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
            except (ValueError, EOFError, TokenError) as error:
                raise damaged(folder / index_name(tar), summary(error)) from error
            index = recast(index, INDEX) if index.dtype == SHORT_INDEX and index.ndim == 1 else index
            if index.dtype != INDEX or len(index) != counts[tar] or not _is_plausible(index).all():
                raise damaged(folder / index_name(tar), f"it does not list the manifest's {counts[tar]} samples")
            if len(index) and sizes[tar] < index[-1]["offset"] + index[-1]["size"]:
                raise damaged(folder / tar, "it is cut short")
            yield index
