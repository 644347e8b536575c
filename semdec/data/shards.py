"""The shard format, for writer and reader: WebDataset tars, each with an index for random access."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.data.index import INDEX, index_name, read_indexes, read_records
from semdec.data.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damaged
from semdec.data.storage import Location, Place

ID, FEATURE = np.dtype("<i4"), np.dtype("<f2")
ENTRY = np.dtype([*INDEX.descr, ("number", "<i8")])
"""An index record with its sample's number, which is all that it takes to read the sample."""
_MOST_HELD = 1 << 20  # samples in a split whose index is kept in memory, at 60 bytes each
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


def tar_bytes(members: Iterable[int]) -> int:
    """The room that members of these sizes take in a tar."""
    return sum(_BLOCK + size + -size % _BLOCK for size in members)


def fingerprint(folder: Place, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Names a set's content: texts, ids, settings and encoder revision, and not how any of it is stored."""
    sizes = [sum(shards[split].values()) for split in SPLITS]
    digest = hashlib.sha256(json.dumps([encoder.revision, encoder.pooling, *astuple(text), *sizes]).encode())
    for split in SPLITS:
        for index in read_indexes(Location(folder) / split, shards[split]):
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
    """The samples of one split by number, whatever tar they are in. Safe to share between threads.

    Opening a large one reads nothing: each record of its index is read when it is needed.
    """

    def __init__(self, folder: Place, manifest: Manifest, name: str) -> None:
        self.manifest, self.folder, self._counts = manifest, Location(folder) / name, manifest.shards[name]
        self.tars, self._starts = list(self._counts), np.cumsum([0, *self._counts.values()])
        self._held = np.concatenate([np.empty(0, INDEX), *self.indexes()]) if len(self) <= _MOST_HELD else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def indexes(self) -> Iterator[np.ndarray]:
        return read_indexes(self.folder, self._counts)

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """The index entries of these samples. No tar is opened."""
        entries, fields = np.empty(len(numbers), ENTRY), list(INDEX.names or ())
        if self._held is None:
            shards = self._shards(numbers)
            entries[fields] = read_records(self.folder, self.tars, shards, numbers - self._starts[shards])
        else:
            entries[fields] = self._held[numbers]
        entries["number"] = numbers
        return entries

    def tar_of(self, number: int) -> str:
        return self.tars[int(self._shards(np.array(number)))]

    def read(self, numbers: np.ndarray) -> list[Sample]:
        return self.fetch(self.entries(numbers))

    def fetch(self, entries: np.ndarray) -> list[Sample]:
        """The samples of these entries, each checked against its own."""
        tars = [self.tars[shard] for shard in self._shards(entries["number"]).tolist()]
        records = entries[["offset", "size", "checksum", "source", "target", "y"]].tolist()
        contents = self.folder.read_ranges([(tar, *record[:2]) for tar, record in zip(tars, records, strict=True)])
        samples = []
        for tar, (offset, _, checksum, *lengths), raw in zip(tars, records, contents, strict=True):
            if xxh3_64_intdigest(raw) != checksum:
                how = f"the sample at byte {offset:,} does not match its checksum in {index_name(tar)}"
                raise damaged(self.folder / tar, how)
            samples.append(sample := _decode(raw))
            if [len(sample.source), len(sample.target), len(sample.y)] != lengths:
                raise damaged(self.folder / index_name(tar), f"it has the wrong lengths for byte {offset:,}")
        return samples

    def _shards(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1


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
