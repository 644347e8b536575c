"""Rows from Parquet files and from data sets, which are both read through Arrow."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from semdec.errors import SemdecError, quoted, summary
from semdec.inputs.columns import MEDIA_ROLES, Columns, paths_of, plain, require
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import COMPRESSIONS, READ_ERRORS, open_bytes

DATA_SET = re.compile(r"(?P<name>[^:]+)(:(?P<config>[^:]+))??(:(?P<split>[^:]+))?")


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    try:
        with path.open("rb") as raw, tempfile.TemporaryFile() as unpacked:
            # "x.parquet.gz" may only mean that its pages are compressed. If not, it is unpacked: a reader must seek.
            if packed := path.suffix.lower() in COMPRESSIONS and raw.read(4) != b"PAR1":
                with open_bytes(path) as stream:
                    shutil.copyfileobj(stream, unpacked)
            # With a buffer, it reads a page at a time, and not a row group, which may be the whole file.
            file = pyarrow.parquet.ParquetFile(unpacked if packed else raw, buffer_size=1 << 20, pre_buffer=False)
            yield from _arrow_rows(
                file.schema_arrow, lambda some, rows: file.iter_batches(rows, columns=some), columns, str(path)
            )
    except (pyarrow.ArrowException, *READ_ERRORS) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def read_saved_data_set(path: Path, columns: Columns) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Save the data set again.") from error
    if isinstance(data, datasets.DatasetDict):
        raise SemdecError(
            f"{path} holds the splits {', '.join(data)}.", f"Name one, such as {quoted(path / next(iter(data)))}."
        )
    return data_set_rows(data, columns, str(path))


def read_data_set(source: str, columns: Columns) -> Iterator[Row]:
    return data_set_rows(load_data_set(source), columns, source.partition(":")[0])


def load_data_set(source: str) -> Any:
    import datasets

    name, config, split = DATA_SET.fullmatch(source).group("name", "config", "split")  # type: ignore[union-attr]
    try:
        return datasets.load_dataset(name, config, split=split or "train")
    except Exception as error:  # the hub, the network and the data set's own format each raise their own
        raise SemdecError(
            f"{name} is no file here, and does not load as a data set: {summary(error)}.",
            "Check the path, or name a hub data set as OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT.",
        ) from error


def data_set_rows(data: Any, columns: Columns, name: str) -> Iterator[Row]:
    def batches(some: list[str], rows: int) -> Iterable[Any]:
        return data.select_columns(some).with_format("arrow").iter(rows)

    return _arrow_rows(data.features.arrow_schema, batches, columns, name)


def _arrow_rows(
    schema: Any, batches: Callable[[list[str], int], Iterable[Any]], columns: Columns, name: str
) -> Iterator[Row]:
    """Only the columns in use are read."""
    chosen = require(schema.names, columns, name)
    has_media = bool(chosen.keys() & MEDIA_ROLES)
    labels = _class_names(schema) if has_media else {}
    used = sorted({path[0] for choice in chosen.values() for path in paths_of(choice, schema.names, name) if path})
    others = [field.name for field in schema if field.name not in used and "string" in str(field.type)]
    arrays = {plain(path[0]) for name in columns.features.values() for path in paths_of(name, used, name) if path}

    def values(batch: Any, name: str) -> Iterable[Any]:
        column = batch[name]
        if name in labels:
            return map(labels[name].get, column.to_pylist())
        if plain(name) in arrays and not pyarrow.types.is_struct(
            column.type
        ):  # as Python's floats, they would take ten times the memory and the time
            return _numpy_cells(column)
        is_single = column.type == pyarrow.float32()  # widened as it is, 0.1 would become 0.10000000149
        return (column.cast("string").cast("double") if is_single else column).to_pylist()

    some = batches(used, 16 if columns.data_b or has_media else 1024)
    rows = (row for batch in some for row in zip(*(values(batch, column) for column in used), strict=True))
    records = ((f"{name}, row {number}", dict(zip(used, row, strict=True))) for number, row in enumerate(rows, 1))
    return read_rows(records, columns, name, others)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """For each column that `datasets` has marked as a `ClassLabel`, what its numbers stand for."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    kinds = ((name, kind) for name, kind in features.items() if isinstance(kind, dict))
    return {name: dict(enumerate(kind["names"])) for name, kind in kinds if kind.get("_type") == "ClassLabel"}


def _numpy_cells(column: Any) -> Iterable[Any]:
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    if isinstance(column, pyarrow.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    return getattr(column, "storage", column).to_numpy(zero_copy_only=False)
