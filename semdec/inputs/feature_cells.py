"""These functions read precomputed features from cells, which hold numbers, printed arrays or paths of .npy files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.features import open_npy, to_feature_array

# This matches `np.float32(...)` around a number, and `array(...)` or `tensor(..., dtype=...)` around the whole text.
_CONSTRUCTOR_CALL = re.compile(r"np\.\w+\(([^()\[\]]*)\)|^(?:array|tensor)\((.*?)(?:,\s*[a-z_]+=.*)?\)$", re.DOTALL)
_INNERMOST_BRACKETS = re.compile(r"[\[{(]([^\[\]{}()]*)[\]})]")


def is_npy_path(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(".npy")


def read_feature_cells(values: list[Any], ndim: int, folder: Path, location: str) -> np.ndarray | None:
    """Read the cells' values and concatenate them into one array. Relative paths start from `folder`.

    Return None if all cells are empty, or if all numbers are zero, which is what a failed embedding request leaves.
    """
    if all(map(_is_empty, values)):
        return None
    if len(values) > 1 and not any(map(_holds_array, values)):  # each column holds one number
        array = to_feature_array([None if _is_empty(value) else value for value in values], ndim, location)
    else:
        array = np.concatenate([_read_cell(value, ndim, folder, location) for value in values], axis=-1)
    return array if array.astype(np.float32, copy=False).any() else None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip(" \t\n[]{}").lower() in ("", "nan", "null", "none")
    if isinstance(value, list | np.ndarray):
        return len(value) == 0
    return value is None or value != value  # pandas marks a missing value with NaN


def _holds_array(value: Any) -> bool:
    if isinstance(value, str):
        return "[" in value or is_npy_path(value)
    return isinstance(value, list | np.ndarray)


def _read_cell(value: Any, ndim: int, folder: Path, location: str) -> np.ndarray:
    if is_npy_path(value):
        return to_feature_array(open_npy(folder / value.strip(), location), ndim, f"{location} ({value})")
    if isinstance(value, str):
        value = _parse_printed_array(value.strip(), location)
    return to_feature_array(value, ndim, location)


def _parse_printed_array(text: str, location: str) -> list[str] | list[list[str]]:
    """Split a vector or a matrix, as JSON, Python, NumPy, torch or Postgres prints it, into its numbers' strings."""
    if "..." in text:
        raise SemdecError(
            f"{location} was shortened with '...' when it was printed, and has lost numbers.",
            "Save the vectors again, as `vector.tolist()` or in a Parquet or .npy file.",
        )
    bare_text = re.sub("['\"]", "", _CONSTRUCTOR_CALL.sub(r"\1\2", text))
    bracketed = _INNERMOST_BRACKETS.findall(bare_text)
    vectors = [vector.split(",") if "," in vector else vector.split() for vector in bracketed or [bare_text]]
    # The outline has "_" for each vector, so "[1, 2]" becomes "_" and "[[1, 2], [3, 4]]" becomes "[__]".
    outline = re.sub(r"[\s,]", "", _INNERMOST_BRACKETS.sub("_", bare_text))
    is_unbracketed_vector = not bracketed and len(vectors[0]) > 1 and bare_text[0] in "+-.0123456789"
    if outline == "_" or is_unbracketed_vector:
        return vectors[0]
    if re.fullmatch(r"[\[{(]{1,2}_+[\]})]{1,2}", outline):
        return vectors
    raise SemdecError(f"{location} holds the text {text[:40]!r}.", "Give a list of numbers, or a .npy file's path.")
