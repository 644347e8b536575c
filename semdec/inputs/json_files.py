"""Records from JSON and JSONL. Both extensions are used for both."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.columns import USUAL_NAMES, Columns, choose, missing, plain
from semdec.inputs.rows import JSON, Numeral, Record, Row, read_rows
from semdec.inputs.text_files import MAX_LINE_CHARACTERS, lines_of, open_text

MAX_JSON_CHARACTERS = 1 << 30
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(path: Path, columns: Columns) -> Iterator[Row]:
    return read_rows(_records(path, columns), columns, str(path))


def starts_as_json(path: Path) -> bool:
    with open_text(path) as file:
        return bool(re.match(r'\s*(\[\s*)?{\s*"[^"]*"\s*:', file.read(1 << 16)))


def is_a_row(line: bytes, columns: Columns) -> bool:
    """Whether it is a whole object that has the columns, and not one that holds many rows."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict) and not missing(choose(record, columns), record, ""):
            return _unwrapped(record, columns, "") is record
    return False


def line_records(lines: Iterable[tuple[int, str]], name: str, columns: Columns) -> Iterator[Record]:
    """From numbered lines of JSONL."""
    decoder = _decoder(columns)
    for number, line in lines:
        for where, value in _values(line.rstrip(), name, number, decoder):
            yield from _in(value, where, name)


def _decoder(columns: Columns) -> json.JSONDecoder:
    """It packs features as each object ends. As Python's objects, their numbers take nine times the room."""
    names = {plain(part) for name in columns.features.values() for part in (name, name.rpartition(".")[2])}

    def packed(record: dict[str, Any]) -> dict[str, Any]:
        for key, value in record.items():
            if isinstance(value, list) and plain(key) in names:
                with suppress(ValueError, TypeError), np.errstate(over="ignore"):  # which its row then explains
                    record[key] = np.array(value, np.float32)
        return record

    return json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, object_hook=packed) if names else JSON


def _records(path: Path, columns: Columns) -> Iterator[Record]:
    values = (_by_line if _starts_with_a_whole_object(path) else _of_document)(path, _decoder(columns))
    first = list(islice(values, 2))
    for where, value in chain(first, values):
        if len(first) == 1 and isinstance(value, dict):
            value = _unwrapped(value, columns, path)
        yield from _in(value, where, path)


def _in(value: Any, where: str, path: Path | str) -> Iterator[Record]:
    """The record that a value is, or those that it lists."""
    items = ((f"{path}, item {n}", item) for n, item in enumerate(value, 1)) if isinstance(value, list) else None
    for place, record in items or [(where, value)]:
        if not isinstance(record, dict):
            raise SemdecError(f"{place} is not a JSON object.", 'Write rows as {"problem": …, "solution": …}.')
        yield place, record


def _starts_with_a_whole_object(path: Path) -> bool:
    with open_text(path) as file:
        line = next(filter(str.strip, iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")), "")
    try:
        return line.lstrip().startswith("{") and isinstance(JSON.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _by_line(path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines_of(path), 1):
        yield from _values(line.rstrip(), path, number, decoder)


def _of_document(path: Path, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        text = file.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS:
        raise SemdecError(
            f"{path} is one piece of JSON of over 1 GiB.", "Convert it to JSONL, one object on each line."
        )
    yield from _values(text, path, 1, decoder)


def _values(text: str, path: Path | str, first_line: int, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    """One value after another, as `jq` writes them."""
    line, start, end = first_line, 0, 0
    while (at := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise SemdecError(
                f"{path}, line {first_line + error.lineno - 1} is not JSON: {error.msg}.",
                "Mend it. The file must hold an object for each row, or one list of them.",
            ) from None
        except RecursionError:
            raise SemdecError(f"{path}, line {line} is nested too deeply to read.", "Flatten it.") from None
        yield f"{path}, line {line}", value


def _unwrapped(whole: dict[str, Any], columns: Columns, path: Path | str) -> Any:
    """A file's only object is a row, or holds the rows: in one list, or by number as pandas writes them."""
    values = list(whole.values())
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdecimal() for key in whole):
            return values
        if all(value.keys() == values[0].keys() for value in values) and all(key.isdecimal() for key in values[0]):
            return [{name: column[number] for name, column in whole.items()} for number in values[0]]
    usual = {*chain(*USUAL_NAMES.values())} & {plain(name) for name, value in whole.items() if isinstance(value, str)}
    if usual or not missing(choose(whole, columns), whole, str(path)):
        return whole
    lists = [name for name, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    fitting = [name for name in lists if not missing(choose(whole[name][0], columns), whole[name][0], str(path))]
    if len(lists := fitting or lists) > 1:
        raise SemdecError(f"{path} holds several lists of rows: {', '.join(map(repr, lists))}.", "Save each as a file.")
    if not lists and {"columns", "data"} <= whole.keys():
        raise SemdecError(f"{path} holds a table without its names in the rows.", 'Save it with orient="records".')
    return whole[lists[0]] if lists else whole
