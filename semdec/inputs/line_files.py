"""Rows from files that have a text on each line: one file alone, or two whose lines belong together."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns, choose, missing
from semdec.inputs.json_files import starts_as_json
from semdec.inputs.rows import MAX_TEXT_CHARACTERS, Row, Usage, as_typed
from semdec.inputs.text_files import lines_of, open_text
from semdec.shards.samples import Text


@dataclass(frozen=True)
class Pair:
    problems: Path
    solutions: Path

    @staticmethod
    def named(source: str) -> "Pair | None":
        """As `a+b`, where both are files. Their own names may have a + in them."""
        splits = ((Path(source[: at.start()]), Path(source[at.end() :])) for at in re.finditer(r"\+", source))
        return next((Pair(*files) for files in splits if all(map(Path.is_file, files))), None)

    def __str__(self) -> str:
        return f"{self.problems}+{self.solutions}"


def _usage(problem: str, solution: str) -> Usage:
    return Usage((("problem", problem), ("solution", solution)), ())


def each_line(path: Path) -> Iterator[Row]:
    return (line_row(line, f"{path}, line {number}") for number, line in enumerate(lines_of(path), 1))


def line_row(line: str, where: str) -> Row:
    """The line as a problem and as its solution."""
    return Row(Text(text := as_typed(line, where), "", text), where, _usage("each line", "the same line"))


def read_lines(path: Path, columns: Columns) -> Iterator[Row]:
    """The same for a build, where a table that was saved as .txt must not pass for texts."""
    if columns.has_features or has_header(path, columns) or starts_as_json(path) or "\t" in _first_line(path):
        raise SemdecError(
            f"{path} has columns, and a .txt file is read as one text on each line.",
            "Name it .jsonl, .csv or .tsv.",
        )
    return (row for row in each_line(path) if row.text.problem)


def has_header(path: Path, columns: Columns) -> bool:
    """Whether its first line has the names of all the columns that are needed, and of more than one."""
    cells = re.split("[,;\t]", _first_line(path).replace('"', ""))
    return len(cells) > 1 and not missing(choose(cells, columns), set(cells), str(path))


def _first_line(path: Path) -> str:
    return next(filter(None, map(str.strip, lines_of(path))), "")


def solution_lines(path: Path) -> Iterator[Row]:
    """For a matrix beside them. Empty lines count."""
    for number, line in enumerate(_aligned_lines(path), 1):
        where = f"{path}, line {number}"
        yield Row(Text("", "", as_typed(line, where)), where, Usage((("solution", "each line"),), ()))


def read_pair(pair: Pair) -> Iterator[Row]:
    """Empty lines count, since they keep the two aligned. Only at its end may one file have more of them."""
    files, lone_blanks = (pair.problems, pair.solutions), dict[Path, str]()
    for number, lines in enumerate(zip_longest(*map(_aligned_lines, files)), 1):
        places = [f"{file}, line {number}" for file in files]
        problem, solution = map(as_typed, lines, places)
        if None in lines and (problem or solution):
            raise SemdecError(
                f"{files[lines.index(None)]} ends after {number - 1:,} lines, and the other file of its pair goes on.",
                "Give both a line for each row.",
            )
        if bool(problem) != bool(solution):
            lone_blanks.setdefault(files[bool(problem)], places[bool(problem)])
        if len(lone_blanks) == 2:
            raise SemdecError(
                f"{' and '.join(lone_blanks.values())} are blank on one side only, so lines may be shifted.",
                "If they are, delete the stray blank lines. If not, delete such rows from both files.",
            )
        if problem or solution:
            yield Row(Text(problem, "", solution), places[0], _usage(*map(str, files)))


def _aligned_lines(path: Path) -> Iterator[str]:
    """A CR ends a line only in a file with no LF, since a stray one would shift all that follows."""
    with open_text(path, newline="") as file:
        start = file.read(2 * MAX_TEXT_CHARACTERS).strip()
    if starts_as_json(path) and path.suffix.lower() != ".txt":
        raise SemdecError(
            f"{path} is JSON, and each file of a pair has a plain text on each line.",
            "Put both texts of a row in one JSONL file. If the JSON itself is the text, name the file .txt.",
        )
    return lines_of(path, "\r" if "\r" in start and "\n" not in start else "\n")
