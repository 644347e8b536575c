"""This module reads CSV and TSV files. It detects the delimiter, the header's line and the quoting style."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from semdec.errors import SemdecError
from semdec.inputs.column_detection import COMMON_NAMES, choose_columns, missing_columns, require_columns
from semdec.inputs.columns import MEDIA_ROLES, Columns, existing_paths, normalize_name
from semdec.inputs.media import media_kind
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import MAX_LINE_CHARACTERS, iter_lines
from semdec.inputs.tsv_quotes import has_literal_quotes

_ROWS_TO_SCAN = 50
_NO_HEADER_HINT = "\nIf the file has no header, give columns by number, as in --columns.problem 1 --columns.solution 2."
_QUOTING_REMEDY = (
    "Put a text in double quotes if it holds a separator or a line break, and double the quotes inside it."
)


class _Header(NamedTuple):
    """A `_Header` gives a table's column names and delimiter, and says where its data starts."""

    last_line: int
    """The number of the line on which the header ends, or 0 if the file has no header."""
    delimiter: str
    names: list[str]


def read_csv(path: Path, columns: Columns) -> Iterator[Row]:
    return read_rows(_read_records(path, columns), columns, str(path))


def _read_records(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header = _numbered_header(path, columns) or _find_header(path, columns)
    min_cells = _min_cells(path, header, columns)

    def fits_header(cells: list[str]) -> bool:
        return len(cells) >= min_cells and len(_trim_trailing_blanks(cells)) <= len(header.names)

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    if header.delimiter in "\t|" and has_literal_quotes(path, header.delimiter, header.last_line, fits_header):
        quoting = csv.QUOTE_NONE
    data_lines = islice(iter_lines(path), header.last_line, None)
    reader = csv.reader(data_lines, delimiter=header.delimiter, quoting=quoting, strict=True)
    padding = [""] * len(header.names)
    line_number = header.last_line + 1  # the line on which the next record starts
    try:
        for cells in reader:
            location = f"{path}, line {line_number}"
            line_number = header.last_line + reader.line_num + 1
            trimmed_cells = _trim_trailing_blanks(cells)
            repeats_header = header.last_line > 0 and trimmed_cells == header.names  # as in files joined with `cat`
            if not trimmed_cells or repeats_header:
                continue
            if not fits_header(cells):
                raise SemdecError(
                    f"{location} has {len(cells)} cells, and the header has {len(header.names)}.", _QUOTING_REMEDY
                )
            yield location, dict(zip(header.names, cells + padding, strict=False))
    except csv.Error as error:
        raise SemdecError(f"{path}, line {line_number} is not valid CSV: {error}.", _QUOTING_REMEDY) from None


def _min_cells(path: Path, header: _Header, columns: Columns) -> int:
    """Return how many cells a row needs to reach the last column in use. The thinking and the split are optional."""
    next_line = next(islice(iter_lines(path), header.last_line, None), "")
    first_record = dict(zip(header.names, next_line.split(header.delimiter), strict=False))
    has_header = not any(map(media_kind, header.names))
    choices = require_columns(header.names, columns, str(path), _NO_HEADER_HINT, first_record if has_header else None)
    choices = {role: choice for role, choice in choices.items() if role not in ("thinking", "split")}
    column_paths = chain(*(existing_paths(choice, header.names, str(path)) for choice in choices.values()))
    return 1 + max((header.names.index(column_path[0]) for column_path in column_paths), default=0)


def _trim_trailing_blanks(cells: list[str]) -> list[str]:
    end = len(cells)
    while end > 0 and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _find_header(path: Path, columns: Columns) -> _Header:
    """Return the first row that has the required column names when it is split at a comma, semicolon, tab or bar.

    If no row has them all, return the row that looks most like a header, so that the error can list its names.
    """
    candidates = []
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            reader = csv.reader(iter_lines(path), delimiter=delimiter)
            for cells in islice(reader, _ROWS_TO_SCAN):
                if names := _trim_trailing_blanks(cells):
                    candidates.append(_Header(reader.line_num, delimiter, names))
    if not candidates:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")

    def rank(header: _Header) -> tuple[float, bool, int, str]:
        has_one_column = len(header.names) == 1
        return -_header_score(header.names, columns, path), has_one_column, header.last_line, header.delimiter

    return min(candidates, key=rank)


def _header_score(names: list[str], columns: Columns, path: Path) -> float:
    """Count the required roles for which these names have a column."""
    choices = choose_columns(names, columns)
    matched_roles = choices.keys() - missing_columns(choices, set(names), str(path))
    required_roles = {"problem", "solution", *MEDIA_ROLES, *columns.features}
    # A column of conversations ranks above a problem or a solution alone, and below the two together.
    conversation_score = 1.5 if "messages" in matched_roles else 0
    return len(matched_roles & required_roles) + conversation_score


def _numbered_header(path: Path, columns: Columns) -> _Header | None:
    """Return a header with the names "1", "2" and so on if the flags select columns by number, and otherwise None."""
    choices = columns.choices_for("problem", "thinking", "solution", "messages", "start", "end", "split")
    choices |= columns.features | columns.media | columns.metadata
    numbers = [part for choice in choices.values() for part in choice.split("+")]
    if not numbers or not all(number.isdecimal() for number in numbers):
        return None

    previews = _preview_tables(path, delimiters="\t|,;" if columns.media else "\t,;")
    max_number = max(map(int, numbers))
    delimiters = [delimiter for delimiter, rows in previews.items() if min(map(len, rows)) >= max_number]
    numbers_are_names = any(set(numbers) <= set(map(normalize_name, rows[0])) for rows in previews.values())
    if not delimiters or numbers_are_names:
        return None

    delimiter = _choose_delimiter(delimiters, previews, path)
    first_row = previews[delimiter][0]
    typical_names = {"text", "vector", *COMMON_NAMES, *chain(*COMMON_NAMES.values())}
    if all(normalize_name(first_row[int(number) - 1]) in typical_names for number in numbers):
        raise SemdecError(f"{path} starts with a header, and its columns are given by number.", "Give their names.")
    names = [str(number) for number in range(1, len(first_row) + 1)]
    return _Header(last_line=0, delimiter=delimiter, names=names)


def _preview_tables(path: Path, delimiters: str) -> dict[str, list[list[str]]]:
    """Return the file's first non-blank rows, as split at each delimiter. An empty file gives one empty row."""
    previews = {}
    for delimiter in delimiters:
        with suppress(csv.Error):
            quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "|" else csv.QUOTE_MINIMAL
            rows = islice(csv.reader(iter_lines(path), delimiter=delimiter, quoting=quoting), _ROWS_TO_SCAN)
            previews[delimiter] = [cells for cells in rows if _trim_trailing_blanks(cells)] or [[]]
    return previews


def _choose_delimiter(delimiters: list[str], previews: dict[str, list[list[str]]], path: Path) -> str:
    """Choose among the delimiters that give enough cells: a tab, a bar, or else the one with rows of equal length."""
    if delimiters[0] in "\t|":
        return delimiters[0]
    consistent = [delimiter for delimiter in delimiters if len(set(map(len, previews[delimiter]))) == 1]
    best = consistent or delimiters
    if len(best) > 1:
        raise SemdecError(f"{path} could be split at its commas or at its semicolons.", "Give it a header.")
    return best[0]
