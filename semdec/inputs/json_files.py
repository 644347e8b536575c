"""This module reads JSON and JSONL files. It tells them apart by content, since people use both suffixes for both."""

import json
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.cells import JSON_DECODER, JsonNumber
from semdec.inputs.column_detection import COMMON_NAMES, has_required_columns
from semdec.inputs.columns import Columns, normalize_name
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import MAX_LINE_CHARACTERS, iter_lines, open_text

_MAX_DOCUMENT_CHARACTERS = 1 << 30
_COCO_START = re.compile(rb'\s*{\s*"(info|licenses|images|annotations|categories)"')
_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")  # a byte order mark counts as whitespace
_MIN_LARGE_OFFSET = 1e4


def read_json(path: Path, columns: Columns) -> Iterator[Row]:
    return read_rows(_read_records(path, columns), columns, str(path))


def looks_like_json(path: Path) -> bool:
    """Return whether a file starts like a JSON object, or like a list of objects."""
    with open_text(path) as file:
        return bool(re.match(r'\s*(\[\s*)?{\s*"[^"]*"\s*:', file.read(1 << 16)))


def is_coco_without_captions(path: Path) -> bool:
    """Return whether a file is one of COCO's other annotations, which are too large to parse just to find that out."""
    if path.suffix.lower() != ".json" or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return (
            bool(_COCO_START.match(content)) and content.find(b'"categories"') >= 0 and content.find(b'"caption"') < 0
        )


def is_jsonl_record(line: bytes, columns: Columns) -> bool:
    """Return whether a line is a complete JSON object with the required columns, and not a wrapper of many records."""
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        if isinstance(value, dict) and has_required_columns(value, columns, input_name=""):
            return _unwrap_records(value, columns, input_name="") is value
    return False


def parse_jsonl(numbered_lines: Iterable[tuple[int, str]], input_name: str, columns: Columns) -> Iterator[Record]:
    """Yield the records in lines of JSONL, which are given as (line number, line)."""
    for location, value in _decode_lines(numbered_lines, input_name, _make_decoder(columns)):
        yield from _to_records(value, location, input_name)


def _read_records(path: Path, columns: Columns) -> Iterator[Record]:
    input_name = str(path)
    decoder = _make_decoder(columns)
    if _first_line_is_object(path):
        values = _decode_lines(enumerate(iter_lines(path), 1), input_name, decoder)
    else:
        values = _decode_values(_read_document(path), input_name, decoder, first_line=1)
    first_values = list(islice(values, 2))
    has_single_value = len(first_values) == 1
    for location, value in chain(first_values, values):
        if has_single_value and isinstance(value, dict):
            value = _unwrap_records(value, columns, input_name)
        yield from _to_records(value, location, input_name)


def _make_decoder(columns: Columns) -> json.JSONDecoder:
    """Return a decoder that converts lists of precomputed features to arrays as soon as each object is parsed.

    As Python objects, the numbers would take nine times the memory.
    """
    feature_keys = set()
    for choice in columns.features.values():
        innermost_key = choice.rpartition(".")[2]
        feature_keys |= {normalize_name(choice), normalize_name(innermost_key)}
    if not feature_keys:
        return JSON_DECODER

    def convert_features(record: dict[str, Any]) -> dict[str, Any]:
        for key, value in record.items():
            if isinstance(value, list) and normalize_name(key) in feature_keys:
                # A bad list stays a list. It raises later, when the error can name its row.
                with suppress(ValueError, TypeError):
                    array = np.array(value, float)
                    # fp32 halves the memory of Data B. A large offset stays exact, so that a build can check its loss.
                    is_plain_matrix = array.ndim > 1 and np.abs(array).max(initial=0) < _MIN_LARGE_OFFSET
                    record[key] = array.astype(np.float32) if is_plain_matrix else array
        return record

    return json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, object_hook=convert_features)


def _first_line_is_object(path: Path) -> bool:
    """Return whether the first non-blank line is a complete JSON object, as in JSONL."""
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        first_line = next((line for line in lines if line.strip()), "")
    try:
        return first_line.lstrip().startswith("{") and isinstance(JSON_DECODER.decode(first_line), dict)
    except (ValueError, RecursionError):
        return False


def _read_document(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(_MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > _MAX_DOCUMENT_CHARACTERS:
        raise SemdecError(
            f"{path} is one piece of JSON of over 1 GiB.", "Convert it to JSONL, one object on each line."
        )
    return text


def _decode_lines(
    numbered_lines: Iterable[tuple[int, str]], input_name: str, decoder: json.JSONDecoder
) -> Iterator[tuple[str, Any]]:
    for number, line in numbered_lines:
        yield from _decode_values(line.rstrip(), input_name, decoder, first_line=number)


def _decode_values(text: str, input_name: str, decoder: json.JSONDecoder, first_line: int) -> Iterator[tuple[str, Any]]:
    """Yield (location, value) for each JSON value in a text. There may be several, as `jq` prints them."""
    line_number = first_line
    previous_start = 0
    end = 0
    while match := _NON_WHITESPACE.search(text, end):
        start = match.start()
        line_number += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SemdecError(
                f"{input_name}, line {first_line + error.lineno - 1} is not JSON: {error.msg}.",
                "Mend it. The file must hold an object for each row, or one list of them.",
            ) from None
        except RecursionError:
            raise SemdecError(
                f"{input_name}, line {line_number} is nested too deeply to read.", "Flatten it."
            ) from None
        yield f"{input_name}, line {line_number}", value


def _to_records(value: Any, location: str, input_name: str) -> Iterator[Record]:
    """Yield a JSON object as one record, or each item of a JSON list as a record."""
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield _to_record(item, f"{input_name}, item {number}")
    else:
        yield _to_record(value, location)


def _to_record(value: Any, location: str) -> Record:
    if not isinstance(value, dict):
        raise SemdecError(f"{location} is not a JSON object.", 'Write rows as {"problem": …, "solution": …}.')
    return location, value


def _unwrap_records(document: dict[str, Any], columns: Columns, input_name: str) -> Any:
    """Return the list of records that a file's only object wraps, or the object itself if it is a single record."""
    pandas_records = _unwrap_pandas(document)
    if pandas_records is not None:
        return pandas_records
    if _is_list_of_objects(document.get("images")) and _is_list_of_objects(document.get("annotations")):
        return _join_coco(document, input_name)
    values = list(document.values())
    if values and all(isinstance(value, dict) for value in values):  # {id: record}, as SpeechBrain writes it
        is_single_record = has_required_columns(document, columns, input_name)
        if not is_single_record and has_required_columns(values[0], columns, input_name):
            return values
    string_keys = {normalize_name(key) for key, value in document.items() if isinstance(value, str)}
    has_common_column = not string_keys.isdisjoint(chain(*COMMON_NAMES.values()))
    if has_common_column or has_required_columns(document, columns, input_name):
        return document

    list_keys = [key for key, value in document.items() if _is_list_of_objects(value)]
    matching_keys = [key for key in list_keys if has_required_columns(document[key][0], columns, input_name)]
    candidates = matching_keys or list_keys
    if len(candidates) > 1:
        raise SemdecError(
            f"{input_name} holds several lists of rows: {', '.join(map(repr, candidates))}.", "Save each as a file."
        )
    if candidates:
        return document[candidates[0]]
    if {"columns", "data"} <= document.keys():  # pandas' orient="split"
        raise SemdecError(
            f"{input_name} holds a table without its names in the rows.", 'Save it with orient="records".'
        )
    return document


def _join_coco(document: dict[str, Any], input_name: str) -> list[dict[str, Any]]:
    """Return the annotations of a file in COCO's format, each with the `file_name` and the `split` of its picture."""
    try:
        images = {image["id"]: image for image in document["images"]}
        records = []
        for annotation in document["annotations"]:
            image = images[annotation["image_id"]]
            split = {"split": image["split"]} if "split" in image else {}
            records.append({**split, **annotation, "file_name": image["file_name"]})
    except (KeyError, TypeError) as error:
        raise SemdecError(
            f"{input_name} is in COCO's format, but an image or an annotation lacks {error}.",
            "Give each image an id and a file_name, and each annotation the image_id of one of them.",
        ) from None
    if any("bbox" in record for record in records):
        raise SemdecError(f"{input_name} has boxes, and a model reads whole pictures.", "Cut them out as files.")
    return records


def _unwrap_pandas(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the records of a DataFrame that was saved with orient="index" or "columns", or None for other objects."""
    values = list(document.values())
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    if all(key.isdecimal() for key in document):  # {row number: {column name: value}}
        return values
    row_numbers = values[0].keys()  # {column name: {row number: value}}
    if all(column.keys() == row_numbers for column in values) and all(number.isdecimal() for number in row_numbers):
        return [{name: column[number] for name, column in document.items()} for number in row_numbers]
    return None


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
