"""This module reads texts that are not in a table: lines of `ID TEXT`, or one small file for each recording or picture.

Both are read as a table with the columns `file_name`, `text` and `folder`, which is the name of the file's folder.
"""

import csv
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.cells import MAX_TEXT_CHARACTERS
from semdec.inputs.columns import Columns
from semdec.inputs.media import Media, media_kind
from semdec.inputs.media_index import FileClaims, MediaIndex, stems
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.split_names import is_split_name
from semdec.inputs.text_files import iter_lines, open_text
from semdec.inputs.tsv_quotes import has_literal_quotes
from semdec.shards.samples import Text

SIDECAR_SUFFIXES = ".txt", ".lab"
ID_LINES_SUFFIXES = ".txt", ".csv", ".tsv", ".lst", ".list"
_SEPARATORS = "|", "\t", None  # None is any white space
_LINES_TO_CHECK = 1000
_CAPTION_NUMBER = re.compile(r"#\d+$")  # as in 1000268201.jpg#0
_NUMBER = r"-?\d[\d.]*[\s,]+"
_MEASUREMENTS = re.compile(rf"^({_NUMBER}){{2}}\S|(?<!\S)({_NUMBER}){{3}}|\A\d+\.\d+\Z", re.MULTILINE)
"""Two numbers that start a line, three in a row, or a lone decimal number."""

_Transcript = tuple[str, Path | None, str]
"""A text's location, its file if that was found, and the text."""


def _split_line(line: str, separator: str | None) -> list[str]:
    """Split a line into its id and its other fields. With white space as the separator, there is at most one."""
    return _clean_fields(line.split(separator, -1 if separator else 1))


def _clean_fields(fields: list[str]) -> list[str]:
    """Strip each field, drop the empty ones at the end, and drop a caption's number from the id."""
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return [_CAPTION_NUMBER.sub("", fields[0].strip('"')), *fields[1:]] if fields else []


class IdLines:
    """An `IdLines` is a file in which each line starts with the path, the name or the stem of a recording or picture.

    A `|`, a tab or a space ends that id. If `|` separates several fields, the last is the text, as in LJSpeech.
    """

    def __init__(self, path: Path, index: MediaIndex) -> None:
        self.path = path
        self._index = index
        first_lines = [line for line in islice(iter_lines(path), _LINES_TO_CHECK) if line.strip()]

        def matching_lines(separator: str | None) -> list[list[str]]:
            split_lines = (_split_line(line, separator) for line in first_lines)
            return [fields for fields in split_lines if fields and index.has_name(fields[0])]

        matches = {separator: matching_lines(separator) for separator in _SEPARATORS}
        self._separator = max(matches, key=lambda separator: len(matches[separator]))
        self._first_matches = matches[self._separator]
        matched_ids = {fields[0] for fields in self._first_matches}
        self.names_files = bool(matched_ids) and (
            2 * len(self._first_matches) >= len(first_lines) or 2 * len(matched_ids) >= len(index.files)
        )
        """Whether most of the first lines name a file, or they name most of the files."""
        first_fields = _split_line(first_lines[0], self._separator) if first_lines else []
        self.may_have_header = self._separator != "|" and [first_fields] != self._first_matches[:1]
        """Whether the first line could name the columns, in which case the second need not be a text."""

    @property
    def has_texts(self) -> bool:
        """Whether the ids have texts after them. More fields with tabs between them are a table with no header."""
        most_fields = max(map(len, self._first_matches), default=0)
        return (
            self.names_files
            and not self.has_splits
            and (most_fields == 2 or (most_fields > 2 and self._separator == "|"))
        )

    @property
    def has_splits(self) -> bool:
        """Whether each id is followed by the name of its split."""
        fields_after_ids = [fields[1:] for fields in self._first_matches]
        return bool(fields_after_ids) and all(len(rest) == 1 and is_split_name(rest[0]) for rest in fields_after_ids)

    @property
    def has_only_ids(self) -> bool:
        return self.names_files and all(len(fields) == 1 for fields in self._first_matches)

    def iter_files(self) -> Iterator[Path]:
        return (file for file, _ in self.iter_files_and_texts())

    def iter_files_and_texts(self) -> Iterator[tuple[Path, str]]:
        return ((file, text) for _, file, text in self._iter_transcripts() if file)

    def read(self, columns: Columns) -> Iterator[Row]:
        self._check_last_field_is_the_text()
        return _read_transcripts(self._iter_transcripts(), self._index, columns, str(self.path))

    def _iter_transcripts(self) -> Iterator[_Transcript]:
        claims = FileClaims()
        for number, fields in self._iter_fields():
            if fields:
                location = f"{self.path}, line {number}"
                identifier, *texts = fields
                file = self._index.find(identifier, self.path.parent, None, location)
                if file:
                    claims.add(identifier, file, location)
                yield location, file, "\t".join(texts[-1:] if self._separator == "|" else texts)

    def _iter_fields(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each line's number and fields. Quotation marks are text, unless a CSV writer has added them."""
        separator = self._separator
        if not separator or has_literal_quotes(self.path, separator, 0, lambda fields: len(fields) > 1):
            for number, line in enumerate(iter_lines(self.path), 1):
                yield number, _split_line(line, separator)
            return
        reader = csv.reader(iter_lines(self.path), delimiter=separator, strict=True)
        try:
            for fields in reader:
                yield reader.line_num, _clean_fields(fields)
        except csv.Error as error:
            raise SemdecError(
                f"{self.path}, line {reader.line_num} does not quote its texts as earlier lines do: {error}.",
                "Save the file as CSV or JSONL, with the columns file_name and text.",
            ) from None

    def _check_last_field_is_the_text(self) -> None:
        """Refuse `ID|TEXT|SPEAKER`, whose last field is one word where another has several."""
        lines = [fields for fields in self._first_matches if len(fields) > 2]
        last_has_words = any(" " in fields[-1] for fields in lines)
        if not last_has_words and any(" " in field for fields in lines for field in fields[1:-1]):
            raise SemdecError(
                f"{self.path} has several fields after each id, and the last, {lines[0][-1][:40]!r}, may be no text.",
                "Name this file, and give its columns by number, as in --columns.audio 1 --columns.solution 2.",
            )


def find_sidecar_name(text_file: Path, index: MediaIndex) -> str | None:
    """Return the name or the stem that a small text file shares with a recording or a picture, or None."""
    if text_file.suffix.lower() not in SIDECAR_SUFFIXES:
        return None
    return next((stem for stem in stems(text_file.name) if index.has_name(stem)), None)


def join_sidecars(text_files: list[Path], index: MediaIndex) -> dict[Path, Path | None]:
    """Return the recording or the picture of each text file. Two texts for one file are an error."""
    files: dict[Path, Path | None] = {}
    text_by_file: dict[Path, Path] = {}
    for text_file in text_files:
        name = find_sidecar_name(text_file, index) or text_file.stem
        file = files[text_file] = index.find_by_name(name, text_file.parent, None, str(text_file))
        if file and text_by_file.setdefault(file, text_file) != text_file:
            longer_name = max(text_file.name, text_by_file[file].name, key=len)
            pattern = os.path.join(index.root, "**", "*" + longer_name[len(name) :])
            raise SemdecError(
                f"{file} has two texts: {text_by_file[file]} and {text_file}.",
                f"Name the texts to use, as in '{pattern}'.",
            )
    return files


def read_sidecars(files: dict[Path, Path | None], index: MediaIndex, name: str, columns: Columns) -> Iterator[Row]:
    """Read the texts that `join_sidecars` has joined to their files."""

    def iter_transcripts() -> Iterator[_Transcript]:
        for text_file, file in files.items():
            with open_text(text_file) as text:
                yield str(text_file), file, text.read(MAX_TEXT_CHARACTERS + 1)

    return _read_transcripts(iter_transcripts(), index, columns, name)


def _read_transcripts(
    transcripts: Iterator[_Transcript], index: MediaIndex, columns: Columns, input_name: str
) -> Iterator[Row]:
    """Yield a row for each text. One whose file is missing gives an empty row, so that a build counts it."""
    first_transcripts = list(islice(transcripts, _LINES_TO_CHECK))
    if not columns.solution:
        _check_no_times(first_transcripts)
    without_file: list[Row] = []

    def iter_records() -> Iterator[Record]:
        for location, file, text in chain(first_transcripts, transcripts):
            if file:
                media = file_media(file, index.root, location)
                yield location, {"file_name": media, "text": text, "folder": file.absolute().parent.name}
            else:
                without_file.append(Row(Text("", "", ""), location, counter_name="no_file"))

    yield from read_rows(iter_records(), columns, input_name)
    yield from without_file


def file_media(file: Path, root: Path, location: str) -> Media:
    """Return a file that has been found under `root` as a `Media`, whose name is its path from there."""
    kind = media_kind(file.name)
    assert kind
    return Media(kind, file, str(file.relative_to(root) if file.is_relative_to(root) else file), location)


def _check_no_times(transcripts: list[_Transcript]) -> None:
    """Refuse texts that all have measurements, such as the times in TIMIT, the boxes in IAM, or durations."""
    texts = [(location, text.strip()) for location, file, text in transcripts if file and text.strip()]
    if texts and all(_MEASUREMENTS.search(text) for _, text in texts):
        location, text = texts[0]
        raise SemdecError(
            f"{location}: every text has numbers that may be times or a box, as in {text[:40]!r}.",
            "Write a metadata.csv of file_name and text. If the numbers are text, pass --columns.solution text.\n"
            "If the folders' names are the texts, pass --columns.solution label.",
        )
