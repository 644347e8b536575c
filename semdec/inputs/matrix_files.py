"""This module reads a .npy matrix that has one Data A vector for each problem, alone or with a file of texts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.feature_cells import read_feature_cells
from semdec.inputs.features import PrecomputedFeatures, open_npy, to_feature_array
from semdec.inputs.rows import Row
from semdec.shards.samples import Text


def is_matrix(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_vectors(path: Path) -> Iterator[Row]:
    """Yield a row with no text for each vector of a matrix."""
    for number, vector in enumerate(np.atleast_2d(open_npy(path, "--file")), 1):
        location = f"{path}, row {number}"
        features = PrecomputedFeatures(a=to_feature_array(vector, ndim=1, location=location), b=None)
        yield Row(Text("", "", ""), location, features=features)


def attach_vectors(matrix_path: Path, rows: Iterator[Row], texts_path: Path, columns: Columns) -> Iterator[Row]:
    """Give the rows of record n in `texts_path` vector n of the matrix as their Data A.

    Raise if the numbers of vectors and records differ. Extra records at the end are ignored if they are blank.
    """
    matrix = np.atleast_2d(open_npy(matrix_path, "the matrix"))
    index = -1
    text_count = 0
    for row in rows:
        if row.counter_name != "more_references":  # all the references of one record get the same vector
            index += 1
        has_vector = index < len(matrix)
        if has_vector:
            location = f"{matrix_path}, row {index + 1}"
            vector = read_feature_cells([matrix[index]], ndim=1, folder=matrix_path.parent, location=location)
            features = (
                None if vector is None else PrecomputedFeatures(a=vector, b=None, storage_dtype=columns.storage_dtype)
            )
            yield replace(row, location=location, features=features)
        if has_vector or row.text.solution:
            text_count = index + 1
    if text_count != len(matrix):
        raise SemdecError(
            f"{matrix_path} has {len(matrix):,} vectors, and {texts_path} has {text_count:,} texts.",
            "Give a line or a row for each vector, in the same order. A blank line counts.",
        )
