"""A sample, as it lies in a tar, and its record in the index beside that tar."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.shards.storage import Location

ID, FEATURE, WIDE_FEATURE, DIGEST = map(np.dtype, ["<i4", "<f2", "<f4", "<u8"])
INDEX = np.dtype(
    [
        ("offset", "<u8"),  # where the sample's tar members start,
        ("size", "<u8"),  # how many bytes they take,
        ("checksum", "<u8"),  # and the hash of those bytes
        ("source", "<i4"),  # lengths of the id arrays
        ("target", "<i4"),
        ("y", "<i4"),
        ("problem", "<u8"),  # hashes of two texts, which tell repeats apart without a read
        ("solution", "<u8"),
        ("content", "<u8"),  # hash of all texts and ids: the sample's part in the fingerprint
        ("spelling", "<i4"),  # last, since a set without spellings does not store it
    ]
)
SHORT_INDEX = np.dtype(INDEX.descr[:-1])
ARRAYS = "a", "b", "b_scale", "source", "spelling", "target", "y"
_MEMBERS = "a", "b", "b_scale", "digest", "source", "spelling", "target", "text", "y"  # in a tar's order
_BESIDE_TEXT = "file", "kept"
_BLOCK, _NPY_HEADER, _NPY_TYPE = 512, 128, slice(21, 24)
_SIZE_DIGITS, _OCTAL = np.arange(124, 135), 8 ** np.arange(10, -1, -1)  # of a member's size, in its header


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
    digest: np.ndarray | None = None
    """(1,): the hash of a file, or of a user's own features. That is then the problem, and `source` is all zeros."""
    spelling: np.ndarray | None = None
    """(P, 3): the problem in the vocabulary's ids, each with the start and the stop of its rows of B."""
    file: str = ""
    """The path of its recording or picture. Like the `kept` columns, it is no part of the sample's content."""
    kept: dict[str, str] = field(default_factory=dict)

    @property
    def shown_problem(self) -> str:
        return self.text.problem or self.file

    def text_member(self) -> bytes:
        beside = {name: value for name in _BESIDE_TEXT if (value := getattr(self, name))}
        return json.dumps(vars(self.text) | beside).encode()

    @property
    def problem_hash(self) -> int:
        return text_hash(self.text.problem) if self.digest is None else int(self.digest[0])


def index_name(tar: str) -> str:
    return f"{tar.removesuffix('.tar')}.index.npy"


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def content_hash(sample: Sample) -> int:
    ids = (sample.source, sample.target, sample.y)
    head = json.dumps([*vars(sample.text).values(), *map(len, ids)]).encode()
    arrays = (array for array in (*ids, sample.digest, sample.spelling) if array is not None)
    return xxh3_64_intdigest(head + b"".join(array.tobytes() for array in arrays))


def recast(index: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same records with fewer fields at their end, or with more, which are 0."""
    found, size = np.zeros((len(index), dtype.itemsize), np.uint8), min(index.itemsize, dtype.itemsize)
    found[:, :size] = index.view(np.uint8).reshape(len(index), index.itemsize)[:, :size]
    return found.view(dtype)[:, 0]


def tar_bytes(members: Iterable[int]) -> int:
    """The room that members of these sizes take in a tar."""
    return sum(_BLOCK + size + -size % _BLOCK for size in members)


class ShardWriter:
    """Writes the bytes of webdataset's `TarWriter`, and keeps their headers. Making each anew slows a build."""

    def __init__(self, file: BinaryIO, prefix: str) -> None:
        self._file, self._prefix, self._offset = file, prefix, 0
        self.entries: list[tuple[int, ...]] = []

    def add(self, sample: Sample) -> None:
        key, parts = f"{self._prefix}-{len(self.entries):07}".encode(), list[bytes]()
        key_sum = sum(key)
        for name in _MEMBERS:
            if name == "text":
                content = sample.text_member()
            elif (array := getattr(sample, name)) is not None:
                content = _npy_header(array.dtype, array.shape) + array.tobytes()
            else:
                continue
            before, total, after = _tar_header(len(key), name, len(content))
            parts += key, before, b"%06o" % (total + key_sum), after, content, bytes(-len(content) % _BLOCK)
        self._file.write(raw := b"".join(parts))
        lengths = len(sample.source), len(sample.target), len(sample.y)
        hashes = sample.problem_hash, text_hash(sample.text.solution), content_hash(sample)
        spelling = 0 if sample.spelling is None else len(sample.spelling)
        self.entries.append((self._offset, len(raw), xxh3_64_intdigest(raw), *lengths, *hashes, spelling))
        self._offset += len(raw)

    def close(self) -> None:
        self._file.write(bytes(2 * _BLOCK + -(self._offset + 2 * _BLOCK) % tarfile.RECORDSIZE))


@lru_cache(maxsize=1 << 14)
def _tar_header(key_length: int, name: str, size: int) -> tuple[bytes, int, bytes]:
    """What lies between the key and the checksum, the checksum without the key, and what follows it."""
    member = copy(_stock_member())
    member.name, member.size = "\1" * key_length + f".{name}.{'json' if name == 'text' else 'npy'}", size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return header[key_length:148], int(header[148:154], 8) - key_length, header[154:]


@cache
def _stock_member() -> tarfile.TarInfo:
    from webdataset import TarWriter  # it imports torch, which a reader may not need

    with TarWriter(io.BytesIO(), mtime=0) as writer:
        writer.write({"__key__": "a", "txt": ""})
        return writer.tarstream.members[0]


@lru_cache(maxsize=1 << 14)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": dtype.str, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


@contextmanager
def writing_shard(folder: Location, tar: str) -> Iterator[ShardWriter]:
    """The tar and its index appear when the block ends well. The index is first, so a tar without one is not ours."""
    with (folder / tar).writing() as path:
        with path.open("wb", buffering=1 << 20) as file:
            yield (writer := ShardWriter(file, prefix=tar.removesuffix(".tar")))
            writer.close()
        with (folder / index_name(tar)).writing() as index_path, index_path.open("wb") as index_file:
            index = np.array(writer.entries, INDEX)
            np.save(index_file, index if index["spelling"].any() else recast(index, SHORT_INDEX))


def find_arrays(buffer: np.ndarray, starts: np.ndarray, ends: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """(N, 7): where the numbers of each of `ARRAYS` start, in the samples that lie between these bytes of the buffer.
    And (N,): whether a sample's headers agree.

    `sizes` (N, 8) are their bytes, with the digest's after `b_scale`, and -1 for what a set lacks, which then starts at
    0. Members are in the order of their names, so only the text lies between the last two.
    """
    is_there, sizes = sizes >= 0, sizes + _NPY_HEADER
    room = (_BLOCK + sizes + -sizes % _BLOCK) * is_there
    headers = starts[:, None] + room.cumsum(1) - room
    headers[:, -1] = ends - room[:, -1]
    digits = buffer.take(headers[:, :, None] + _SIZE_DIGITS, mode="clip") - ord("0")
    agree = ((digits @ _OCTAL == sizes) | ~is_there).all(1)
    return ((headers + _BLOCK + _NPY_HEADER) * is_there)[:, [0, 1, 2, 4, 5, 6, 7]], agree


def decode_sample(raw: bytes) -> Sample:
    """`tarfile` and `np.load` copy, and take longer over the headers than the read takes. These bytes are checked."""
    members, at, view = {}, 0, memoryview(raw)
    while at < len(raw):
        name, size = raw[at : at + 100].rstrip(b"\0").decode().split(".")[1], int(raw[at + 124 : at + 135], 8)
        members[name] = view[at + _BLOCK : at + _BLOCK + size]
        at += _BLOCK + size + -size % _BLOCK
    texts = json.loads(bytes(members.pop("text")))
    beside = {name: texts.pop(name) for name in _BESIDE_TEXT if name in texts}
    arrays = {
        name: np.frombuffer(npy, str(npy[_NPY_TYPE], "ascii"), offset=_NPY_HEADER) for name, npy in members.items()
    }
    rows = {"b": len(arrays["source"]), "b_scale": 2, "spelling": len(arrays.get("spelling", ())) // 3}
    shaped = {name: x.reshape(rows[name], -1) if name in rows else x for name, x in arrays.items()}
    return Sample(Text(**texts), **shaped, **beside)  # type: ignore[arg-type]
