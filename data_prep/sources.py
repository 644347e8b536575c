"""Finding the files and data sets that a source names, and reading their rows one at a time."""

import glob
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from data_prep.config import Columns
from data_prep.ledger import LEDGER
from data_prep.rows import require_columns, to_text
from data_prep.text_files import COMPRESSIONS, READ_ERRORS, open_bytes, read_csv, read_json
from semdec.data.shards import Text
from semdec.errors import SemdecError, summary

_DATA_SET = re.compile(r"(?P<name>[^:]+)(:(?P<config>[^:]+))??(:(?P<split>[^:]+))?")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def read_source(source: str, columns: Columns, but_not: str | None = None) -> Iterator[Text]:
    """The rows of a file, a folder, a glob, or a data set named `OWNER/NAME[[:CONFIG]:SPLIT]`.

    A folder or a glob leaves out the files of the source `but_not`.
    """
    path, left_out = Path(source), {file.resolve() for file in _files(Path(but_not))} if but_not else set()
    if (path / "dataset_info.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from _saved_data_set(path, columns)
    elif files := _files(path):
        for file in files:
            if file == path or file.resolve() not in left_out:
                yield from _file(file, columns)
    elif (
        not path.exists()
        and not _kind(path)
        and (named := _DATA_SET.fullmatch(source))
        and _is_repository(named["name"])
    ):
        yield from _data_set(columns, **named.groupdict())
    else:
        cause = "holds no data files" if path.is_dir() else "does not exist"
        raise SemdecError(f"{source} {cause}.", f"Name a file of one of these types: {', '.join(_READERS)}.")


def _is_repository(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) or Path(name).is_dir()


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # Unlike Path.glob, this passes over hidden folders, such as .ipynb_checkpoints.
    found = map(Path, glob.glob(f"{glob.escape(str(path))}/**" if path.is_dir() else str(path), recursive=True))
    return sorted(file for file in found if _kind(file) and file.is_file() and not (file.parent / LEDGER).exists())


def _kind(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    return suffix if suffix in _READERS else None


def _file(path: Path, columns: Columns) -> Iterator[Text]:
    if not (kind := _kind(path)):
        raise SemdecError(f"cannot tell what type of file {path} is.", f"Save it as one of: {', '.join(_READERS)}.")
    rows = _READERS[kind](path, columns)
    if (first := next(rows, None)) is None:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")
    yield first
    yield from rows


def _parquet(path: Path, columns: Columns) -> Iterator[Text]:
    try:
        with path.open("rb") as raw, tempfile.TemporaryFile() as unpacked:
            # "x.parquet.gz" may only mean that its pages are compressed. If not, it is unpacked: a reader must seek.
            if packed := path.suffix.lower() in COMPRESSIONS and raw.read(4) != b"PAR1":
                with open_bytes(path) as stream:
                    shutil.copyfileobj(stream, unpacked)
            file = pyarrow.parquet.ParquetFile(unpacked if packed else raw)
            found = require_columns(file.schema_arrow.names, columns, str(path))
            yield from _arrow_rows(file.iter_batches(1024, columns=list(set(found.values()))), found, str(path))
    except (pyarrow.ArrowException, *READ_ERRORS) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def _saved_data_set(path: Path, columns: Columns) -> Iterator[Text]:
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


def _data_set(columns: Columns, name: str, config: str | None, split: str | None) -> Iterator[Text]:
    import datasets

    try:
        data = datasets.load_dataset(name, config, split=split or "train")
    except Exception as error:  # the hub, the network and the data set's own format each raise their own
        raise SemdecError(
            f"{name} is no file here, and does not load as a data set: {summary(error)}.",
            "Check the path, or name a hub data set as OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT.",
        ) from error
    return _data_set_rows(data, columns, name)


def _data_set_rows(data: Any, columns: Columns, name: str) -> Iterator[Text]:
    found = require_columns(data.column_names, columns, name)
    return _arrow_rows(data.select_columns(list(set(found.values()))).with_format("arrow").iter(1024), found, name)


def _arrow_rows(batches: Iterable[Any], found: dict[str, str], name: str) -> Iterator[Text]:
    def values(column: Any) -> list[Any]:
        is_single = column.type == pyarrow.float32()  # widened as it is, 0.1 would become 0.10000000149
        return (column.cast("string").cast("double") if is_single else column).to_pylist()

    rows = (row for batch in batches for row in zip(*(values(batch[column]) for column in found.values()), strict=True))
    for number, row in enumerate(rows, 1):
        yield to_text(dict(zip(found.values(), row, strict=True)), found, f"{name}, row {number}")


_READERS: dict[str, Callable[[Path, Columns], Iterator[Text]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": _parquet,
}
