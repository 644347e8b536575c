"""This module defines `PrecomputedFeatures`, and validates the arrays that a user supplies for them."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.errors import SemdecError, first_line
from semdec.settings.run import Pooling
from semdec.shards.samples import FEATURE_DTYPE

_MAX_MAGNITUDE = 1e30
_SHAPE_REMEDIES = {
    1: "It must be one vector.",
    2: "It must be one or more vectors of one width, as (rows, width).",
}
# Features in bfloat16 typically have magnitudes from 2**-47 to 2**17. These are the bit patterns of those two numbers.
_MIN_TYPICAL_BITS = 0x2800
_MAX_TYPICAL_BITS = 0x4800


@dataclass(frozen=True)
class PrecomputedFeatures:
    """`PrecomputedFeatures` holds one problem's Data A and Data B, when the user supplies them and no encoder runs.

    Both arrays are converted to fp32. Either may be None, but not both.
    """

    a: np.ndarray | None
    """Data A, one vector for the problem, with shape (width,)."""
    b: np.ndarray | None
    """Data B, one vector for each token or frame, with shape (length, width)."""
    storage_dtype: np.dtype = FEATURE_DTYPE
    """The dtype in which a shard stores the arrays."""
    files: tuple[str, ...] = ()
    """The paths of any .npy files that the arrays were read from, so that a build can notice if one changes."""
    unrounded: dict[str, np.ndarray] = field(default_factory=dict)
    """One vector of each array that was given in fp64, by the keys of `arrays`. It shows what fp32 has lost."""

    def __post_init__(self) -> None:
        for role, array in self.arrays().items():
            if array.dtype != np.float32:
                vectors = np.atleast_2d(array)
                self.unrounded[role] = vectors[len(vectors) // 2].copy()
                object.__setattr__(self, role.removeprefix("data_"), array.astype(np.float32))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that the user supplied, under the keys "data_a" and "data_b"."""
        arrays = {"data_a": self.a, "data_b": self.b}
        return {role: array for role, array in arrays.items() if array is not None}

    def data_a(self, pooling: Pooling | None) -> np.ndarray:
        """Return Data A if the user supplied it, and otherwise pool Data B. The result is not normalized."""
        if self.a is not None:
            return self.a
        assert self.b is not None
        if pooling == "mean":
            return self.b.mean(0, dtype=float).astype(np.float32)  # a sum in fp32 would blur values with an offset
        return self.b[0] if pooling == "cls" else self.b[-1]

    @cached_property
    def digest(self) -> int:
        """A 64-bit hash of the arrays in their storage dtype, which does not depend on the input's file format."""
        with np.errstate(over="ignore"):
            stored_bytes = b"".join(array.astype(self.storage_dtype).tobytes() for array in self.arrays().values())
        return xxh3_64_intdigest(stored_bytes)


def open_npy(path: Path, location: str) -> np.ndarray:
    """Memory-map a .npy file. An array of pickled objects cannot be mapped, so nothing is ever unpickled."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise SemdecError(
            f"{location}: cannot read {path}: {cause}.",
            "Write an array of numbers there with `numpy.save`. A path in a cell starts from its file's folder.",
        ) from error


def to_feature_array(value: Any, ndim: int, location: str) -> np.ndarray:
    """Convert a tensor, an array or nested lists to a validated array of floats with `ndim` dimensions.

    It is fp32 if that holds every number of the value's type, and otherwise fp64. A leading batch dimension of size 1,
    as a model returns it, is removed.
    """
    if isinstance(value, bytes):
        raise SemdecError(
            f"{location} holds bytes, which do not say what type of numbers they are.",
            'Convert each cell, such as with `numpy.frombuffer(cell, "float32").tolist()`.',
        )
    if hasattr(value, "detach"):  # a torch tensor
        value = to_numpy(value)
    type_code = value.dtype.str[1:] if isinstance(value, np.ndarray) else ""
    if type_code == "V2":  # `numpy.save` stores bfloat16 as two raw bytes
        raise _bfloat16_error(location)

    array = _to_floats(value, ndim, location)
    if array.ndim == ndim + 1 and len(array) == 1:
        array = array[0]
    if array.ndim != ndim or not array.size:
        raise SemdecError(f"{location} has the shape {array.shape}.", _SHAPE_REMEDIES[ndim])

    max_magnitude = np.abs(array).max()
    if np.isnan(max_magnitude):
        raise SemdecError(f"{location} holds NaN.", "Make its features again, or leave it out.")
    if max_magnitude > _MAX_MAGNITUDE:
        raise SemdecError(f"{location} holds {max_magnitude:g}.", "Make its features again, or leave it out.")
    was_int16 = type_code in ("u2", "i2")
    if _MIN_TYPICAL_BITS <= max_magnitude <= 0xFFFF and _looks_like_bfloat16_bits(array, was_int16):
        raise _bfloat16_error(location)
    return array


def to_numpy(tensor: Any) -> np.ndarray:
    """Convert a torch tensor to an array. NumPy has no bfloat16, so floats with fewer than 32 bits become fp32."""
    is_short_float = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_short_float else tensor).numpy(force=True)


def _to_floats(value: Any, ndim: int, location: str) -> np.ndarray:
    try:
        while _is_object_array(value):  # Arrow gives a list of lists as an array of arrays
            value = [item.tolist() if isinstance(item, np.ndarray) and item.dtype == object else item for item in value]
        array = np.asarray(value)
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        # A list may hold its numbers as strings, which only an unsafe cast parses.
        return array.astype(dtype, casting="unsafe" if isinstance(value, list) else "same_kind")
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        bad_text = re.search(r"string to float: (?:np\.str_\()?('.{0,40}')", str(error))
        cause = f"holds {bad_text[1]}, which is" if bad_text else "has rows of different widths, or something that is"
        raise SemdecError(f"{location} {cause} no number.", _SHAPE_REMEDIES[ndim]) from None


def _is_object_array(value: Any) -> bool:
    return getattr(value, "dtype", None) == object  # noqa: E721 (a dtype equals `object`, but is not `object`)


def _looks_like_bfloat16_bits(array: np.ndarray, was_int16: bool) -> bool:
    """Return whether the values are all integers that are the bit patterns of typical bfloat16 features.

    An array that had no 16-bit integer dtype needs more evidence: at least 16 values, with both signs among them.
    """
    if (array % 1).any():
        return False
    sign_bits, magnitude_bits = np.divmod(array % 0x10000, 0x8000)
    is_typical = (magnitude_bits == 0) | ((magnitude_bits >= _MIN_TYPICAL_BITS) & (magnitude_bits < _MAX_TYPICAL_BITS))
    if not is_typical.all():
        return False
    return was_int16 or bool(array.size >= 16 and sign_bits.any() and not sign_bits.all())


def _bfloat16_error(location: str) -> SemdecError:
    return SemdecError(
        f"{location} holds the bit patterns of bfloat16 numbers, and not the numbers.",
        'Save `tensor.float()`, or convert them: `(bits.view("uint16").astype("uint32") << 16).view("float32")`.',
    )
