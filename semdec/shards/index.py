"""Each tar has an index beside it: a `.npy` file with one record for each sample.

A record holds enough to plan batches and to find duplicates without opening the tar.
"""

from operator import itemgetter

import numpy as np

INDEX = np.dtype(
    [
        ("offset", "<u8"),  # the position in the tar at which the sample's members start
        ("size", "<u8"),  # the number of bytes in those members, without the gap
        ("checksum", "<u8"),  # the hash of those bytes
        ("source", "<i4"),  # the number of source tokens, which is also the number of vectors in Data B
        ("target", "<i4"),  # the number of target tokens, including BOS and EOS
        ("y", "<i4"),  # the number of Y-Encoder tokens
        ("problem", "<u8"),  # the hash of the problem
        ("solution", "<u8"),  # the hash of the solution
        ("content", "<u8"),  # the hash of all texts and token ids, which goes into the shard set's fingerprint
        ("spelling", "<i4"),  # the number of tokens in the retokenized source, or 0 if there is none
        ("gap", "<u8"),  # the bytes between the problem's members and the answer's, which earlier references take
    ]
)
"""The dtype of an index record in memory."""

_SHORTER_INDEXES = np.dtype(INDEX.descr[:-2]), np.dtype(INDEX.descr[:-1])
"""The dtypes of a record on disk in a shard set that does not need the last fields."""

index_record = itemgetter(*(name for name, *_ in INDEX.descr))
"""A function that turns a dict of a record's fields into a tuple in the order of `INDEX`."""

LENGTH_FIELDS = "source", "target", "y", "spelling"
"""The fields of a record that count tokens."""

_MAX_SAMPLE_BYTES = 1 << 31
_MAX_TAR_BYTES = 1 << 60


def index_name(tar: str) -> str:
    """Return the file name of the index that belongs to this tar."""
    return f"{tar.removesuffix('.tar')}.index.npy"


def stored_index_dtype(has_retokenized: bool, shares_features: bool) -> np.dtype:
    """Return the dtype of a shard set's index records on disk: the shortest that has all the fields that it uses."""
    return INDEX if shares_features else _SHORTER_INDEXES[has_retokenized]


def upgrade_index(stored: np.ndarray) -> np.ndarray:
    """Widen shorter records that were read from disk to `INDEX`. Return any other array unchanged."""
    if stored.dtype in _SHORTER_INDEXES and stored.ndim == 1:
        return resize_records(stored, INDEX)
    return stored


def resize_records(records: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert records to a dtype that has the same fields, with some dropped or added at the end. New fields are 0.

    This copies raw bytes, which is much faster than NumPy's assignment field by field.
    """
    common_bytes = min(records.itemsize, dtype.itemsize)
    old_bytes = records.view(np.uint8).reshape(len(records), records.itemsize)
    new_bytes = np.zeros((len(records), dtype.itemsize), np.uint8)
    new_bytes[:, :common_bytes] = old_bytes[:, :common_bytes]
    return new_bytes.view(dtype)[:, 0]


def is_plausible(records: np.ndarray) -> np.ndarray:
    """Return a mask of the records whose offset, size and lengths are within sensible bounds.

    These numbers are used to plan batches and allocate buffers before any checksum has been verified.
    """
    sizes = records["size"]
    lengths = np.array([records[field] for field in LENGTH_FIELDS])
    is_within_a_tar = np.maximum(records["offset"], records["gap"]) < _MAX_TAR_BYTES
    location_is_valid = (sizes > 0) & (sizes < _MAX_SAMPLE_BYTES) & is_within_a_tar
    lengths_are_valid = ((lengths >= 0) & (lengths < sizes)).all(0) & (records["target"] > 0)
    return location_is_valid & lengths_are_valid
