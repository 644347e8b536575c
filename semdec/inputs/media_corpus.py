"""This module finds the texts of a folder of recordings or pictures.

The texts come from tables, or else from Kaldi's files, or else from lines of `ID TEXT`, or else from one small file for
each recording or picture. The folders' names are the texts only where no file could hold any.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, partial
from pathlib import Path

from semdec.errors import SemdecError, pluralize
from semdec.inputs import kaldi
from semdec.inputs.column_detection import is_text_column_name
from semdec.inputs.columns import Columns
from semdec.inputs.input import Input, Reader, files_version
from semdec.inputs.json_files import is_coco_without_captions
from semdec.inputs.label_folders import no_labels_error, read_label_folders, select_labelled_files
from semdec.inputs.line_files import has_media_header
from semdec.inputs.media import media_kind
from semdec.inputs.media_index import MediaIndex, stems
from semdec.inputs.rows import Row
from semdec.inputs.split_lists import SplitLists
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split
from semdec.inputs.tables import format_suffix, is_table, is_txt, read_table
from semdec.inputs.text_files import open_text
from semdec.inputs.transcripts import SIDECAR_SUFFIXES, IdLines, find_sidecar_name, join_sidecars, read_sidecars
from semdec.terminal import list_some

log = logging.getLogger("semdec")

# The names of files that hold no texts to learn: notes, code and archives, and the texts that a corpus sets aside.
_NOT_TEXTS = re.compile(
    r"(readme|licen[cs]e|copying|citation|classes|thumbs|desktop|icon\r|invalidated)(\.\w+)*|.*(\.lemma\.|submission).*"
    r"|.*\.(md|pdf|py|ipynb|sh|zip|7z|rar|identifier|tar|tgz|tar\.\w+)",
    re.IGNORECASE,
)
_HEAD_CHARACTERS = 1 << 16


class _Layout(IntEnum):
    """A `_Layout` is a way to store texts. Where two cover the same files, the lower one is read."""

    TABLE = 1
    KALDI = 2
    ID_LINES = 3
    SIDECARS = 4
    UNNAMED_COLUMN = 5
    """A table whose one other column is taken for the text, although its name does not say so."""


@dataclass(frozen=True, eq=False)
class _Texts:
    """`_Texts` is a file of texts, or all the small text files of a folder."""

    path: Path
    layout: _Layout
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
        return self.layout != _Layout.SIDECARS and infer_split(self.path.name) in HELD_OUT_SPLITS


class MediaCorpus:
    """A `MediaCorpus` is the files of one data source, among which the texts of recordings or pictures may be."""

    def __init__(self, folder: Path, files: list[Path], index: MediaIndex, columns: Columns, is_named: bool) -> None:
        """`is_named` says that the user has named these very files, and not just their `folder`."""
        self._folder = folder
        self._index = index
        self._columns = replace(columns, has_several_inputs=True)
        self._is_named = is_named
        self._files = [file for file in files if not media_kind(file.name)]
        if not is_named:
            self._files = [file for file in self._files if not _NOT_TEXTS.fullmatch(file.name)]
        self._table_errors: dict[Path, SemdecError] = {}
        self._has_text_problems = False

    def find_inputs(self, split_lists: SplitLists) -> list[Input]:
        """Return an input for each file of texts. Return [] if there is none, or if some table has text problems."""
        candidates = self._find_texts()
        if self._columns.solution == "label":  # only a table can have that column, unless the folders are the labels
            candidates = [texts for texts in candidates if texts.layout == _Layout.TABLE]
        if self._has_text_problems or not candidates:
            return []
        chosen = candidates if self._is_named else self._choose(candidates)
        self._check_unread_tables(candidates)
        if not self._is_named:
            self._report_unused(chosen)
        return [self._to_input(texts, split_lists) for texts in chosen]

    @property
    def tables(self) -> list[Path]:
        """The tables that may hold texts, or [] if all are just lists, such as those of the test files."""
        tables = list(filter(is_table, self._files))
        return [] if all(map(self._is_list_of_names, tables)) else tables

    def labels_input(self, split_lists: SplitLists) -> Input:
        """Return the files with their folders' names as texts, or raise if some file could hold other texts."""
        unread_files = [file for file in self._files if not self._is_list_of_names(file)]
        if unread_files and not self._columns.solution:
            raise no_labels_error(
                self._folder,
                f"{unread_files[0]} could hold some, so the folders' names are not taken for labels",
                "If they are labels, pass --columns.solution label.",
            )
        root = self._index.root
        files = select_labelled_files(self._index.files, root)
        texts = _Texts(root, _Layout.SIDECARS, partial(read_label_folders, files, root), files, files.__iter__)
        return self._to_input(texts, split_lists)

    def _to_input(self, texts: _Texts, split_lists: SplitLists) -> Input:
        is_named_for_split = texts.path.is_file() and infer_split(texts.path.name)

        def read(columns: Columns) -> Iterator[Row]:
            return texts.read(columns) if is_named_for_split else split_lists.apply(texts.read(columns))

        def version() -> object:
            return files_version([*texts.text_files, *split_lists.files])

        return Input(str(texts.path), read, version, texts.path, self._folder)

    # Recognizing files

    def _find_texts(self) -> list[_Texts]:
        found: list[_Texts] = []
        sidecars: list[Path] = []
        for file in self._files:
            if kaldi.is_kaldi_text(file):
                if not self._is_named and kaldi.is_share_of_a_job(file):
                    continue
                read = partial(kaldi.read_kaldi, file, self._index)
                kaldi_files = [file.with_name(name) for name in kaldi.FILE_NAMES]
                find_files, has_segments = partial(self._files_in_rows, read), file.with_name("segments").exists()
                found.append(_Texts(file, _Layout.KALDI, read, kaldi_files, find_files, has_segments))
            elif not is_table(file) and find_sidecar_name(file, self._index):
                sidecars.append(file)
            elif texts := self._as_table(file) or self._as_id_lines(file):
                found.append(texts)
        if sidecars:
            found.append(self._as_sidecars(sidecars, other_texts=found))
        return found

    def _as_table(self, file: Path) -> _Texts | None:
        read = partial(read_table, file, self._index)
        if not self._may_be_table(file):
            return None
        try:
            usage = next(read(self._columns)).column_usage
        except SemdecError as error:
            self._table_errors[file] = error
            return None
        assert usage
        if not usage.has_media_column:
            self._has_text_problems |= is_table(file)
            return None
        solution = dict(usage.used).get("solution", "text")
        is_certain = self._columns.solution or is_text_column_name(solution) or file.name.lower().startswith("metadata")
        layout = _Layout.TABLE if is_certain else _Layout.UNNAMED_COLUMN
        return _Texts(file, layout, read, [file], partial(self._files_in_rows, read), "start" in dict(usage.used))

    def _may_be_table(self, file: Path) -> bool:
        """A .txt file is a table if it has a header, or if the user has named it and a column of files."""
        if not is_txt(file):
            return is_table(file) and not is_coco_without_captions(file)
        try:
            return bool(self._is_named and self._columns.media) or has_media_header(file)
        except SemdecError:  # it is not UTF-8
            return False

    def _as_id_lines(self, file: Path) -> _Texts | None:
        lines = self._read_ids(file)
        if not lines or not lines.has_texts or (is_table(file) and lines.may_have_header):
            return None
        self._table_errors.pop(file, None)
        return _Texts(file, _Layout.ID_LINES, lines.read, [file], lines.iter_files)

    def _as_sidecars(self, sidecars: list[Path], other_texts: list[_Texts]) -> _Texts:
        """Join the small text files to their recordings or pictures. Their like with no such file are counted."""
        folders_and_suffixes = {(file.parent, file.suffix) for file in sidecars}
        taken = {texts.path for texts in other_texts}
        text_files = [
            file
            for file in self._files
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

        return _Texts(self._folder, _Layout.SIDECARS, read, text_files, find_files)

    def _read_ids(self, file: Path) -> IdLines | None:
        if format_suffix(file) not in (".txt", ".csv", ".tsv", ".lst", ".list") and file.name != "text":
            return None
        try:
            return IdLines(file, self._index)
        except SemdecError:  # it is not UTF-8, which matters only if it starts with an id
            if not file.is_file():  # a broken link
                raise
            with file.open(encoding="ascii", errors="replace") as text:
                if self._index.has_name(re.split(r"[\s|]", text.read(_HEAD_CHARACTERS))[0]):
                    raise
            return None

    def _is_list_of_names(self, file: Path) -> bool:
        lines = self._read_ids(file)
        return bool(lines and (lines.has_only_ids or lines.has_splits))

    def _files_in_rows(self, read: Reader) -> Iterator[Path]:
        contents = (row.media.content for row in read(self._columns) if row.media)
        return (content for content in contents if isinstance(content, Path))

    # Choosing among them

    def _choose(self, candidates: list[_Texts]) -> list[_Texts]:
        """Leave out the texts that others repeat or replace, and raise if nothing decides between two."""
        splits_by_folder = defaultdict[Path, set[str | None]](set)
        for texts in candidates:
            splits_by_folder[texts.path.parent].add(infer_split(texts.path.name))
        chosen = [texts for texts in candidates if not _is_outside_the_splits(texts, splits_by_folder)]
        if len(chosen) == 1:
            return chosen
        all_files = set(map(os.path.abspath, self._index.files))
        covered_files: set[str] = set()
        for layout in _Layout:
            same_layout = [texts for texts in chosen if texts.layout == layout]
            is_complete = bool(covered_files) and covered_files >= all_files
            replaced = {texts for texts in same_layout if is_complete or not covered_files.isdisjoint(texts.files)}
            chosen = [texts for texts in chosen if texts not in replaced]
            covered_files = covered_files.union(*(texts.files for texts in same_layout if texts not in replaced))

        # If a table for no split has all the files of a held-out one, the latter only says which they are.
        unnamed = [texts for texts in chosen if not infer_split(texts.path.name)]
        unnamed_files = set().union(*(texts.files for texts in unnamed))
        chosen = [texts for texts in chosen if not (texts.is_held_out and set() < texts.files <= unnamed_files)]
        _check_no_file_has_two_texts([texts for texts in chosen if not texts.has_segments and not texts.is_held_out])
        return chosen

    def _check_unread_tables(self, candidates: list[_Texts]) -> None:
        """Raise the error of a table that cannot be read, unless it is plainly not needed for training."""
        read_names = {texts.path.name for texts in candidates}
        for file, error in self._table_errors.items():
            if self._is_named or file.name in read_names:
                raise error
            if infer_split(file.name) == "test":  # a competition's test table has no texts
                continue
            mentioned = self._mentioned_files(file)
            if mentioned and all(mentioned.isdisjoint(texts.files) for texts in candidates):
                raise error

    def _mentioned_files(self, table: Path) -> set[str]:
        """Return the recordings and pictures whose names are in the start of a file."""
        files = set()
        with suppress(SemdecError), open_text(table) as text:
            for word in re.findall(r'[^\s,;|"]+', text.read(_HEAD_CHARACTERS)):
                if media_kind(word) and (file := self._index.find(word, table.parent, None, str(table))):
                    files.add(os.path.abspath(file))
        return files

    def _report_unused(self, chosen: list[_Texts]) -> None:
        """Log the files that are left out. Refuse loose texts that cover too few files to be what the user meant."""
        used = {file for texts in chosen for file in texts.text_files}
        if unused := [file for file in self._files if file not in used and (is_table(file) or is_txt(file))]:
            log.info(f"Not taking texts from: {list_some(unused)}")
        if all(texts.layout not in (_Layout.ID_LINES, _Layout.SIDECARS) for texts in chosen):
            return
        covered_files = set().union(*(texts.files for texts in chosen))
        covered_stems = set(map(_path_without_tags, covered_files))
        files = [os.path.abspath(file) for file in self._index.files]
        without_text = [file for file in files if _path_without_tags(file) not in covered_stems]
        if covered_files and len(without_text) > len(covered_files):
            raise SemdecError(
                f"in {self._folder}, {pluralize(len(without_text), 'file')} such as {without_text[0]} would have no "
                f"text, and {len(covered_files):,} a text from files such as {chosen[0].text_files[0]}.",
                "If that is meant, name the files of texts, by a glob in quotes. Otherwise remove them.",
            )
        if without_text:
            log.info(f"Leaving out {pluralize(len(without_text), 'file')} with no text: {list_some(without_text, 3)}")
        if other_versions := len(files) - len(without_text) - len(covered_files & set(files)):
            log.info(f"Leaving out {pluralize(other_versions, 'file')} that repeat the stem of one with a text.")


def _path_without_tags(file: str) -> str:
    folder, name = os.path.split(file)
    *_, shortest_stem = stems(name)
    return os.path.join(folder, shortest_stem)


def _is_outside_the_splits(texts: _Texts, splits_by_folder: dict[Path, set[str | None]]) -> bool:
    """Return whether a file is named for no split, beside files for training and for a held-out split."""
    if texts.layout == _Layout.SIDECARS or infer_split(texts.path.name):
        return False
    sibling_splits = splits_by_folder[texts.path.parent]
    return "train" in sibling_splits and not sibling_splits.isdisjoint(HELD_OUT_SPLITS)


def _check_no_file_has_two_texts(chosen: list[_Texts]) -> None:
    owners: dict[str, _Texts] = {}
    for texts in chosen:
        for file in texts.files:
            owner = owners.setdefault(file, texts)
            if owner is not texts:
                raise SemdecError(
                    f"{owner.path} and {texts.path} both have a text for {file}.",
                    "Add any missing files. Or name the texts to read, and pass this folder as --root.",
                )
