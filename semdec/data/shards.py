"""The shard format, for writer and reader: WebDataset tars, each with an index for random access."""

import hashlib
import io
import json
import os
import resource
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.data.manifest import SPLITS, EncoderInfo, Manifest, TextFormat, damaged
from semdec.errors import summary
from semdec.files import write_atomically

TABLE = "table.safetensors"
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


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def content_hash(sample: Sample) -> int:
    ids = (sample.source, sample.target, sample.y)
    head = json.dumps([*asdict(sample.text).values(), *map(len, ids)]).encode()
    return xxh3_64_intdigest(head + b"".join(array.tobytes() for array in ids))


def index_path(tar: Path) -> Path:
    return tar.with_suffix(".index.npy")


def fingerprint(folder: Path, shards: dict[str, dict[str, int]], encoder: EncoderInfo, text: TextFormat) -> str:
    """Names a set's content: texts, ids, settings and encoder revision, and not how any of it is stored."""
    sizes = [sum(shards[split].values()) for split in SPLITS]
    digest = hashlib.sha256(json.dumps([encoder.revision, encoder.pooling, *astuple(text), *sizes]).encode())
    for split in SPLITS:
        for name, count in shards[split].items():
            digest.update(_open_index(folder / split / name, count)["content"].tobytes())
    return digest.hexdigest()


class ShardWriter:
    """Writes one tar and, on `finish`, its index."""

    def __init__(self, path: Path) -> None:
        from webdataset import TarWriter  # it imports torch, which a reader may not need

        self.path, self._file = path, path.open("wb")
        self._tar = TarWriter(self._file, mtime=0)
        self.entries: list[tuple[int, ...]] = []

    @property
    def size(self) -> int:
        return self._tar.tarstream.offset

    def add(self, sample: Sample) -> None:
        arrays = {f"{name}.npy": value for name, value in vars(sample).items() if isinstance(value, np.ndarray)}
        offset = self.size
        key = f"{self.path.stem}-{len(self.entries):07}"
        self._tar.write({"__key__": key, "text.json": asdict(sample.text), **arrays})
        lengths = len(sample.source), len(sample.target), len(sample.y)
        hashes = text_hash(sample.text.problem), text_hash(sample.text.solution), content_hash(sample)
        self.entries.append((offset, self.size - offset, 0, *lengths, *hashes))

    def finish(self) -> None:
        self._tar.close()
        self._file.close()
        index = np.array(self.entries, INDEX)
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            index["checksum"] = [xxh3_64_intdigest(file.read(size)) for size in index["size"].tolist()]
        npy = io.BytesIO()
        np.save(npy, index)
        write_atomically(index_path(self.path), npy.getvalue())


class Split:
    """The samples of one split by number, whatever tar they are in. Safe to share between threads."""

    def __init__(self, folder: Path, manifest: Manifest, name: str) -> None:
        self.manifest = manifest
        counts = manifest.shards[name]
        self.tars = [folder / name / tar for tar in counts]
        self._starts = np.cumsum([0, *counts.values()])
        _allow_open_files(len(counts))
        self.indexes = [_open_index(tar, count) for tar, count in zip(self.tars, counts.values(), strict=True)]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        """The index entries of these samples. No tar is opened."""
        shards = np.searchsorted(self._starts, numbers, side="right") - 1
        entries = np.empty(len(numbers), INDEX)
        for shard in np.unique(shards):
            here = shards == shard
            entries[here] = self.indexes[shard][numbers[here] - self._starts[shard]]
        return entries

    def __getitem__(self, number: int) -> Sample:
        shard = int(self._starts.searchsorted(number, side="right")) - 1
        tar, row = self.tars[shard], int(number - self._starts[shard])
        offset, size, checksum, *lengths = self.indexes[shard][row].item()[:6]
        with tar.open("rb", buffering=0) as file:
            raw = os.pread(file.fileno(), size, offset)
        if xxh3_64_intdigest(raw) != checksum:
            raise damaged(tar, f"sample {row} does not match its checksum")
        members = _members(memoryview(raw))
        source, target, y = (_array(members[f"{name}.npy"], ID) for name in ("source", "target", "y"))
        if [len(source), len(target), len(y)] != lengths:
            raise damaged(index_path(tar), f"it has the wrong lengths for sample {row}")
        text = Text(**json.loads(bytes(members["text.json"])))
        if "a.npy" not in members:
            return Sample(text, source, target, y)
        a, b = _array(members["a.npy"], FEATURE), _array(members["b.npy"], FEATURE)
        return Sample(text, source, target, y, a, b.reshape(len(source), -1))


def _allow_open_files(count: int) -> None:
    """Each memory map holds a file open, and a terabyte has more shards than the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _open_index(tar: Path, count: int) -> np.ndarray:
    path = index_path(tar)
    for file in (tar, path):
        if not file.is_file():
            raise damaged(tar.parent.parent, f"{file} is missing")
    try:
        index = np.load(path, mmap_mode="r", allow_pickle=False).view(np.ndarray)
    except (ValueError, EOFError) as error:
        raise damaged(path, summary(error)) from error
    if index.dtype != INDEX or len(index) != count:
        raise damaged(path, f"it does not list the manifest's {count} samples")
    if tar.stat().st_size < index[-1]["offset"] + index[-1]["size"]:
        raise damaged(tar, "it is cut short")
    return index


# `tarfile` and `np.load` copy, and take longer over the headers than the read takes. These bytes passed the checksum.
def _members(raw: memoryview) -> dict[str, memoryview]:
    members, at = {}, 0
    while at < len(raw):
        name, size = bytes(raw[at : at + 100]).rstrip(b"\0").decode(), int(bytes(raw[at + 124 : at + 135]), 8)
        members[name.partition(".")[2]] = raw[at + _BLOCK : at + _BLOCK + size]
        at += _BLOCK + size + -size % _BLOCK
    return members


def _array(npy: memoryview, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(npy, dtype, offset=10 + int.from_bytes(npy[8:10], "little"))
