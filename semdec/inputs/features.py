"""Features that a user has made elsewhere: from a cell, a file or an argument to checked arrays."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.errors import SemdecError, summary
from semdec.settings.run import Pooling
from semdec.shards.samples import FEATURE

_LARGEST = 1e30
_SHAPES = {1: "one vector", 2: "one or more vectors of one width, as (rows, width)"}
_WRAPPERS = re.compile(r"np\.\w+\(([^()\[\]]*)\)|^(?:array|tensor)\((.*?)(?:,\s*[a-z_]+=.*)?\)$", re.DOTALL)
_INNERMOST = re.compile(r"[\[{(]([^\[\]{}()]*)[\]})]")


@dataclass(frozen=True)
class PrecomputedFeatures:
    """One row's, in fp32. At least one of them is there."""

    a: np.ndarray | None
    b: np.ndarray | None
    stored_as: np.dtype = FEATURE
    files: tuple[str, ...] = ()
    """That its cells name."""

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
        """Of the bytes as they are stored, which are the same from a file of any type."""
        with np.errstate(over="ignore"):
            return xxh3_64_intdigest(b"".join(x.astype(self.stored_as).tobytes() for x in self.arrays().values()))


def names_a_file(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(".npy")


def read_cells(values: list[Any], dimensions: int, folder: Path, where: str) -> np.ndarray | None:
    """One array from these cells, end to end. None if they are empty, or all zero as a failed request leaves them."""
    if all(map(_is_empty, values)):
        return None
    if len(values) > 1 and not any(map(_holds_many, values)):  # a column for each number
        array = as_array([None if _is_empty(value) else value for value in values], dimensions, where)
    else:
        array = np.concatenate([_read_cell(value, dimensions, folder, where) for value in values], axis=-1)
    return array if array.any() else None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip(" \t\n[]{}").lower() in ("", "nan", "null", "none")
    return not len(value) if isinstance(value, list | np.ndarray) else value is None or value != value


def _holds_many(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) or (isinstance(value, str) and ("[" in value or names_a_file(value)))


def _read_cell(value: Any, dimensions: int, folder: Path, where: str) -> np.ndarray:
    if names_a_file(value):
        return as_array(open_npy(folder / value.strip(), where), dimensions, f"{where} ({value})")
    return as_array(_spelled(value.strip(), where) if isinstance(value, str) else value, dimensions, where)


def _spelled(text: str, where: str) -> list[Any]:
    """The numbers of a vector or a matrix, as JSON, Python, NumPy, torch or Postgres writes them."""
    if "..." in text:
        raise SemdecError(
            f"{where} was shortened with '...' when it was printed, and has lost numbers.",
            "Save the vectors again, as `vector.tolist()` or in a Parquet or .npy file.",
        )
    plain = re.sub("['\"]", "", _WRAPPERS.sub(r"\1\2", text))
    rows = [row.split(",") if "," in row else row.split() for row in _INNERMOST.findall(plain) or [plain]]
    around = re.sub(r"[\s,]", "", _INNERMOST.sub("_", plain))
    if around == "_" or (not _INNERMOST.search(plain) and len(rows[0]) > 1 and plain[0] in "+-.0123456789"):
        return rows[0]
    if re.fullmatch(r"[\[{(]{1,2}_+[\]})]{1,2}", around):
        return rows
    raise SemdecError(f"{where} holds the text {text[:40]!r}.", "Give a list of numbers, or a .npy file's path.")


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
    if isinstance(value, bytes):
        raise SemdecError(
            f"{where} holds bytes, which do not say what type of numbers they are.",
            'Convert each cell, such as with `numpy.frombuffer(cell, "float32").tolist()`.',
        )
    if hasattr(value, "detach"):
        value = value.detach().cpu().float().numpy()
    if (
        dtype := value.dtype.str[1:] if isinstance(value, np.ndarray) else ""
    ) == "V2":  # how `numpy.save` leaves bfloat16
        raise _bit_patterns(where)
    try:
        while getattr(value, "dtype", None) == object:  # noqa: E721 (how Arrow gives lists of lists)
            value = [item.tolist() if isinstance(item, np.ndarray) and item.dtype == object else item for item in value]
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(np.float32, casting="unsafe" if isinstance(value, list) else "same_kind")
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        text = re.search(r"string to float: (?:np\.str_\()?('.{0,40}')", str(error))
        cause = f"holds {text[1]}, which is" if text else "has rows of different widths, or something that is"
        raise SemdecError(f"{where} {cause} no number.", remedy) from None
    array = array[0] if array.ndim == dimensions + 1 and len(array) == 1 else array
    if array.ndim != dimensions or not array.size:
        raise SemdecError(f"{where} has the shape {array.shape}.", remedy)
    if np.isnan(largest := np.abs(array).max()):
        raise SemdecError(f"{where} holds NaN.", "Make its features again, or leave it out.")
    if largest > _LARGEST:
        raise SemdecError(f"{where} holds {largest:g}.", "Make its features again, or leave it out.")
    if 0x2800 <= largest <= 0xFFFF and _are_bits(array, dtype in ("u2", "i2")):
        raise _bit_patterns(where)
    return array


def _are_bits(array: np.ndarray, has_16_bits: bool) -> bool:
    """Whether these are whole numbers that all spell a float of an ordinary size."""
    if (array % 1).any():
        return False
    signs, sizes = np.divmod(array % 0x10000, 0x8000)
    is_ordinary = (sizes == 0) | ((sizes >= 0x2800) & (sizes < 0x4800))
    return bool(is_ordinary.all() and (has_16_bits or (array.size >= 16 and signs.any() and not signs.all())))


def _bit_patterns(where: str) -> SemdecError:
    return SemdecError(
        f"{where} holds the bit patterns of bfloat16 numbers, and not the numbers.",
        'Save `tensor.float()`, or convert them: `(bits.view("uint16").astype("uint32") << 16).view("float32")`.',
    )
