"""Rows from a .npy file that has a vector in each row: alone, or beside a file of texts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.features import PrecomputedFeatures, as_array, open_npy, read_cells
from semdec.inputs.rows import Row
from semdec.shards.samples import Text


def is_matrix(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_vectors(path: Path) -> Iterator[Row]:
    for number, vector in enumerate(np.atleast_2d(open_npy(path, "--file")), 1):
        where = f"{path}, row {number}"
        yield Row(Text("", "", ""), where, features=PrecomputedFeatures(as_array(vector, 1, where), None))


def with_vectors(path: Path, rows: Iterator[Row], texts: Path, columns: Columns) -> Iterator[Row]:
    """Row n of the matrix is Data A for row n of the texts, and for all its references. Blank ones may follow."""
    matrix, at, count = np.atleast_2d(open_npy(path, "the matrix")), -1, 0
    for row in rows:
        at += row.note != "more_references"
        if at < len(matrix):
            vector = read_cells([matrix[at]], 1, path.parent, where := f"{path}, row {at + 1}")
            features = None if vector is None else PrecomputedFeatures(vector, None, columns.stored_as)
            yield replace(row, where=where, features=features)
        count = at + 1 if at < len(matrix) or row.text.solution else count
    if count != len(matrix):
        raise SemdecError(
            f"{path} has {len(matrix):,} vectors, and {texts} has {count:,} texts.",
            "Give a line or a row for each vector, in the same order. A blank line counts.",
        )
