"""Features that a user has made elsewhere: from a cell, a file or an argument to checked arrays."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.config import Pooling
from semdec.errors import SemdecError, summary
from semdec.shards.samples import FEATURE

_LARGEST = float(np.finfo(FEATURE).max)
_SHAPES = {1: "one vector", 2: "one or more vectors of one width, as (rows, width)"}


@dataclass(frozen=True)
class OwnFeatures:
    """One row's, in fp32. At least one of them is there."""

    a: np.ndarray | None
    b: np.ndarray | None

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that are there, by their columns' roles."""
        return {role: x for role, x in (("data_a", self.a), ("data_b", self.b)) if x is not None}

    def data_a(self, pooling: Pooling | None) -> np.ndarray:
        """As it was given, or else Data B pooled. Neither is normalized."""
        if self.a is not None:
            return self.a
        assert self.b is not None
        return self.b.mean(0) if pooling == "mean" else self.b[0 if pooling == "cls" else -1]

    @cached_property
    def digest(self) -> int:
        """Of the bytes in fp16, which are the same from a file of any type."""
        return xxh3_64_intdigest(b"".join(x.astype(FEATURE).tobytes() for x in self.arrays().values()))


def read_cell(value: Any, dimensions: int, folder: Path, where: str) -> np.ndarray | None:
    """Numbers, or the path of a .npy file from `folder`. None if the cell is empty."""
    if value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and value != value):
        return None
    if not isinstance(value, str):
        return as_array(value, dimensions, where)
    if not value.lower().endswith(".npy"):
        raise SemdecError(f"{where} holds the text {value[:40]!r}.", "Give a list of numbers, or a .npy file's path.")
    return as_array(open_npy(folder / value, where), dimensions, f"{where} ({value})")


def open_npy(path: Path, where: str) -> np.ndarray:
    """Mapped into memory, which nothing pickled can be."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise SemdecError(
            f"{where}: cannot read {path}: {getattr(error, 'strerror', None) or summary(error)}.",
            "Write an array of numbers there with `numpy.save`. A path in a cell starts from its file's folder.",
        ) from error


def as_array(value: Any, dimensions: int, where: str) -> np.ndarray:
    """In fp32, from a tensor, an array or lists. A batch of one, as a model returns it, is that one."""
    remedy = f"It must be {_SHAPES[dimensions]}."
    if hasattr(value, "detach"):
        value = value.detach().cpu().float()
    try:
        while getattr(value, "dtype", None) == object:  # noqa: E721 (how Arrow gives lists of lists)
            value = [item.tolist() if isinstance(item, np.ndarray) and item.dtype == object else item for item in value]
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(np.float32, casting="unsafe" if isinstance(value, list) else "same_kind")
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise SemdecError(f"{where} has rows of different widths, or something that is no number.", remedy) from None
    array = array[0] if array.ndim == dimensions + 1 and len(array) == 1 else array
    if array.ndim != dimensions or not array.size:
        raise SemdecError(f"{where} has the shape {array.shape}.", remedy)
    if np.isnan(largest := np.abs(array).max()):
        raise SemdecError(f"{where} holds NaN.", "Make its features again, or leave it out.")
    if largest > _LARGEST:
        raise SemdecError(f"{where} holds {largest:g}, which is past fp16's {_LARGEST:g}.", "Scale all features down.")
    return array
