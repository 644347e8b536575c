"""This module declares the arrays that a sample can have, with the dtype and shape of each.

The declaration and a sample's index record together give the size and position of every array in the sample's tar
members. So training can copy those bytes to the device and read the arrays there, without parsing them on the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semdec.shards.manifest import BDtype, EncoderInfo, StoredFeatures
from semdec.shards.samples import DIGEST_DTYPE, ID_DTYPE, TEXT_MEMBER
from semdec.shards.tar import BLOCK_BYTES, NPY_HEADER_BYTES, member_bytes, read_content_sizes

Count = int | np.ndarray
"""A number for one sample, or an array (N,) with a number for each of N samples."""


@dataclass(frozen=True)
class SampleFormat:
    """The settings of a shard set that decide which arrays its samples have, and their dtypes and widths."""

    has_a: bool
    has_b: bool
    has_digest: bool
    has_retokenized: bool
    a_width: int
    b_width: int
    float_dtype: np.dtype
    b_is_int8: bool

    @staticmethod
    def create(encoder: EncoderInfo, features: StoredFeatures, b_dtype: BDtype) -> "SampleFormat":
        return SampleFormat(
            has_a=features != "none",
            has_b=features == "ab",
            has_digest=not encoder.has_token_ids,
            has_retokenized=encoder.retokenizes,
            a_width=encoder.shape.a.width,
            b_width=encoder.shape.b.width,
            float_dtype=encoder.storage_dtype,
            b_is_int8=b_dtype == "int8",
        )


class SampleDims(NamedTuple):
    """The array dimensions that vary from sample to sample."""

    source_tokens: Count
    retokenized_tokens: Count
    target_tokens: Count
    y_tokens: Count
    b_vectors: Count

    @staticmethod
    def from_index(records: np.ndarray) -> "SampleDims":
        # The lengths are widened from int32, which could overflow when they are multiplied to give bytes.
        source_lengths = records["source"].astype(np.int64)
        return SampleDims(
            source_tokens=source_lengths,
            retokenized_tokens=records["spelling"].astype(np.int64),
            target_tokens=records["target"].astype(np.int64),
            y_tokens=records["y"].astype(np.int64),
            b_vectors=source_lengths,
        )


@dataclass(frozen=True)
class ArraySpec:
    """An `ArraySpec` describes one of a sample's arrays."""

    name: str
    """The name of the field of `Sample`, and of the tar member."""
    belongs_to_problem: bool
    """Whether the array describes the problem, and not the answer."""
    dtype: Callable[[SampleFormat], np.dtype]
    shape: Callable[[SampleFormat, SampleDims], tuple[Count, ...]]
    is_stored: Callable[[SampleFormat], bool] = lambda fmt: True
    """Whether the samples of a shard set have this array."""

    def nbytes(self, fmt: SampleFormat, dims: SampleDims) -> Count:
        """Return the size of the array's values, without any header."""
        return math.prod(self.shape(fmt, dims), start=self.dtype(fmt).itemsize)


RETOKENIZED_COLUMNS = "id", "start", "stop"
"""The three numbers that a retokenized source has for each token. See `Sample.spelling`."""

ARRAYS = (
    ArraySpec(
        "a",
        belongs_to_problem=True,
        dtype=lambda fmt: fmt.float_dtype,
        shape=lambda fmt, dims: (fmt.a_width,),
        is_stored=lambda fmt: fmt.has_a,
    ),
    ArraySpec(
        "b",
        belongs_to_problem=True,
        dtype=lambda fmt: np.dtype(np.int8) if fmt.b_is_int8 else fmt.float_dtype,
        shape=lambda fmt, dims: (dims.b_vectors, fmt.b_width),
        is_stored=lambda fmt: fmt.has_b,
    ),
    ArraySpec(
        "b_scale",
        belongs_to_problem=True,
        dtype=lambda fmt: fmt.float_dtype,
        shape=lambda fmt, dims: (2, fmt.b_width),
        is_stored=lambda fmt: fmt.has_b and fmt.b_is_int8,
    ),
    ArraySpec(
        "digest",
        belongs_to_problem=True,
        dtype=lambda fmt: DIGEST_DTYPE,
        shape=lambda fmt, dims: (1,),
        is_stored=lambda fmt: fmt.has_digest,
    ),
    ArraySpec(
        "source",
        belongs_to_problem=True,
        dtype=lambda fmt: ID_DTYPE,
        shape=lambda fmt, dims: (dims.source_tokens,),
    ),
    ArraySpec(
        "spelling",
        belongs_to_problem=True,
        dtype=lambda fmt: ID_DTYPE,
        shape=lambda fmt, dims: (dims.retokenized_tokens, len(RETOKENIZED_COLUMNS)),
        is_stored=lambda fmt: fmt.has_retokenized,
    ),
    ArraySpec(
        "target",
        belongs_to_problem=False,
        dtype=lambda fmt: ID_DTYPE,
        shape=lambda fmt, dims: (dims.target_tokens,),
    ),
    ArraySpec(
        "y",
        belongs_to_problem=False,
        dtype=lambda fmt: ID_DTYPE,
        shape=lambda fmt, dims: (dims.y_tokens,),
    ),
)
"""Every array that a sample can have. They are sorted by name, as the members in a tar are."""

_OFFSETS = np.dtype([(spec.name, np.int64) for spec in ARRAYS])
_FOLLOWS_TEXT_MEMBER = np.array([f"{spec.name}.npy" > TEXT_MEMBER for spec in ARRAYS])
_BELONGS_TO_PROBLEM = np.array([spec.belongs_to_problem for spec in ARRAYS])


def sample_bytes(fmt: SampleFormat, dims: SampleDims, text_bytes: int) -> tuple[int, int]:
    """Return the space that a sample's problem and its answer take in a tar, if `text.json` has `text_bytes` bytes."""
    sizes = {
        spec: member_bytes(NPY_HEADER_BYTES + int(spec.nbytes(fmt, dims))) for spec in ARRAYS if spec.is_stored(fmt)
    }
    problem = sum(size for spec, size in sizes.items() if spec.belongs_to_problem)
    return problem, sum(sizes.values()) - problem + member_bytes(text_bytes)


def npy_sizes(fmt: SampleFormat, records: np.ndarray) -> np.ndarray:
    """Return the size of each `.npy` file in the samples that have these index records.

    The result has a row for each sample and a column for each of `ARRAYS`. An array that is not stored has size 0.
    """
    dims = SampleDims.from_index(records)
    sizes = np.zeros((len(records), len(ARRAYS)), np.int64)
    for column, spec in enumerate(ARRAYS):
        if spec.is_stored(fmt):
            sizes[:, column] = NPY_HEADER_BYTES + spec.nbytes(fmt, dims)
    return sizes


def problem_bytes(sizes: np.ndarray) -> np.ndarray:
    """Return the size of the problem's members, with which each sample starts. `sizes` comes from `npy_sizes`."""
    return (member_bytes(sizes) * (sizes > 0))[:, _BELONGS_TO_PROBLEM].sum(1)


def locate_text(sample_sizes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of the text member in each sample, and that member's size. `sizes` comes from `npy_sizes`."""
    member_sizes = member_bytes(sizes) * (sizes > 0)
    return member_sizes[:, ~_FOLLOWS_TEXT_MEMBER].sum(1), sample_sizes - member_sizes.sum(1)


def locate_problem_array(sizes: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of an array's values within each of N samples, and their size. `sizes` comes from `npy_sizes`.

    The index alone gives these, because the arrays of a problem come before the text member, whose size it lacks.
    """
    column = [spec.name for spec in ARRAYS].index(name)
    assert not _FOLLOWS_TEXT_MEMBER[column]
    earlier_sizes = sizes[:, :column]
    header_offsets = (member_bytes(earlier_sizes) * (earlier_sizes > 0)).sum(1)
    return header_offsets + (BLOCK_BYTES + NPY_HEADER_BYTES), sizes[:, column] - NPY_HEADER_BYTES


def locate_arrays(
    buffer: np.ndarray, starts: np.ndarray, ends: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the arrays of N samples in a uint8 buffer, where sample i occupies `buffer[starts[i] : ends[i]]`.

    `sizes` comes from `npy_sizes`. Return two arrays (N,):

    - Records with a field for each of `ARRAYS`, which holds the offset of the array's first value in the buffer. An
      array that is not stored has offset 0.
    - A mask of the samples whose tar headers confirm `sizes`.
    """
    is_stored = sizes > 0
    member_sizes = member_bytes(sizes) * is_stored
    # The index does not record the size of the text member, which is whatever the arrays leave over.
    text_member_sizes = ends - starts - member_sizes.sum(1)
    bytes_before = member_sizes.cumsum(1) - member_sizes + text_member_sizes[:, None] * _FOLLOWS_TEXT_MEMBER
    header_offsets = starts[:, None] + bytes_before

    sizes_match = (read_content_sizes(buffer, header_offsets) * is_stored == sizes).all(1)
    value_offsets = (header_offsets + (BLOCK_BYTES + NPY_HEADER_BYTES)) * is_stored
    return value_offsets.view(_OFFSETS)[:, 0], sizes_match
