"""Rows from JSON, JSONL, CSV and TSV, as people and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from data_prep.config import Columns
from data_prep.rows import MAX_TEXT_CHARACTERS, find_columns, require_columns, required, to_text
from semdec.data.shards import Text
from semdec.errors import SemdecError, summary

MAX_JSON_CHARACTERS = 1 << 30
MAX_LINE_CHARACTERS = 16 * MAX_TEXT_CHARACTERS
COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, "zstd"),
}
READ_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError
_HEADER_WITHIN_ROWS = 50
# Numbers stay as they were typed: 1.50 is not 1.5.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str).decode


def open_bytes(path: Path) -> Any:
    return COMPRESSIONS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise SemdecError(f"{path} is not UTF-8 text ({error.reason}).", "Save it again as UTF-8.") from None
    except READ_ERRORS as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise SemdecError(f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters.", "Shorten it.")
        yield line.removeprefix("\ufeff")  # where files were joined


def read_json(path: Path, columns: Columns) -> Iterator[Text]:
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


def read_csv(path: Path, columns: Columns) -> Iterator[Text]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header_line, delimiter, header = _find_header(path, columns)
    found = require_columns(header, columns, str(path))
    fewest = 1 + max(header.index(name) for role, name in found.items() if role != "thinking")
    remedy = "Put a text in double quotes if it holds a separator or a line break, and double the quotes inside it."
    with _open_text(path) as file:
        reader, line = csv.reader(islice(_lines(file, path), header_line, None), delimiter=delimiter, strict=True), 1
        try:
            for cells in reader:
                where, line = f"{path}, line {header_line + line}", reader.line_num + 1
                filled = _trimmed(cells)
                if not filled or filled == header:  # files joined with `cat` repeat it
                    continue
                if len(filled) > len(header) or len(cells) < fewest:
                    raise SemdecError(f"{where} has {len(cells)} cells, and the header has {len(header)}.", remedy)
                yield to_text(dict(zip(header, cells, strict=False)), found, where)
        except csv.Error as error:
            raise SemdecError(f"{path}, line {header_line + line} is not valid CSV: {error}.", remedy) from None


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _find_header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The first row with the wanted columns under any separator: its last line, the separator, and its cells.

    If there is none, the row that looks most like a header, for the error message.
    """
    candidates = []
    for delimiter in ",;\t":
        with _open_text(path) as file, suppress(csv.Error):
            reader = csv.reader(_lines(file, path), delimiter=delimiter)
            for cells in islice(reader, _HEADER_WITHIN_ROWS):
                if cells := _trimmed(cells):
                    found = find_columns(set(cells), columns, str(path)).keys()
                    # A conversation counts for more than one of the two columns, and less than both.
                    named = len(found & required(columns)) + 1.5 * ("messages" in found)
                    candidates.append(((-named, len(cells) == 1, reader.line_num), (reader.line_num, delimiter, cells)))
    if not candidates:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")
    return min(candidates)[1]
