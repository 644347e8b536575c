"""This module reads Parquet files and Hugging Face data sets, which are both read through Arrow."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from semdec.errors import SemdecError, first_line, shell_quote
from semdec.inputs.column_detection import require_columns
from semdec.inputs.columns import MEDIA_ROLES, ColumnChoices, Columns, existing_paths, normalize_name
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import DECOMPRESSORS, READ_ERRORS, open_bytes
from semdec.inputs.unread_columns import find_unread_columns

DATA_SET_ID = re.compile(r"(?P<name>[^:]+)(:(?P<config>[^:]+))??(:(?P<split>[^:]+))?")
"""The pattern of NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""

_BATCH_ROWS = 1024
_BATCH_ROWS_WITH_LARGE_CELLS = 16

_IterBatches = Callable[[list[str], int], Iterable[Any]]
"""A function that takes column names and a batch size, and yields Arrow batches with only those columns."""


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    try:
        with _open_seekable(path) as file:
            # With a buffer, pyarrow reads a page at a time, instead of a row group that may be the whole file.
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)

            def iter_batches(names: list[str], batch_size: int) -> Iterable[Any]:
                return parquet.iter_batches(batch_size, columns=names)

            yield from _read_arrow(parquet.schema_arrow, iter_batches, columns, str(path))
    except (pyarrow.ArrowException, *READ_ERRORS) as error:
        raise SemdecError(f"cannot read {path}: {first_line(error)}.", "Check that the file is whole.") from error


@contextmanager
def _open_seekable(path: Path) -> Iterator[BinaryIO]:
    """Open a Parquet file. A compressed one is first decompressed to a temporary file, because pyarrow must seek."""
    with path.open("rb") as file:
        # The name "x.parquet.gz" is also used for an ordinary Parquet file whose pages are compressed.
        is_compressed = path.suffix.lower() in DECOMPRESSORS and file.read(4) != b"PAR1"
        if not is_compressed:
            yield file
            return
    with tempfile.TemporaryFile() as decompressed:
        with open_bytes(path) as stream:
            shutil.copyfileobj(stream, decompressed)
        yield decompressed


def read_saved_data_set(path: Path, columns: Columns) -> Iterator[Row]:
    """Read a folder that `Dataset.save_to_disk` created."""
    import datasets

    try:
        data_set = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise SemdecError(f"cannot read {path}: {first_line(error)}.", "Save the data set again.") from error
    if isinstance(data_set, datasets.DatasetDict):
        splits = list(data_set)
        raise SemdecError(
            f"{path} holds the splits {', '.join(splits)}.", f"Name one, such as {shell_quote(path / splits[0])}."
        )
    return read_data_set(data_set, columns, str(path))


def read_hub_data_set(data_set_id: str, columns: Columns) -> Iterator[Row]:
    name = data_set_id.partition(":")[0]
    return read_data_set(_load_hub_data_set(data_set_id), columns, name)


def hub_data_set_version(data_set_id: str) -> str:
    """Return a hash that changes when a hub data set's content does."""
    # `datasets` has no public accessor for this cache key, and any other hash would have to read all the rows.
    return _load_hub_data_set(data_set_id)._fingerprint


def _load_hub_data_set(data_set_id: str) -> Any:
    import datasets

    match = DATA_SET_ID.fullmatch(data_set_id)
    assert match
    try:
        return datasets.load_dataset(match["name"], match["config"], split=match["split"] or "train")
    except Exception as error:  # the hub, the network and every file format raise different exception types
        raise SemdecError(
            f"{match['name']} is no file here, and does not load as a data set: {first_line(error)}.",
            "Check the path, or name a hub data set as OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT.",
        ) from error


def read_data_set(data_set: Any, columns: Columns, input_name: str) -> Iterator[Row]:
    """Read a loaded `datasets.Dataset`."""

    def iter_batches(names: list[str], batch_size: int) -> Iterable[Any]:
        return data_set.select_columns(names).with_format("arrow").iter(batch_size)

    return _read_arrow(data_set.features.arrow_schema, iter_batches, columns, input_name)


def _read_arrow(schema: Any, iter_batches: _IterBatches, columns: Columns, input_name: str) -> Iterator[Row]:
    """Read rows from Arrow batches, and load only the columns that are in use."""
    choices = require_columns(schema.names, columns, input_name)
    has_media = bool(choices.keys() & MEDIA_ROLES)
    class_names = _class_names(schema)
    if not has_media:
        class_names = {
            name: names for name, names in class_names.items() if normalize_name(name) == choices.get("split")
        }
    unread_columns = find_unread_columns(schema.names, choices, columns)  # `read_rows` checks these for lost parts
    used_names = sorted({*_referenced_columns(choices, schema.names, input_name), *unread_columns})
    feature_names = {normalize_name(name) for name in _referenced_columns(columns.features, used_names, input_name)}
    unread_text_names = [field.name for field in schema if field.name not in used_names and "string" in str(field.type)]
    batch_size = _BATCH_ROWS_WITH_LARGE_CELLS if columns.data_b or has_media else _BATCH_ROWS
    batches = iter_batches(used_names, batch_size)

    def column_values(column: Any, name: str) -> Iterable[Any]:
        if name in class_names:
            return map(class_names[name].get, column.to_pylist())
        if normalize_name(name) in feature_names and not pyarrow.types.is_struct(column.type):
            return _to_numpy(column)  # Python floats would take ten times the memory and the time
        if column.type == pyarrow.float32():
            column = column.cast("string").cast("double")  # cast directly, 0.1 would become 0.10000000149
        return column.to_pylist()

    def iter_records() -> Iterator[Record]:
        number = 0
        for batch in batches:
            batch_columns = [column_values(batch[name], name) for name in used_names]
            for cells in zip(*batch_columns, strict=True):
                number += 1
                yield f"{input_name}, row {number}", dict(zip(used_names, cells, strict=True))

    return read_rows(iter_records(), columns, input_name, unread_text_names)


def _referenced_columns(choices: ColumnChoices, column_names: list[str], input_name: str) -> set[str]:
    """Return the names of the top-level columns that the choices refer to."""
    return {path[0] for choice in choices.values() for path in existing_paths(choice, column_names, input_name)}


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Return a map from class id to class name for each column that `datasets` marked as a `ClassLabel`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    column_types = metadata.get("info", {}).get("features") or {}
    return {
        name: dict(enumerate(column_type["names"]))
        for name, column_type in column_types.items()
        if isinstance(column_type, dict) and column_type.get("_type") == "ClassLabel"
    }


def _to_numpy(column: Any) -> Iterable[Any]:
    """Convert an Arrow column to a NumPy array whose first dimension is the row."""
    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pyarrow.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    storage = getattr(column, "storage", column)  # an extension type, such as `datasets.Array2D`, wraps plain lists
    return storage.to_numpy(zero_copy_only=False)
