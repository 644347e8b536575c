"""Reading rows from files, folders and data sets, one at a time."""

import csv
import glob
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import fsspec

from data_prep.config import Columns
from data_prep.rows import MAX_TEXT_CHARACTERS, find_columns, require_columns, required, to_text
from semdec.data.shards import Text
from semdec.errors import SemdecError, summary

MAX_JSON_CHARACTERS = 1 << 30
MAX_LINE_CHARACTERS = 16 * MAX_TEXT_CHARACTERS
_HEADER_WITHIN_ROWS = 50
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_DATA_SET = re.compile(r"(?P<name>[^:]+)(:(?P<config>[^:]+))??(:(?P<split>[^:]+))?")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# Numbers stay as they were typed: 1.50 is not 1.5.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str).decode


def read_source(source: str, columns: Columns) -> Iterator[Text]:
    """The rows of a file, a folder, a glob, or a data set named `OWNER/NAME[:CONFIG][:SPLIT]`."""
    path = Path(source)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from _saved_data_set(path, columns)
    elif files := _files(path):
        for file in files:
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
    found = path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    return sorted(file for file in found if file.is_file() and _kind(file) and not file.name.startswith("."))


def _kind(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    return suffix if suffix in _READERS else None


def _file(path: Path, columns: Columns) -> Iterator[Text]:
    if not (kind := _kind(path)):
        raise SemdecError(f"cannot tell what type of file {path} is.", f"Save it as one of: {', '.join(_READERS)}.")
    rows = _READERS[kind](path, columns)
    if (first := next(rows, None)) is None:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")
    yield first
    yield from rows


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        with fsspec.filesystem("file").open(str(path), "rt", compression=compression, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise SemdecError(f"{path} is not UTF-8 text ({error.reason}).", "Save it again as UTF-8.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise SemdecError(f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters.", "Shorten it.")
        yield line


def _json(path: Path, columns: Columns) -> Iterator[Text]:
    """An array of objects or an object per line: both extensions are used for both."""
    with _open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    with _open_text(path) as file:
        records = _json_array(file, path) if is_array else _json_lines(file, path)
        known: dict[tuple[str, ...], dict[str, str]] = {}
        for where, record in records:
            if not isinstance(record, dict):
                raise SemdecError(f"{where} is not a JSON object.", 'Write rows as {"problem": …, "solution": …}.')
            if (names := tuple(record)) not in known:
                # The first row shows what the file has. Later ones may leave out a value, and count as empty.
                known[names] = (find_columns if known else require_columns)(names, columns, str(path))
            yield to_text(record, known[names], where)


def _json_array(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    text = file.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS:
        raise SemdecError(f"{path} is a JSON array of over 1 GiB.", "Convert it to JSONL, which is read line by line.")
    for number, record in enumerate(_parse_json(text, path, 1), 1):
        yield f"{path}, item {number}", record


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _decode_json(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise SemdecError(
            f"{path}, line {first_line + getattr(error, 'lineno', 1) - 1} is not JSON: {getattr(error, 'msg', error)}.",
            "Mend it. The file must hold an object on each line, or one array of objects.",
        ) from None


def _table(path: Path, columns: Columns) -> Iterator[Text]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header_line, delimiter, header = _find_header(path, columns)
    found = require_columns(header, columns, str(path))
    remedy = "Put a text in double quotes if it holds a separator or a line break, and double the quotes inside it."
    with _open_text(path) as file:
        reader, line = csv.reader(islice(_lines(file, path), header_line, None), delimiter=delimiter, strict=True), 1
        try:
            for cells in reader:
                where, line = f"{path}, line {header_line + line}", reader.line_num + 1
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise SemdecError(f"{where} has {len(cells)} cells, and the header has {len(header)}.", remedy)
                if any(cell.strip() for cell in cells) and cells != header:
                    yield to_text(dict(zip(header, cells, strict=False)), found, where)
        except csv.Error as error:
            raise SemdecError(f"{path}, line {header_line + line} is not valid CSV: {error}.", remedy) from None


def _find_header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The first row with the wanted columns under any separator: its last line, the separator, and its cells.

    If there is none, the row that looks most like a header, for the error message.
    """
    candidates = []
    for delimiter in ",;\t":
        with _open_text(path) as file, suppress(csv.Error):
            reader = csv.reader(_lines(file, path), delimiter=delimiter)
            for cells in islice(reader, _HEADER_WITHIN_ROWS):
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    named = len(find_columns(set(cells), columns, str(path)).keys() & required(columns))
                    candidates.append(((-named, len(cells) == 1, reader.line_num), (reader.line_num, delimiter, cells)))
    if not candidates:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")
    return min(candidates)[1]


def _parquet(path: Path, columns: Columns) -> Iterator[Text]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            found = require_columns(file.schema_arrow.names, columns, str(path))
            batches = file.iter_batches(1024, columns=list(set(found.values())))
            yield from _numbered((record for batch in batches for record in batch.to_pylist()), found, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def _saved_data_set(path: Path, columns: Columns) -> Iterator[Text]:
    import datasets

    data = datasets.load_from_disk(str(path))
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
    return _numbered(data.with_format(None).select_columns(list(set(found.values()))), found, name)


def _numbered(records: Iterable[dict[str, Any]], found: dict[str, str], name: str) -> Iterator[Text]:
    return (to_text(record, found, f"{name}, row {number}") for number, record in enumerate(records, 1))


_READERS: dict[str, Callable[[Path, Columns], Iterator[Text]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
