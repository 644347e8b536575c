"""This module recognizes the files that hold texts for recordings or pictures."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, partial
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs import kaldi
from semdec.inputs.column_detection import is_text_column_name
from semdec.inputs.columns import Columns
from semdec.inputs.input import Reader
from semdec.inputs.json_files import is_coco_without_captions
from semdec.inputs.line_files import has_media_header
from semdec.inputs.media_index import MediaIndex
from semdec.inputs.rows import Row
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split
from semdec.inputs.tables import format_suffix, is_table, is_txt, read_table
from semdec.inputs.transcripts import (
    ID_LINES_SUFFIXES,
    SIDECAR_SUFFIXES,
    IdLines,
    find_sidecar_name,
    join_sidecars,
    read_sidecars,
)

_MAX_ID_CHARACTERS = 4096


class Layout(IntEnum):
    """A `Layout` is a way to store texts. Where two cover the same files, the lower one is read."""

    TABLE = 1
    KALDI = 2
    ID_LINES = 3
    SIDECARS = 4
    UNNAMED_COLUMN = 5
    """A table whose one other column is taken for the text, although its name does not say so."""


@dataclass(frozen=True, eq=False)
class TextSource:
    """A `TextSource` is a file of texts, or all the small text files of a folder."""

    path: Path
    layout: Layout
    read: Reader
    text_files: list[Path]
    find_files: Callable[[], Iterator[Path]]
    has_segments: bool = False

    @cached_property
    def files(self) -> set[str]:
        """The absolute paths of the recordings and pictures that have a text here."""
        return set(map(os.path.abspath, self.find_files()))

    @property
    def is_held_out(self) -> bool:
        return self.layout != Layout.SIDECARS and infer_split(self.path.name) in HELD_OUT_SPLITS


class TextSourceFinder:
    """A `TextSourceFinder` tells the layout of each file by trying to read its beginning."""

    def __init__(self, folder: Path, index: MediaIndex, columns: Columns, is_named: bool) -> None:
        """`is_named` says that the user has named the very files, and not just their `folder`."""
        self._folder = folder
        self._index = index
        self._columns = replace(columns, has_several_inputs=True)
        self._is_named = is_named
        self.table_errors: dict[Path, SemdecError] = {}
        """The error of each table that `find` could not read."""
        self.has_text_problems = False
        """Whether `find` has met a table whose problems are texts."""

    def find(self, files: list[Path]) -> list[TextSource]:
        """Return the sources of texts among these files."""
        sources: list[TextSource] = []
        sidecars: list[Path] = []
        for file in files:
            if kaldi.is_kaldi_text(file):
                if not self._is_named and kaldi.is_share_of_a_job(file):
                    continue
                sources.append(self._as_kaldi(file))
            elif not is_table(file) and find_sidecar_name(file, self._index):
                sidecars.append(file)
            elif texts := self._as_table(file) or self._as_id_lines(file):
                sources.append(texts)
        if sidecars:
            sources.append(self._as_sidecars(sidecars, files, other_texts=sources))
        return sources

    def _as_kaldi(self, file: Path) -> TextSource:
        read = partial(kaldi.read_kaldi, file, self._index)
        kaldi_files = [file.with_name(name) for name in kaldi.FILE_NAMES]
        has_segments = file.with_name("segments").exists()
        return TextSource(file, Layout.KALDI, read, kaldi_files, partial(self._files_in_rows, read), has_segments)

    def _as_table(self, file: Path) -> TextSource | None:
        read = partial(read_table, file, self._index)
        if not self._may_be_table(file):
            return None
        try:
            usage = next(read(self._columns)).column_usage
        except SemdecError as error:
            self.table_errors[file] = error
            return None
        assert usage
        if not usage.has_media_column:
            self.has_text_problems |= is_table(file)
            return None
        solution = dict(usage.used).get("solution", "text")
        is_certain = self._columns.solution or is_text_column_name(solution) or file.name.lower().startswith("metadata")
        layout = Layout.TABLE if is_certain else Layout.UNNAMED_COLUMN
        return TextSource(file, layout, read, [file], partial(self._files_in_rows, read), "start" in dict(usage.used))

    def _may_be_table(self, file: Path) -> bool:
        """A .txt file is a table if it has a header, or if the user has named it and a column of files."""
        if not is_txt(file):
            return is_table(file) and not is_coco_without_captions(file)
        try:
            return bool(self._is_named and self._columns.media) or has_media_header(file)
        except SemdecError:  # it is not UTF-8
            return False

    def _as_id_lines(self, file: Path) -> TextSource | None:
        lines = self._read_ids(file)
        if not lines or not lines.has_texts or (is_table(file) and lines.may_have_header):
            return None
        self.table_errors.pop(file, None)
        return TextSource(file, Layout.ID_LINES, lines.read, [file], lines.iter_files)

    def _as_sidecars(self, sidecars: list[Path], files: list[Path], other_texts: list[TextSource]) -> TextSource:
        """Join the small text files to their recordings or pictures. A like file with no partner is counted."""
        folders_and_suffixes = {(file.parent, file.suffix) for file in sidecars}
        taken = {texts.path for texts in other_texts}
        text_files = [
            file
            for file in files
            if (file.parent, file.suffix) in folders_and_suffixes and file.suffix.lower() in SIDECAR_SUFFIXES
            if file not in taken
        ]
        join = cache(partial(join_sidecars, text_files, self._index))
        name = str(text_files[0] if len(text_files) == 1 else self._folder)

        def read(columns: Columns) -> Iterator[Row]:
            return read_sidecars(join(), self._index, name, columns)

        def find_files() -> Iterator[Path]:
            for file in sidecars:
                with suppress(SemdecError):  # two matches matter only if these texts are read
                    stem = find_sidecar_name(file, self._index) or ""
                    yield from filter(None, [self._index.find_by_name(stem, file.parent, None, "")])

        return TextSource(self._folder, Layout.SIDECARS, read, text_files, find_files)

    def _read_ids(self, file: Path) -> IdLines | None:
        if format_suffix(file) not in ID_LINES_SUFFIXES and file.name != "text":
            return None
        try:
            return IdLines(file, self._index)
        except SemdecError:  # it is not UTF-8, which matters only if it starts with an id
            if not file.is_file():  # a broken link
                raise
            with file.open(encoding="ascii", errors="replace") as text:
                if self._index.has_name(re.split(r"[\s|]", text.read(_MAX_ID_CHARACTERS))[0]):
                    raise
            return None

    def is_list_of_names(self, file: Path) -> bool:
        lines = self._read_ids(file)
        return bool(lines and (lines.has_only_ids or lines.has_splits))

    def _files_in_rows(self, read: Reader) -> Iterator[Path]:
        contents = (row.media.content for row in read(self._columns) if row.media)
        return (content for content in contents if isinstance(content, Path))
