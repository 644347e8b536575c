"""The shard format, for writer and reader: WebDataset tars, each with an index for random access."""

import hashlib
import io
import json
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.data.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damaged
from semdec.data.storage import Location, Place
from semdec.errors import summary

ID, FEATURE = np.dtype("<i4"), np.dtype("<f2")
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
_BLOCK = 512


@dataclass(frozen=True)
class Text:
    problem: str
    thinking: str
    solution: str


@dataclass(frozen=True)
class Sample:
    text: Text
    source: np.ndarray
    target: np.ndarray
    """BOS first, EOS last."""
    y: np.ndarray
    a: np.ndarray | None = None
    b: np.ndarray | None = None
    b_scale: np.ndarray | None = None
    """Only where `b` is int8."""


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def content_hash(sample: Sample) -> int:
    ids = (sample.source, sample.target, sample.y)
    head = json.dumps([*vars(sample.text).values(), *map(len, ids)]).encode()
    return xxh3_64_intdigest(head + b"".join(array.tobytes() for array in ids))


def index_name(tar: str) -> str:
    return f"{tar.removesuffix('.tar')}.index.npy"


def tar_bytes(members: Iterable[int]) -> int:
    """The room that members of these sizes take in a tar."""
    return sum(_BLOCK + size + -size % _BLOCK for size in members)


def fingerprint(folder: Place, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Names a set's content: texts, ids, settings and encoder revision, and not how any of it is stored."""
    sizes = [sum(shards[split].values()) for split in SPLITS]
    digest = hashlib.sha256(json.dumps([encoder.revision, encoder.pooling, *astuple(text), *sizes]).encode())
    for split in SPLITS:
        for index, _ in _open_indexes(Location(folder) / split, shards[split]):
            digest.update(index["content"].tobytes())
    return digest.hexdigest()


class ShardWriter:
    def __init__(self, file: BinaryIO, prefix: str) -> None:
        from webdataset import TarWriter  # it imports torch, which a reader may not need

        self.tar, self._prefix = TarWriter(file, mtime=0), prefix
        self.entries: list[tuple[int, ...]] = []

    def add(self, sample: Sample) -> None:
        # TarWriter would keep an array's Fortran order, and `_decode` reads no headers.
        arrays = {f"{k}.npy": np.ascontiguousarray(v) for k, v in vars(sample).items() if isinstance(v, np.ndarray)}
        stream = self.tar.tarstream
        offset = stream.offset
        self.tar.write({"__key__": f"{self._prefix}-{len(self.entries):07}", "text.json": vars(sample.text), **arrays})
        stream.members.clear()  # or it keeps every header
        lengths = len(sample.source), len(sample.target), len(sample.y)
        hashes = text_hash(sample.text.problem), text_hash(sample.text.solution), content_hash(sample)
        self.entries.append((offset, stream.offset - offset, 0, *lengths, *hashes))


@contextmanager
def writing_shard(folder: Location, tar: str) -> Iterator[ShardWriter]:
    """The tar and its index appear when the block ends well. The index is first, so a tar without one is not ours."""
    with (folder / tar).writing() as path, path.open("w+b") as file:
        writer = ShardWriter(file, prefix=tar.removesuffix(".tar"))
        with writer.tar:
            yield writer
        index = np.array(writer.entries, INDEX)
        file.seek(0)
        index["checksum"] = [xxh3_64_intdigest(file.read(size)) for size in index["size"].tolist()]
        with (folder / index_name(tar)).writing() as index_path, index_path.open("wb") as index_file:
            np.save(index_file, index)


class Split:
    """The samples of one split by number, whatever tar they are in. Safe to share between threads."""

    def __init__(self, folder: Place, manifest: Manifest, name: str) -> None:
        self.manifest, self.folder = manifest, Location(folder) / name
        counts = manifest.shards[name]
        self.tars, self._starts = list(counts), np.cumsum([0, *counts.values()])
        _allow_open_files(len(counts))
        opened = list(_open_indexes(self.folder, counts))
        self.indexes, self._tar_sizes = [index for index, _ in opened], [size for _, size in opened]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """The index entries of these samples. No tar is opened."""
        shards = self._shards(numbers)
        entries = np.empty(len(numbers), INDEX)
        for shard in np.unique(shards):
            here = shards == shard
            entries[here] = self.indexes[shard][numbers[here] - self._starts[shard]]
        return entries

    def tar_of(self, number: int) -> str:
        return self.tars[int(self._shards(np.array(number)))]

    def read(self, numbers: np.ndarray) -> list[Sample]:
        """These samples, each checked against its index entry."""
        entries = self.entries(numbers)[["offset", "size", "checksum", "source", "target", "y"]].tolist()
        ranges = []
        for shard, (offset, size, *_) in zip(self._shards(numbers).tolist(), entries, strict=True):
            if offset + size > self._tar_sizes[shard]:
                raise damaged(self.folder / index_name(self.tars[shard]), "it points past the end of its tar")
            ranges.append((self.tars[shard], offset, size))
        samples, contents = [], self.folder.read_ranges(ranges)
        for (tar, *_), (offset, _, checksum, *lengths), raw in zip(ranges, entries, contents, strict=True):
            if xxh3_64_intdigest(raw) != checksum:
                raise damaged(self.folder / tar, f"the sample at byte {offset:,} does not match its checksum")
            samples.append(sample := _decode(raw))
            if [len(sample.source), len(sample.target), len(sample.y)] != lengths:
                raise damaged(self.folder / index_name(tar), f"it has the wrong lengths for byte {offset:,}")
        return samples

    def _shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1


def _allow_open_files(count: int) -> None:
    """Each memory map holds a file open, and a terabyte has more shards than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _open_indexes(folder: Location, counts: dict[str, int]) -> Iterator[tuple[np.ndarray, int]]:
    """Each tar's index and size. An index on a disk is mapped, and one in a store is fetched."""
    sizes, names = folder.sizes(), [index_name(tar) for tar in counts]
    if missing := [name for name in (*counts, *names) if name not in sizes]:
        raise damaged(folder, f"{folder / missing[0]} is missing")
    fetched = [] if folder.local else folder.read_ranges([(name, 0, sizes[name]) for name in names])
    for number, (tar, name) in enumerate(zip(counts, names, strict=True)):
        try:
            index = (
                np.load(folder.local / name, mmap_mode="r") if folder.local else np.load(io.BytesIO(fetched[number]))
            )
        except (ValueError, EOFError) as error:
            raise damaged(folder / name, summary(error)) from error
        if index.dtype != INDEX or len(index) != counts[tar]:
            raise damaged(folder / name, f"it does not list the manifest's {counts[tar]} samples")
        if sizes[tar] < index[-1]["offset"] + index[-1]["size"]:
            raise damaged(folder / tar, "it is cut short")
        yield index.view(np.ndarray), sizes[tar]


def _decode(raw: bytes) -> Sample:
    """`tarfile` and `np.load` copy, and take longer over the headers than the read takes. These bytes are checked."""
    members, at, view = {}, 0, memoryview(raw)
    while at < len(raw):
        name, size = raw[at : at + 100].rstrip(b"\0").decode().split(".")[1], int(raw[at + 124 : at + 135], 8)
        members[name] = view[at + _BLOCK : at + _BLOCK + size]
        at += _BLOCK + size + -size % _BLOCK
    text = Text(**json.loads(bytes(members.pop("text"))))
    dtypes = {"a": FEATURE, "b": np.dtype("i1") if "b_scale" in members else FEATURE, "b_scale": FEATURE}
    arrays = {
        name: np.frombuffer(npy, dtypes.get(name, ID), offset=10 + int.from_bytes(npy[8:10], "little"))
        for name, npy in members.items()
    }
    rows = {"b": len(arrays["source"]), "b_scale": 2}
    return Sample(text, **{name: x.reshape(rows[name], -1) if name in rows else x for name, x in arrays.items()})
