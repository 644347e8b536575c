"""This module decides whether the quotation marks in a TSV file are ordinary text or CSV-style quoting.

Many programs just join cells with tabs, so every quotation mark is text. A spreadsheet puts quotes around the cells
that need them. The file is parsed both ways, and the differences between the two results are the evidence.
All of this also holds for a file with a `|` in place of each tab.
"""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.text_files import iter_lines

_LINES_TO_SCAN = 50


def has_literal_quotes(path: Path, delimiter: str, header_lines: int, fits_header: Callable[[list[str]], bool]) -> bool:
    """Return whether a TSV file's quotation marks are part of its text, or raise if that is ambiguous.

    The data starts after `header_lines` lines. `fits_header` says whether a row has a valid number of cells.
    """
    lines = iter_lines(path)
    if header_lines:
        last_header_line = list(islice(lines, header_lines))[-1]
        if last_header_line.startswith('"'):
            return False
    elif _starts_with_quoted_rows(path, delimiter):
        return False

    evidence = _QuoteEvidence(delimiter)
    line_number = header_lines + 1
    try:
        for cells, raw_lines in _parse_with_quoting(lines, delimiter):
            evidence.add_row(cells, raw_lines, line_number, fits_header)
            line_number += len(raw_lines)
    except csv.Error:
        return not evidence.needs_quoting

    if evidence.needs_quoting or evidence.looks_like_excel:
        return False
    if evidence.ambiguous_line and not evidence.has_unquoted_quote:
        raise SemdecError(
            f"{path}, line {evidence.ambiguous_line} opens a quotation mark that a later line closes: "
            "one row, or several?",
            "Save the file as CSV or JSONL, where that cannot be in doubt.",
        )
    return True


def _starts_with_quoted_rows(path: Path, delimiter: str) -> bool:
    """Return whether all of the file's first lines start with a quoted cell, and have two adjacent quoted cells."""
    first_lines = islice(iter_lines(path), _LINES_TO_SCAN)
    return all(line.startswith('"') and f'"{delimiter}"' in line for line in first_lines if line.strip())


def _parse_with_quoting(lines: Iterator[str], delimiter: str) -> Iterator[tuple[list[str], list[str]]]:
    """Parse lines with CSV-style quoting, and yield each row's cells with the lines that the row came from."""
    consumed_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            consumed_lines.append(line)
            yield line

    for cells in csv.reader(record_lines(), delimiter=delimiter, strict=True):
        yield cells, consumed_lines.copy()
        consumed_lines.clear()


@dataclass
class _QuoteEvidence:
    """A `_QuoteEvidence` accumulates what a file's rows reveal about the meaning of its quotation marks."""

    delimiter: str
    needs_quoting: bool = False
    """Whether quotes enclose a cell that is empty or holds a tab, a line break or a quotation mark."""
    has_unquoted_quote: bool = False
    """Whether an unquoted cell holds a quotation mark, which a spreadsheet would have escaped."""
    has_unquoted_comma: bool = False
    quoted_commas: int = 0
    """The number of quoted cells that hold a comma."""
    ambiguous_line: int | None = None
    """The first line that starts a multi-line row whose first and last lines would also be valid rows alone."""

    @property
    def looks_like_excel(self) -> bool:
        """Whether all the cells with a comma are quoted, as Excel does it, and nothing else speaks against quoting."""
        has_counterevidence = self.has_unquoted_quote or self.has_unquoted_comma or self.ambiguous_line is not None
        return self.quoted_commas > 1 and not has_counterevidence

    def add_row(
        self, cells: list[str], raw_lines: list[str], line_number: int, fits_header: Callable[[list[str]], bool]
    ) -> None:
        """Compare a row's `cells`, which were parsed with quoting, to its lines when they are simply split at tabs."""
        raw_rows = [line.rstrip("\n").split(self.delimiter) for line in raw_lines]
        raw_cells = raw_rows[0]
        if len(raw_rows) > 1:
            if fits_header(raw_rows[0]) and fits_header(raw_rows[-1]):
                self.ambiguous_line = self.ambiguous_line or line_number
            else:
                self.needs_quoting = True
        elif cells and len(raw_cells) != len(cells):  # a tab is inside quotes
            if not fits_header(raw_cells):
                self.needs_quoting = True
        elif '"' in raw_lines[0] or "," in raw_lines[0]:
            for raw_cell, cell in zip(raw_cells, cells, strict=True):
                self._add_cell(cell, is_quoted=raw_cell != cell)

    def _add_cell(self, cell: str, is_quoted: bool) -> None:
        if is_quoted:
            if '"' in cell or not cell:
                self.needs_quoting = True
            elif "," in cell:
                self.quoted_commas += 1
        elif '"' in cell:
            self.has_unquoted_quote = True
        elif "," in cell:
            self.has_unquoted_comma = True
