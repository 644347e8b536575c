"""This module reads the samples of a split, such as "train", in any order, and verifies them as it reads."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import compress
from tokenize import TokenError

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.errors import first_line
from semdec.settings.schema import added_fields, to_record
from semdec.shards.arrays import (
    ARRAYS,
    SampleFormat,
    locate_arrays,
    locate_problem_array,
    locate_text,
    npy_sizes,
    problem_bytes,
)
from semdec.shards.index import INDEX, LENGTH_FIELDS, index_name, is_plausible, resize_records, upgrade_index
from semdec.shards.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damage_error
from semdec.shards.samples import ID_DTYPE, Sample, decode_sample
from semdec.shards.storage import Location, PathOrUrl
from semdec.shards.tar import iter_members

ENTRY = np.dtype([*INDEX.descr, ("number", "<i8")])
"""An entry is a sample's index record plus its number in the split, which is all that is required to read it."""

ShardSet = tuple[PathOrUrl, Manifest]
"""The folder and the manifest of a shard set."""

# A split with up to this many samples keeps its index in memory, at 72 bytes for each sample.
_MAX_CACHED_RECORDS = 1 << 20
_KEPT_BATCH_SIZE = 1024
_INDEX_FILES_PER_READ = 64
_MAX_INDEX_HEADER_BYTES = 4096


@dataclass
class _SplitFolder:
    """The folder in which one shard set keeps the tars of a split."""

    location: Location
    sample_counts: dict[str, int]
    """The number of samples in each tar, by the tar's name."""
    sample_format: SampleFormat

    @cached_property
    def index_header(self) -> tuple[int, np.dtype]:
        """The size of an index file's header, and the dtype of its records.

        NumPy pads the header to a fixed size, so the first index file tells both for all the others.
        """
        folder = self.location
        name = index_name(next(iter(self.sample_counts)))
        (content,) = folder.read_ranges([(name, 0, _MAX_INDEX_HEADER_BYTES)])
        file = io.BytesIO(content)
        try:
            np.lib.format.read_magic(file)
            _, _, dtype = np.lib.format.read_array_header_1_0(file)
        except (ValueError, TokenError) as error:
            raise damage_error(folder / name, first_line(error)) from error
        if upgrade_index(np.empty(0, dtype)).dtype != INDEX:
            raise damage_error(folder / name, "it is not an index of samples")
        return file.tell(), dtype


class Split:
    """A `Split` gives random access to samples by their numbers, which count from 0 through all of its tars.

    It is thread-safe. Opening a small split loads its indexes. Opening a large split reads nothing, and each index
    record is read when it is needed.
    """

    def __init__(self, folder: PathOrUrl, manifest: Manifest, name: str, extra_sets: Sequence[ShardSet] = ()) -> None:
        """Open the split called `name` of the shard set in `folder`.

        The same split of each shard set in `extra_sets` is appended to it. All the sets must suit the same model.
        """
        shard_sets = [(folder, manifest), *extra_sets]
        self.manifest = manifest
        self.b_dtypes = frozenset(set_manifest.b_dtype for _, set_manifest in shard_sets)
        """The dtypes in which the shard sets store Data B. Their samples' formats differ in no other way."""
        self._folders = [_split_folder(shard_set, name) for shard_set in shard_sets]
        self.sample_format = self._folders[0].sample_format

        self.tars = [tar for folder in self._folders for tar in folder.sample_counts]
        """The file name of each shard."""
        shard_counts = [len(folder.sample_counts) for folder in self._folders]
        self._folder_of_shard = np.repeat(np.arange(len(self._folders)), shard_counts)
        sample_counts = [count for folder in self._folders for count in folder.sample_counts.values()]
        self._shard_starts = np.cumsum([0, *sample_counts])
        """The number of each shard's first sample, followed by the total number of samples."""

        self._cached_index: np.ndarray | None = None
        if len(self) <= _MAX_CACHED_RECORDS:
            self._cached_index = np.concatenate([np.empty(0, INDEX), *self.indexes()])

    def __len__(self) -> int:
        return int(self._shard_starts[-1])

    def indexes(self) -> Iterator[np.ndarray]:
        """Read and yield the index of each shard in turn."""
        for folder in self._folders:
            yield from _read_indexes(folder.location, folder.sample_counts)

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """Return the `ENTRY` of each of these samples, without opening any tar."""
        records = self._read_index_records(numbers) if self._cached_index is None else self._cached_index.take(numbers)
        entries = resize_records(records, ENTRY)
        entries["number"] = numbers
        return entries

    def problem_hashes(self) -> np.ndarray:
        """Return the unique hashes of the split's problems, sorted."""
        hashes = [index["problem"].copy() for index in self.indexes()]  # a view would keep the whole index alive
        return np.unique(np.concatenate([np.empty(0, INDEX["problem"]), *hashes]))

    def find_samples(self, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the numbers of the samples that `predicate` selects. It maps a shard's index to a boolean mask."""
        matches = [np.empty(0, int)]
        for shard, index in enumerate(self.indexes()):
            matches.append(self._shard_starts[shard] + np.flatnonzero(predicate(index)))
        return np.concatenate(matches)

    def longest_entries(self) -> np.ndarray:
        """Return the entry of the longest sample by each of `LENGTH_FIELDS`, or none if the index is not in memory."""
        if self._cached_index is None:
            return np.empty(0, ENTRY)
        return self.entries(np.array([self._cached_index[field].argmax() for field in LENGTH_FIELDS]))

    def locate_sample(self, number: int, index: bool = False) -> Location:
        """Return the location of the tar that holds a sample or, with `index`, the location of that tar's index."""
        shard = int(self._find_shards(np.array(number)))
        return self._index_location(shard) if index else self._tar_location(shard)

    def read(self, numbers: np.ndarray) -> list[Sample]:
        """Read and parse the samples that have these numbers."""
        return self.read_entries(self.entries(numbers))

    def read_entries(self, entries: np.ndarray) -> list[Sample]:
        """Read and parse the samples that have these entries."""
        sizes = entries["size"].astype(np.int64)
        buffer = np.empty(sizes.sum(), np.uint8)
        self.read_into(entries, buffer)
        ends = sizes.cumsum()
        return [decode_sample(bytes(raw)) for raw in _slice_buffer(buffer, ends - sizes, ends)]

    def read_targets(self, entries: np.ndarray) -> list[np.ndarray]:
        """Read these samples and return only their target ids, which is faster than parsing whole samples."""
        buffer = np.empty(entries["size"].sum(), np.uint8)
        offsets = self.read_into(entries, buffer)["target"].tolist()
        lengths = entries["target"].tolist()
        return [
            np.frombuffer(buffer, ID_DTYPE, length, offset) for offset, length in zip(offsets, lengths, strict=True)
        ]

    def iter_kept(self) -> Iterator[dict[str, str]]:
        """Yield the kept columns of every sample. Only a sample's text member is read, and not its features."""
        for start in range(0, len(self), _KEPT_BATCH_SIZE):
            entries = self.entries(np.arange(start, min(len(self), start + _KEPT_BATCH_SIZE)))
            shards = self._find_shards(entries["number"])
            offsets, sizes = locate_text(entries["size"].astype(np.int64), self._npy_sizes(entries, shards))
            members = self._read_within_samples(entries, offsets + entries["gap"].astype(np.int64), sizes)
            for number, member in enumerate(members, start):
                try:
                    ((_, text),) = iter_members(bytes(member))
                    yield json.loads(bytes(text)).get("kept", {})
                except ValueError:
                    raise damage_error(self.locate_sample(number), f"sample {number} has no texts") from None

    def read_problem_array(self, entries: np.ndarray, name: str) -> list[np.ndarray]:
        """Read only one of the arrays that describe these samples' problems, flattened. No checksum is verified."""
        shards = self._find_shards(entries["number"])
        offsets, sizes = locate_problem_array(self._npy_sizes(entries, shards), name)
        dtype = next(spec.dtype(self.sample_format) for spec in ARRAYS if spec.name == name)
        return [np.frombuffer(raw, dtype) for raw in self._read_within_samples(entries, offsets, sizes)]

    def _read_within_samples(self, entries: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """Read `sizes[i]` bytes from `offsets[i]` within the sample of `entries[i]`."""
        ends = sizes.cumsum()
        destinations = _slice_buffer(np.empty(sizes.sum(), np.uint8), ends - sizes, ends)
        shards = self._find_shards(entries["number"])
        tars = [self.tars[shard] for shard in shards.tolist()]
        self._read_ranges(shards, tars, entries["offset"].astype(np.int64) + offsets, destinations)
        return destinations

    def read_into(self, entries: np.ndarray, buffer: np.ndarray, start: int = 0) -> np.ndarray:
        """Read the raw bytes of these samples into a uint8 buffer, back to back from offset `start`, and verify them.

        Return the offset in the buffer of each sample's arrays, as `locate_arrays` gives it.
        """
        sizes = entries["size"].astype(np.int64)
        ends = start + sizes.cumsum()
        starts = ends - sizes
        shards = self._find_shards(entries["number"])
        array_sizes = self._npy_sizes(entries, shards)
        self._read_samples(entries, shards, array_sizes, buffer, starts)

        checksums = np.array([xxh3_64_intdigest(raw) for raw in _slice_buffer(buffer, starts, ends)], np.uint64)
        checksums_match = checksums == entries["checksum"]
        if not checksums_match.all():
            i = checksums_match.argmin()
            index = index_name(self.tars[shards[i]])
            reason = f"the sample at byte {entries['offset'][i]:,} does not match its checksum in {index}"
            raise damage_error(self._tar_location(shards[i]), reason)

        array_offsets, sizes_match = locate_arrays(buffer, starts, ends, array_sizes)
        if not sizes_match.all():
            i = sizes_match.argmin()
            raise damage_error(
                self._index_location(shards[i]), f"it has the wrong lengths for byte {entries['offset'][i]:,}"
            )
        return array_offsets

    def _read_samples(
        self, entries: np.ndarray, shards: np.ndarray, array_sizes: np.ndarray, buffer: np.ndarray, starts: np.ndarray
    ) -> None:
        """Read sample i to `buffer[starts[i]:]`. That takes two reads if a gap separates its problem and its answer."""
        offsets, sizes, gaps = (entries[field].astype(np.int64) for field in ("offset", "size", "gap"))
        if gapped := np.flatnonzero(gaps).tolist():
            problem_sizes = np.minimum(problem_bytes(array_sizes[gapped]), sizes[gapped])
            shards = np.append(shards, shards[gapped])
            offsets = np.append(offsets, offsets[gapped] + problem_sizes + gaps[gapped])
            starts = np.append(starts, starts[gapped] + problem_sizes)
            sizes = np.append(sizes, sizes[gapped] - problem_sizes)
            sizes[gapped] = problem_sizes
        tars = [self.tars[shard] for shard in shards.tolist()]
        self._read_ranges(shards, tars, offsets, _slice_buffer(buffer, starts, starts + sizes))

    def _npy_sizes(self, entries: np.ndarray, shards: np.ndarray) -> np.ndarray:
        """Return the `npy_sizes` of these samples, each by the format of the shard set that it comes from."""
        sizes = npy_sizes(self.sample_format, entries)
        for i, folder in enumerate(self._folders):
            if folder.sample_format != self.sample_format:
                in_folder = self._folder_of_shard[shards] == i
                sizes[in_folder] = npy_sizes(folder.sample_format, entries[in_folder])
        return sizes

    def _read_ranges(
        self, shards: np.ndarray, file_names: list[str], offsets: np.ndarray, destinations: list[memoryview]
    ) -> None:
        """Fill `destinations[i]` from byte `offsets[i]` of the file `file_names[i]` in the folder of `shards[i]`."""
        ranges = list(zip(file_names, offsets.tolist(), destinations, strict=True))
        for i, folder in enumerate(self._folders):
            in_folder = self._folder_of_shard[shards] == i
            folder.location.read_into(list(compress(ranges, in_folder.tolist())))

    def _read_index_records(self, numbers: np.ndarray) -> np.ndarray:
        """Read these samples' records from the index files."""
        records = np.zeros(len(numbers), INDEX)
        folder_numbers = self._folder_of_shard[self._find_shards(numbers)]
        for folder_number in np.unique(folder_numbers).tolist():
            in_folder = folder_numbers == folder_number
            records[in_folder] = self._read_records_of_folder(self._folders[folder_number], numbers[in_folder])
        return records

    def _read_records_of_folder(self, folder: _SplitFolder, numbers: np.ndarray) -> np.ndarray:
        """Read records that are all in one folder, with one read for each run of consecutive records."""
        header_bytes, stored_dtype = folder.index_header
        record_bytes = stored_dtype.itemsize
        shards = self._find_shards(numbers)

        starts_run = np.ones(len(numbers), bool)
        starts_run[1:] = (np.diff(numbers) != 1) | (np.diff(shards) != 0)
        run_starts = np.flatnonzero(starts_run)
        run_ends = np.append(run_starts, len(numbers))[1:]
        run_shards = shards[run_starts]

        records = np.zeros(len(numbers), stored_dtype)
        destinations = _slice_buffer(records.view(np.uint8), record_bytes * run_starts, record_bytes * run_ends)
        file_names = [index_name(self.tars[shard]) for shard in run_shards.tolist()]
        offsets = header_bytes + record_bytes * (numbers[run_starts] - self._shard_starts[run_shards])
        self._read_ranges(run_shards, file_names, offsets, destinations)

        records = upgrade_index(records)
        plausible = is_plausible(records)
        if not plausible.all():
            bad_index = self._index_location(shards[plausible.argmin()])
            raise damage_error(bad_index, "it does not list all of the manifest's samples")
        return records

    def _find_shards(self, numbers: np.ndarray) -> np.ndarray:
        """Return the position in `tars` of the shard that holds each of these samples."""
        return np.searchsorted(self._shard_starts, numbers, side="right") - 1

    def _tar_location(self, shard: int) -> Location:
        return self._folders[self._folder_of_shard[shard]].location / self.tars[shard]

    def _index_location(self, shard: int) -> Location:
        return self._folders[self._folder_of_shard[shard]].location / index_name(self.tars[shard])


def isin_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, sorted_values)`, without sorting the second array again in every call."""
    return sorted_values.searchsorted(values, "right") > sorted_values.searchsorted(values, "left")


def fingerprint(folder: PathOrUrl, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Hash a shard set's content: its texts, token ids, settings and encoder revision.

    The result does not depend on how that content is stored, such as where one tar ends and the next begins.
    """
    split_sizes = [sum(shards[split].values()) for split in SPLITS]
    settings = [encoder.revision, encoder.pooling, *astuple(text), *split_sizes]
    for key in added_fields(encoder):  # the optional fields that are set
        value = to_record(encoder)[key]
        settings.append((key, value["revision"] if key == "vocabulary" else value))

    digest = hashlib.sha256(json.dumps(settings).encode())
    for split in SPLITS:
        for index in _read_indexes(Location(folder) / split, shards[split]):
            digest.update(index["content"].tobytes())
    return digest.hexdigest()


def _split_folder(shard_set: ShardSet, split: str) -> _SplitFolder:
    folder, manifest = shard_set
    sample_format = SampleFormat.create(manifest.stored_encoder, manifest.features, manifest.b_dtype)
    return _SplitFolder(Location(folder) / split, manifest.shards[split], sample_format)


def _slice_buffer(buffer: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[memoryview]:
    view = buffer.data
    return [view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _read_indexes(folder: Location, sample_counts: dict[str, int]) -> Iterator[np.ndarray]:
    """Yield each tar's index, after checking it against the manifest's count of samples and the size of the tar."""
    file_sizes = folder.file_sizes()
    tars = list(sample_counts)
    for name in [*tars, *map(index_name, tars)]:
        if name not in file_sizes:
            raise damage_error(folder, f"{folder / name} is missing")

    for start in range(0, len(tars), _INDEX_FILES_PER_READ):
        chunk = tars[start : start + _INDEX_FILES_PER_READ]
        contents = folder.read_ranges([(name, 0, file_sizes[name]) for name in map(index_name, chunk)])
        for tar, content in zip(chunk, contents, strict=True):
            index = _parse_index(content, folder / index_name(tar), sample_counts[tar])
            if len(index) and file_sizes[tar] < index[-1]["offset"] + index[-1]["size"] + index[-1]["gap"]:
                raise damage_error(folder / tar, "it is cut short")
            yield index


def _parse_index(content: bytes, location: Location, sample_count: int) -> np.ndarray:
    try:
        index = upgrade_index(np.load(io.BytesIO(content)))
    except (ValueError, EOFError, TokenError) as error:
        raise damage_error(location, first_line(error)) from error
    if index.dtype != INDEX or len(index) != sample_count or not is_plausible(index).all():
        raise damage_error(location, f"it does not list the manifest's {sample_count} samples")
    return index
