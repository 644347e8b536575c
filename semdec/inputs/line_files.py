"""This module reads files that have one text on each line: a single file, or two line-aligned files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.cells import MAX_TEXT_CHARACTERS, to_text
from semdec.inputs.column_detection import has_required_columns, is_media_column_name, is_text_column_name
from semdec.inputs.columns import Columns, normalize_name
from semdec.inputs.json_files import looks_like_json
from semdec.inputs.rows import ColumnUsage, Row
from semdec.inputs.text_files import iter_lines, open_text
from semdec.shards.samples import Text

_LINES_ABOVE_HEADER = 50


@dataclass(frozen=True)
class FilePair:
    """A `FilePair` is two aligned files: entry n of `problems` belongs to entry n of `solutions`.

    The problems are lines of text, or the vectors of a .npy matrix.
    """

    problems: Path
    solutions: Path

    @staticmethod
    def parse(data_source: str) -> "FilePair | None":
        """Parse `a+b`, or return None unless both parts are files. The file names may contain a + too."""
        for plus in re.finditer(r"\+", data_source):
            problems = Path(data_source[: plus.start()])
            solutions = Path(data_source[plus.end() :])
            if problems.is_file() and solutions.is_file():
                return FilePair(problems, solutions)
        return None

    def __str__(self) -> str:
        return f"{self.problems}+{self.solutions}"


def line_to_row(line: str, location: str) -> Row:
    """Return a row that has the line as both its problem and its solution."""
    text = to_text(line, location)
    usage = ColumnUsage(used=(("problem", "each line"), ("solution", "the same line")), unused=())
    return Row(Text(problem=text, thinking="", solution=text), location, usage)


def read_each_line(path: Path) -> Iterator[Row]:
    """Yield a row for every line of a file, including the blank lines."""
    for number, line in enumerate(iter_lines(path), 1):
        yield line_to_row(line, f"{path}, line {number}")


def read_txt(path: Path, columns: Columns) -> Iterator[Row]:
    """Return a row for each non-blank line of a .txt file, or raise if the file is really a table or JSON."""
    if columns.has_features or has_header(path, columns) or looks_like_json(path) or "\t" in _first_line(path):
        raise SemdecError(
            f"{path} has columns, and a .txt file is read as one text on each line.",
            "Name it .jsonl, .csv or .tsv.",
        )
    return (row for row in read_each_line(path) if row.text.problem)


def has_header(path: Path, columns: Columns) -> bool:
    """Return whether a file's first line lists several column names, which include all the required ones."""
    names = _split_names(_first_line(path))
    return len(names) > 1 and has_required_columns(set(names), columns, str(path))


def has_media_header(path: Path) -> bool:
    """Return whether one of a file's first lines names a column of recordings or pictures and a column of texts."""
    for line in islice(iter_lines(path), _LINES_ABOVE_HEADER):
        names = [normalize_name(name) for name in _split_names(line)]
        if any(map(is_media_column_name, names)) and any(map(is_text_column_name, names)):
            return True
    return False


def _split_names(line: str) -> list[str]:
    return re.split("[,;\t|]", line.replace('"', ""))


def _first_line(path: Path) -> str:
    """Return a file's first non-blank line, stripped."""
    return next((line.strip() for line in iter_lines(path) if line.strip()), "")


def read_solution_lines(path: Path) -> Iterator[Row]:
    """Yield a row with only a solution for every line. Blank lines are included, to stay aligned with a matrix."""
    usage = ColumnUsage(used=(("solution", "each line"),), unused=())
    for number, line in enumerate(_iter_aligned_lines(path), 1):
        location = f"{path}, line {number}"
        yield Row(Text(problem="", thinking="", solution=to_text(line, location)), location, usage)


def read_pair(pair: FilePair) -> Iterator[Row]:
    """Yield the rows of two line-aligned text files, and raise if the files seem to be misaligned.

    Blank lines count towards the alignment. One file may be longer than the other only by blank lines at its end.
    """
    usage = ColumnUsage(used=(("problem", str(pair.problems)), ("solution", str(pair.solutions))), unused=())
    first_unmatched_blank: dict[Path, str] = {}  # for each file, the first blank line opposite a line of text
    line_pairs = zip_longest(_iter_aligned_lines(pair.problems), _iter_aligned_lines(pair.solutions))
    for number, (problem_line, solution_line) in enumerate(line_pairs, 1):
        location = f"{pair.problems}, line {number}"
        problem = to_text(problem_line, location)
        solution = to_text(solution_line, f"{pair.solutions}, line {number}")
        if not problem and not solution:
            continue
        if problem_line is None or solution_line is None:
            shorter_file = pair.problems if problem_line is None else pair.solutions
            raise SemdecError(
                f"{shorter_file} ends after {number - 1:,} lines, and the other file of its pair goes on.",
                "Give both a line for each row.",
            )
        if not problem or not solution:
            blank_file = pair.solutions if problem else pair.problems
            first_unmatched_blank.setdefault(blank_file, f"{blank_file}, line {number}")
        if len(first_unmatched_blank) == 2:
            raise SemdecError(
                f"{' and '.join(first_unmatched_blank.values())} are blank on one side only, so lines may be shifted.",
                "If they are, delete the stray blank lines. If not, delete such rows from both files.",
            )
        yield Row(Text(problem=problem, thinking="", solution=solution), location, usage)


def _iter_aligned_lines(path: Path) -> Iterator[str]:
    """Return the lines of one file of a pair.

    A CR ends a line only if the file has no LF, because a stray CR would shift all later lines out of alignment.
    """
    with open_text(path, newline="") as file:
        head = file.read(2 * MAX_TEXT_CHARACTERS).strip()
    if looks_like_json(path) and path.suffix.lower() != ".txt":
        raise SemdecError(
            f"{path} is JSON, and each file of a pair has a plain text on each line.",
            "Put both texts of a row in one JSONL file. If the JSON itself is the text, name the file .txt.",
        )
    newline = "\r" if "\r" in head and "\n" not in head else "\n"
    return iter_lines(path, newline)
