"""Rows that a Python program holds: a `datasets.Dataset`, a DataFrame, a dict of columns, or dicts of rows."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from semdec.errors import SemdecError

_REMEDY = "Give a path, a Dataset, a DataFrame, or a list with a dict for each row."


@dataclass(frozen=True, eq=False)
class InMemory:
    name: str
    """For messages."""
    rows: Any
    version: str = field(default_factory=secrets.token_hex)
    """Nothing tells whether another process has the same rows, so they never count as the same."""

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def of(rows: Any, name: str) -> "InMemory":
        if not isinstance(rows, Iterable) or isinstance(rows, bytes | np.ndarray):
            raise SemdecError(f"{name} is a {type(rows).__name__}.", _REMEDY)
        if isinstance(rows, Mapping):
            _check_columns(rows, name)
        is_lasting = _has_columns(rows) or isinstance(rows, Sequence) or hasattr(rows, "with_format")
        return InMemory(name, rows if is_lasting else list(rows))  # a build reads them twice

    @property
    def is_arrow(self) -> bool:
        """Whether it is a Dataset that gives its table as it is."""
        return hasattr(self.rows, "with_transform") and self.rows.format["type"] != "custom"

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        rows = self.rows
        if _has_columns(rows):
            columns = {key: getattr(column, "array", column) for key, column in rows.items()}
            if len(columns) < len(rows.keys()):
                raise SemdecError(f"{self.name} has two columns of one name.", "Rename one of them.")
            rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise SemdecError(f"{self.name}, row {number} is a {type(row).__name__}, and not a dict.", _REMEDY)
            yield f"{self.name}, row {number}", _plain(row)


def _has_columns(rows: Any) -> bool:
    """A dict, or a DataFrame."""
    return isinstance(rows, Mapping) or hasattr(rows, "itertuples")


def _check_columns(columns: Mapping[Any, Any], name: str) -> None:
    if any(hasattr(column, "column_names") for column in columns.values()):
        raise SemdecError(f"{name} holds the splits {', '.join(columns)}.", "Give one of them, and another as `val`.")
    for key, column in columns.items():
        is_array = getattr(column, "ndim", 0) and hasattr(column, "__array__") and not _has_columns(column)
        if isinstance(column, str | bytes) or not (is_array or isinstance(column, Sequence)):
            raise SemdecError(f"column {key!r} of {name} is a {type(column).__name__}.", "Give a list or an array.")
    if len(lengths := sorted(set(map(len, columns.values())))) > 1:
        raise SemdecError(f"{name} has columns of {lengths[0]:,} and of {lengths[-1]:,} rows.", "Make them equal.")


def _plain(value: Any) -> Any:
    """As a file would give it. An array of numbers stays one."""
    if hasattr(value, "detach"):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OUT":
        return value
    if isinstance(value, np.generic | np.ndarray):
        is_float = value.dtype.kind == "f"  # widened as it is, 0.1 would become 0.10000000149
        value = float(str(value)) if is_float else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [inner if type(inner) is float else _plain(inner) for inner in value]
    return None if type(value).__name__ in ("NAType", "NaTType") else value  # pandas's missing values
