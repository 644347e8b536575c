"""This module reads rows that a Python program passes directly, instead of naming a file.

It recognizes the objects of `datasets`, pandas and torch by their attributes, so that it need not import them.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.features import to_numpy
from semdec.inputs.snapshots import iter_snapshots

_REMEDY = "Give a path, a Dataset, a DataFrame, or a list with a dict for each row."


@dataclass(frozen=True, eq=False)
class InMemoryInput:
    """An `InMemoryInput` wraps a `datasets.Dataset`, a DataFrame, a dict of columns or a list of dicts."""

    name: str
    """The name by which messages refer to this input."""
    rows: Any
    version: str = field(default_factory=secrets.token_hex)
    """A random token. There is no way to tell if another process has the same rows, so no two versions are equal."""

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def wrap(rows: Any, name: str) -> "InMemoryInput":
        """Validate and wrap a program's rows. An iterator is copied to a list, because a build reads its rows twice."""
        if not isinstance(rows, Iterable) or isinstance(rows, bytes | np.ndarray):
            raise SemdecError(f"{name} is a {type(rows).__name__}.", _REMEDY)
        if isinstance(rows, Mapping):
            _check_columns(rows, name)
        is_data_set = hasattr(rows, "with_format")
        is_rereadable = is_data_set or _is_columnar(rows) or isinstance(rows, Sequence)
        return InMemoryInput(name, rows if is_rereadable else list(iter_snapshots(rows, f"{name}, row")))

    @property
    def is_arrow(self) -> bool:
        """Whether the rows are a `datasets.Dataset` with no transform, so that its Arrow data can be read directly."""
        return hasattr(self.rows, "with_transform") and self.rows.format["type"] != "custom"

    def iter_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each record's location and its cells."""
        rows = self._transpose_columns() if _is_columnar(self.rows) else self._iter_items(self.rows)
        for number, row in enumerate(rows, 1):
            location = f"{self.name}, row {number}"
            if not isinstance(row, Mapping):
                raise SemdecError(f"{location} is a {type(row).__name__}, and not a dict.", _REMEDY)
            yield location, _to_builtin(row)

    def _iter_items(self, items: Iterable[Any]) -> Iterator[Any]:
        """Iterate over the rows or over a column. A build holds many rows at once, so they must share no buffer."""
        return iter_snapshots(items, f"{self.name}, row")

    def _transpose_columns(self) -> Iterator[dict[Any, Any]]:
        """Yield a dict for each row of a DataFrame or of a dict of columns."""
        columns = {key: getattr(column, "array", column) for key, column in self.rows.items()}
        if len(columns) < len(self.rows.keys()):
            raise SemdecError(f"{self.name} has two columns of one name.", "Rename one of them.")
        for cells in zip(*map(self._iter_items, columns.values()), strict=True):
            yield dict(zip(columns, cells, strict=True))


def _is_columnar(rows: Any) -> bool:
    """Return whether the rows are a dict of columns or a DataFrame."""
    return isinstance(rows, Mapping) or hasattr(rows, "itertuples")


def _check_columns(columns: Mapping[Any, Any], name: str) -> None:
    """Raise unless a dict's values are lists or arrays of equal length."""
    if any(hasattr(column, "column_names") for column in columns.values()):  # a `datasets.DatasetDict`
        raise SemdecError(f"{name} holds the splits {', '.join(columns)}.", "Give one of them, and another as `val`.")
    for key, column in columns.items():
        is_array = getattr(column, "ndim", 0) and hasattr(column, "__array__") and not _is_columnar(column)
        if isinstance(column, str | bytes) or not (is_array or isinstance(column, Sequence)):
            raise SemdecError(f"column {key!r} of {name} is a {type(column).__name__}.", "Give a list or an array.")
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        raise SemdecError(f"{name} has columns of {min(lengths):,} and of {max(lengths):,} rows.", "Make them equal.")


def _to_builtin(value: Any) -> Any:
    """Convert a value to the built-in types that a file reader would give. A numeric array stays a NumPy array."""
    if hasattr(value, "is_floating_point"):  # a torch tensor
        value = to_numpy(value)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OUT":  # O: objects, U and T: strings
        return value
    if isinstance(value, np.generic | np.ndarray):
        # A float is converted through its string. Converted directly, an fp32 0.1 would become 0.10000000149.
        value = float(str(value)) if value.dtype.kind == "f" else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _to_builtin(item) for item in value]
    is_pandas_missing = type(value).__name__ in ("NAType", "NaTType")
    return None if is_pandas_missing else value
