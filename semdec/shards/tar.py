"""These functions write and parse the members of a shard: USTAR tar entries, most of which hold a `.npy` file.

They give the same bytes as webdataset's `TarWriter` and `np.save`. They exist because building and parsing headers
with `tarfile` and `np.load` takes longer than the I/O itself.
"""

import copy
import io
import tarfile
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

_Size = TypeVar("_Size", int, np.ndarray)

BLOCK_BYTES = 512
"""The size of a tar block. A member's header is one block, and its content is padded to whole blocks."""
NPY_HEADER_BYTES = 128
"""The size of the header that precedes the values in a `.npy` member."""

# The positions of three fields in a member's header. The size and the checksum are written as octal digits.
_NAME_FIELD = slice(0, 100)
_SIZE_FIELD = slice(124, 135)
_CHECKSUM_FIELD = slice(148, 154)

_SIZE_DIGIT_POSITIONS = np.arange(_SIZE_FIELD.start, _SIZE_FIELD.stop)
_SIZE_DIGIT_WEIGHTS = 8 ** np.arange(len(_SIZE_DIGIT_POSITIONS))[::-1]
_MAX_CACHED_HEADERS = 1 << 14


def member_bytes(content_bytes: _Size) -> _Size:
    """Return the space that a member with this much content takes in a tar, including its header and padding."""
    return BLOCK_BYTES + content_bytes + -content_bytes % BLOCK_BYTES


def encode_sample_members(key: str, contents: dict[str, bytes]) -> bytes:
    """Return the tar members of one sample, sorted by name.

    `contents` maps a suffix such as "target.npy" to the content of the member that is named "KEY.target.npy".
    """
    key_bytes = key.encode()
    key_checksum = sum(key_bytes)
    pieces: list[bytes] = []
    for suffix in sorted(contents):
        content = contents[suffix]
        template = _header_template(len(key_bytes), suffix, len(content))
        checksum = b"%06o" % (template.checksum_without_key + key_checksum)
        padding = bytes(-len(content) % BLOCK_BYTES)
        pieces += key_bytes, template.before_checksum, checksum, template.after_checksum, content, padding
    return b"".join(pieces)


def end_of_archive(bytes_written: int) -> bytes:
    """Return the bytes that end a tar: two empty blocks, and padding to a multiple of the tar record size."""
    marker_bytes = 2 * BLOCK_BYTES
    return bytes(marker_bytes + -(bytes_written + marker_bytes) % tarfile.RECORDSIZE)


def iter_members(raw: bytes) -> Iterator[tuple[str, memoryview]]:
    """Yield each member's suffix, such as "y.npy", and its content, without copying or validating anything."""
    view = memoryview(raw)
    offset = 0
    while offset < len(raw):
        content_start = offset + BLOCK_BYTES
        header = raw[offset:content_start]
        suffix = ".".join(header[_NAME_FIELD].rstrip(b"\0").decode().split(".")[-2:])
        size = int(header[_SIZE_FIELD], 8)
        yield suffix, view[content_start : content_start + size]
        offset += member_bytes(size)


def read_content_sizes(buffer: np.ndarray, header_offsets: np.ndarray) -> np.ndarray:
    """Return the content size that is written in the member header at each of these offsets of a uint8 buffer.

    An offset that does not point at a header gives a meaningless number, and raises no error.
    """
    digits = buffer.take(header_offsets[..., None] + _SIZE_DIGIT_POSITIONS, mode="clip") - ord("0")
    return digits @ _SIZE_DIGIT_WEIGHTS


def encode_npy(array: np.ndarray) -> bytes:
    """Return an array as the content of a `.npy` file, in C order."""
    return _npy_header(array.dtype, array.shape) + array.tobytes()


def decode_npy(content: memoryview) -> np.ndarray:
    """Return a view of the array in the content of a `.npy` file."""
    dtype, shape = _parse_npy_header(bytes(content[:NPY_HEADER_BYTES]))
    return np.ndarray(shape, dtype, buffer=content, offset=NPY_HEADER_BYTES)


class _HeaderTemplate(NamedTuple):
    """A member's header without the sample's key at its start, so that many samples can reuse it."""

    before_checksum: bytes
    checksum_without_key: int
    """The checksum is the sum of the header's bytes, so the key's bytes can be added to it later."""
    after_checksum: bytes


@lru_cache(maxsize=_MAX_CACHED_HEADERS)
def _header_template(key_length: int, suffix: str, size: int) -> _HeaderTemplate:
    placeholder_key = "\1" * key_length
    member = copy.copy(_webdataset_member())
    member.name = f"{placeholder_key}.{suffix}"
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return _HeaderTemplate(
        before_checksum=header[key_length : _CHECKSUM_FIELD.start],
        checksum_without_key=int(header[_CHECKSUM_FIELD], 8) - sum(placeholder_key.encode()),
        after_checksum=header[_CHECKSUM_FIELD.stop :],
    )


@cache
def _webdataset_member() -> tarfile.TarInfo:
    """Return a member with the owner, mode and timestamp that webdataset gives to all of its members."""
    from webdataset import TarWriter  # it imports torch, which a program that only reads shards may not need

    with TarWriter(io.BytesIO(), mtime=0) as writer:
        writer.write({"__key__": "a", "txt": ""})
        return writer.tarstream.members[0]


@lru_cache(maxsize=_MAX_CACHED_HEADERS)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


@lru_cache(maxsize=_MAX_CACHED_HEADERS)
def _parse_npy_header(header: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    shape, _fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    return dtype, shape
