"""Records from CSV and TSV, as people and spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import MEDIA_ROLES, USUAL_NAMES, Columns, choose, missing, paths_of, plain, require
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import MAX_LINE_CHARACTERS, lines_of

_HEADER_WITHIN_ROWS = 50
_BY_NUMBER = "\nIf the file has no header, give columns by number, as in --columns.problem 1 --columns.solution 2."
_REMEDY = "Put a text in double quotes if it holds a separator or a line break, and double the quotes inside it."


def read_csv(path: Path, columns: Columns) -> Iterator[Row]:
    return read_rows(_records(path, columns), columns, str(path))


def _records(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header_line, delimiter, header = _numbered(path, columns) or _find_header(path, columns)
    needed = (choice for role, choice in require(header, columns, str(path), _BY_NUMBER).items() if role != "thinking")
    fewest = 1 + max(header.index(p[0]) for choice in needed for p in paths_of(choice, header, str(path)) if p)

    def fits(cells: list[str]) -> bool:
        return len(_trimmed(cells)) <= len(header) and len(cells) >= fewest

    quoting = csv.QUOTE_NONE if delimiter == "\t" and _has_plain_quotes(path, header_line, fits) else csv.QUOTE_MINIMAL
    reader = csv.reader(islice(lines_of(path), header_line, None), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            where, line = f"{path}, line {header_line + line}", reader.line_num + 1
            if not _trimmed(cells) or (
                header_line and _trimmed(cells) == header
            ):  # files joined with `cat` repeat the header
                continue
            if not fits(cells):
                raise SemdecError(f"{where} has {len(cells)} cells, and the header has {len(header)}.", _REMEDY)
            yield where, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise SemdecError(f"{path}, line {header_line + line} is not valid CSV: {error}.", _REMEDY) from None


def _has_plain_quotes(path: Path, header_line: int, fits: Callable[[list[str]], bool]) -> bool:
    """Whether a TSV's quotation marks are part of its text. A spreadsheet's only enclose cells that need them."""
    lines, taken, signs, merged = lines_of(path), list[str](), Counter[str](), 0
    if header_line and list(islice(lines, header_line))[-1].startswith('"'):
        return False
    starts = (
        line.startswith('"') and '"\t"' in line for line in islice(lines_of(path), _HEADER_WITHIN_ROWS) if line.strip()
    )
    if not header_line and all(starts):
        return False
    reader = csv.reader((taken.append(line) or line for line in lines), delimiter="\t", strict=True)  # type: ignore[func-returns-value]
    try:
        for cells in reader:
            typed = [line.rstrip("\n").split("\t") for line in taken]
            if len(typed) > 1 and fits(typed[0]) and fits(typed[-1]):
                merged = merged or header_line + reader.line_num - len(typed) + 1
            elif len(typed) > 1 or len(typed[0]) != (len(cells) or 1):
                signs["needed"] += not fits(typed[0]) or len(typed) > 1
            elif '"' in taken[0] or "," in taken[0]:
                signs.update(_sign(raw, cell) for raw, cell in zip(typed[0], cells, strict=True))
            taken.clear()
    except csv.Error:
        return not signs["needed"]
    # Excel also encloses every cell that has a comma.
    if signs["needed"] or (signs["enclosed comma"] > 1 and not (signs["plain"] or signs["comma"] or merged)):
        return False
    if merged and not signs["plain"]:
        raise SemdecError(
            f"{path}, line {merged} opens a quotation mark that a later line closes: one row, or several?",
            "Save the file as CSV or JSONL, where that cannot be in doubt.",
        )
    return True


def _sign(raw: str, cell: str) -> str:
    if raw == cell:
        return "plain" if '"' in cell else "comma" if "," in cell else "none"
    return "needed" if '"' in cell or not cell else "enclosed comma" if "," in cell else "none"


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _numbered(path: Path, columns: Columns) -> tuple[int, str, list[str]] | None:
    """The same as `_find_header` for a file with none, whose columns the flags give by their numbers from 1."""
    given = [columns.problem, columns.thinking, columns.solution, columns.messages]
    given += (columns.features | columns.media | columns.kept).values()
    parts = [part for choice in given if choice for part in choice.split("+")]
    if not parts or not all(part.isdecimal() for part in parts):
        return None
    tables = {}
    for delimiter in "\t,;":
        with suppress(csv.Error):
            rows = islice(csv.reader(lines_of(path), delimiter=delimiter), _HEADER_WITHIN_ROWS)
            tables[delimiter] = list(filter(_trimmed, rows)) or [[]]
    fitting = [key for key, rows in tables.items() if min(map(len, rows)) >= max(map(int, parts))]
    if not fitting or any(set(parts) <= set(map(plain, rows[0])) for rows in tables.values()):  # which are then names
        return None
    even = ["\t"] if "\t" in fitting else [key for key in fitting if len(set(map(len, tables[key]))) == 1] or fitting
    if len(even) > 1:
        raise SemdecError(f"{path} could be split at its commas or at its semicolons.", "Give it a header.")
    first, usual = tables[even[0]][0], {"text", "vector", *USUAL_NAMES, *chain(*USUAL_NAMES.values())}
    if all(plain(first[int(part) - 1]) in usual for part in parts):
        raise SemdecError(f"{path} starts with a header, and its columns are given by number.", "Give their names.")
    return 0, even[0], [str(number) for number in range(1, len(first) + 1)]


def _find_header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The first row with the wanted columns under any separator: its last line, the separator, and its cells.

    If there is none, the row that looks most like a header, for the error message.
    """
    candidates = []
    for delimiter in ",;\t":
        with suppress(csv.Error):
            reader = csv.reader(lines_of(path), delimiter=delimiter)
            for cells in islice(reader, _HEADER_WITHIN_ROWS):
                if cells := _trimmed(cells):
                    chosen = choose(cells, columns)
                    found = chosen.keys() - missing(chosen, set(cells), str(path))
                    wanted = {"problem", "solution", *MEDIA_ROLES, *columns.features}
                    # A conversation counts for more than one of the two columns, and less than both.
                    named = len(found & wanted) + 1.5 * ("messages" in found)
                    candidates.append(((-named, len(cells) == 1, reader.line_num), (reader.line_num, delimiter, cells)))
    if not candidates:
        raise SemdecError(f"{path} has no rows.", "Name a file with problems and solutions in it.")
    return min(candidates)[1]
