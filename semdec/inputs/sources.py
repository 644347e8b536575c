"""Finding the files and data sets that a source names, and reading their rows one at a time."""

import glob
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from semdec.config import HUB_ID
from semdec.errors import SemdecError, summary
from semdec.inputs.columns import Columns, paths_of, plain, require
from semdec.inputs.csv_files import read_csv
from semdec.inputs.features import OwnFeatures, as_array, open_npy
from semdec.inputs.json_files import read_json
from semdec.inputs.line_files import Pair, each_line, read_lines, read_pair
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import COMPRESSIONS, READ_ERRORS, open_bytes
from semdec.shards.manifest import LEDGER
from semdec.shards.samples import Text

_NOT_DATA = "dataset_info.json", "dataset_infos.json"
_DATA_SET = re.compile(r"(?P<name>[^:]+)(:(?P<config>[^:]+))??(:(?P<split>[^:]+))?")


Input = Path | Pair | str
"""A file or a saved data set, two line-aligned files, or a data set named `OWNER/NAME[[:CONFIG]:SPLIT]`."""


def find_inputs(source: str) -> list[Input]:
    """A folder or a glob gives its files."""
    path = Path(source)
    if (path / "dataset_dict.json").is_file() or all((path / f).is_file() for f in ("dataset_info.json", "state.json")):
        return [path]
    if files := _files(path):
        return [*files]
    if pair := Pair.named(source):
        return [pair]
    if (
        not path.exists()
        and not (_kind(path) or _is_lines(path))
        and (named := _DATA_SET.fullmatch(source))
        and _is_repository(named["name"])
    ):
        return [source]
    cause = "holds no data files" if path.is_dir() else "does not exist"
    raise SemdecError(f"{source} {cause}.", f"Name a file of one of these types: {_TYPES}.")


def read_input(found: Input, columns: Columns) -> Iterator[Row]:
    if isinstance(found, Pair):
        return read_pair(found)
    if isinstance(found, str):
        named = _DATA_SET.fullmatch(found).groupdict()  # type: ignore[union-attr]
        return _data_set_rows(_loaded(**named), columns, named["name"])
    if found.is_dir():
        return _saved_data_set(found, columns)
    if _is_lines(found):
        return read_lines(found, columns)
    if not (kind := _kind(found)):
        remedy = f"Save it as one of: {_TYPES}.\nName two line-aligned files as PROBLEMS+SOLUTIONS."
        raise SemdecError(f"cannot tell what type of file {found} is.", remedy)
    return _READERS[kind](found, columns)


def version_of(found: Input) -> object:
    """Changes with the input's content, and takes no reading of it."""
    if isinstance(found, Pair):
        return version_of(found.problems), version_of(found.solutions)
    if isinstance(found, str):
        return _loaded(**_DATA_SET.fullmatch(found).groupdict())._fingerprint  # type: ignore[union-attr]
    stats = (file.stat() for file in (sorted(found.iterdir()) if found.is_dir() else [found]))
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def read_problems(source: str, columns: Columns) -> Iterator[Row]:
    """The rows of any source or of a .npy file, or the lines of a file of another type. Each must have a problem."""
    if Path(source).suffix.lower() == ".npy":
        yield from _vectors(Path(source))
        return
    if (path := Path(source)).exists() and not path.is_dir() and not _kind(path) and not columns.features:
        yield from each_line(path)
        return
    for found in find_inputs(source):
        for row in read_input(found, columns):
            if not (row.features if columns.features else row.text.problem):
                raise SemdecError(f"{row.where} has no problem.", "Give it one, or leave it out.")
            yield row


def _vectors(path: Path) -> Iterator[Row]:
    for number, vector in enumerate(np.atleast_2d(open_npy(path, "--file")), 1):
        where = f"{path}, row {number}"
        yield Row(Text("", "", ""), where, features=OwnFeatures(as_array(vector, 1, where), None))


def _is_repository(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) or Path(name).is_dir()


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # Unlike Path.glob, this passes over hidden folders, such as .ipynb_checkpoints.
    names = glob.glob(f"{glob.escape(str(path))}/**" if path.is_dir() else str(path), recursive=True)
    takes = _is_lines if _is_lines(path) and not path.is_dir() else _kind  # a folder's .txt files may be its notes
    found = (file for file in map(Path, names) if takes(file) and file.name not in _NOT_DATA)
    return sorted(file for file in found if file.is_file() and not (file.parent / LEDGER).exists())


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _kind(path: Path) -> str | None:
    """Its suffix, if it is that of a file with columns."""
    return _suffix(path) if _suffix(path) in _READERS else None


def _is_lines(path: Path) -> bool:
    return _suffix(path) == ".txt"


def _parquet(path: Path, columns: Columns) -> Iterator[Row]:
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


def _saved_data_set(path: Path, columns: Columns) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Save the data set again.") from error
    if isinstance(data, datasets.DatasetDict):
        raise SemdecError(
            f"{path} holds the splits {', '.join(data)}.", f"Name one, such as {path / next(iter(data))}."
        )
    return _data_set_rows(data, columns, str(path))


def _loaded(name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split or "train")
    except Exception as error:  # the hub, the network and the data set's own format each raise their own
        raise SemdecError(
            f"{name} is no file here, and does not load as a data set: {summary(error)}.",
            "Check the path, or name a hub data set as OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT.",
        ) from error


def _data_set_rows(data: Any, columns: Columns, name: str) -> Iterator[Row]:
    def batches(some: list[str], rows: int) -> Iterable[Any]:
        return data.select_columns(some).with_format("arrow").iter(rows)

    return _arrow_rows(data.features.arrow_schema, batches, columns, name)


def _arrow_rows(
    schema: Any, batches: Callable[[list[str], int], Iterable[Any]], columns: Columns, name: str
) -> Iterator[Row]:
    """Only the columns in use are read."""
    choices = require(schema.names, columns, name).values()
    used = sorted({path[0] for choice in choices for path in paths_of(choice, schema.names, name) if path})
    others = [field.name for field in schema if field.name not in used and "string" in str(field.type)]

    arrays = {plain(name) for name in columns.features.values()}

    def values(batch: Any, name: str) -> Iterable[Any]:
        column = batch[name]
        if plain(name) in arrays:  # as Python's floats, they would take ten times the memory and the time
            return _numpy_cells(column)
        is_single = column.type == pyarrow.float32()  # widened as it is, 0.1 would become 0.10000000149
        return (column.cast("string").cast("double") if is_single else column).to_pylist()

    some = batches(used, 16 if columns.data_b else 1024)
    rows = (row for batch in some for row in zip(*(values(batch, column) for column in used), strict=True))
    records = ((f"{name}, row {number}", dict(zip(used, row, strict=True))) for number, row in enumerate(rows, 1))
    return read_rows(records, columns, name, others)


def _numpy_cells(column: Any) -> Iterable[Any]:
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    if isinstance(column, pyarrow.FixedShapeTensorArray):
        return column.to_numpy_ndarray()
    return getattr(column, "storage", column).to_numpy(zero_copy_only=False)


_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": _parquet,
}
_TYPES = ", ".join([*_READERS, ".txt"])
