"""This module picks the reader for a file with columns, and finds the recordings and pictures that its rows name."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from semdec.inputs.arrow_files import read_parquet
from semdec.inputs.columns import Columns
from semdec.inputs.csv_files import read_csv
from semdec.inputs.json_files import read_json
from semdec.inputs.media_index import FileClaims, MediaIndex
from semdec.inputs.rows import Row
from semdec.inputs.tar_files import read_tar
from semdec.inputs.text_files import DECOMPRESSORS

_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}
TABLE_SUFFIXES = tuple(_READERS)


def format_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix: ".csv" for "data.CSV.gz"."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


def is_table(path: Path) -> bool:
    """Return whether a file's suffix is that of a format with columns, such as JSONL, CSV or Parquet."""
    return format_suffix(path) in _READERS


def is_txt(path: Path) -> bool:
    return format_suffix(path) == ".txt"


def is_tar(path: Path) -> bool:
    return format_suffix(path) in (".tar", ".tgz")


def read_table(path: Path, index: MediaIndex, columns: Columns) -> Iterator[Row]:
    """Read a table or a tar. A file with any other suffix is read as CSV."""
    reader = read_tar if is_tar(path) else _READERS.get(format_suffix(path), read_csv)
    return find_files(reader(path, columns), path.parent, index)


def find_files(rows: Iterator[Row], folder: Path, index: MediaIndex) -> Iterator[Row]:
    """Point each row that names a file at that file. A missing one keeps its path, and is refused when it is opened."""
    claims = FileClaims()
    for row in rows:
        media = row.media
        if media and isinstance(media.content, Path):
            file = index.find(media.name, folder, media.kind, row.location)
            if file:
                claims.add(media.name, file, row.location)
            if file and file != media.content:
                row = replace(row, media=replace(media, content=file))
        yield row
