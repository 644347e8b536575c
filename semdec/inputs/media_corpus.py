"""This module chooses the texts of a folder of recordings or pictures.

The texts come from tables, or else from Kaldi's files, or else from lines of `ID TEXT`, or else from one small file for
each recording or picture. The folders' names are the texts only where no file could hold any.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from semdec.errors import SemdecError, pluralize
from semdec.inputs.columns import Columns
from semdec.inputs.input import Input, files_version
from semdec.inputs.label_folders import no_labels_error, read_label_folders, select_labelled_files
from semdec.inputs.media import media_kind
from semdec.inputs.media_index import MediaIndex, stems
from semdec.inputs.rows import Row
from semdec.inputs.split_lists import SplitLists
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split
from semdec.inputs.tables import is_table, is_txt
from semdec.inputs.text_files import open_text
from semdec.inputs.text_sources import Layout, TextSource, TextSourceFinder
from semdec.terminal import list_some

log = logging.getLogger("semdec")

# The names of files that hold no texts to learn: notes, code and archives, and the texts that a corpus sets aside.
_NOT_TEXTS = re.compile(
    r"(readme|licen[cs]e|copying|citation|classes|invalidated|(sample_?)?submission)(\.\w+)*|.*\.lemma\..*"
    r"|thumbs\.db|desktop\.ini|icon\r|.*:zone\.identifier"
    r"|.*\.(md|pdf|py|ipynb|sh|zip|7z|rar|tar|tgz|tar\.\w+)",
    re.IGNORECASE,
)
_HEAD_CHARACTERS = 1 << 16


class MediaCorpus:
    """A `MediaCorpus` is the files of one data source, among which the texts of recordings or pictures may be."""

    def __init__(self, folder: Path, files: list[Path], index: MediaIndex, columns: Columns, is_named: bool) -> None:
        """`is_named` says that the user has named these very files, and not just their `folder`."""
        self._folder = folder
        self._index = index
        self._columns = columns
        self._is_named = is_named
        self._files = [file for file in files if not media_kind(file.name)]
        if not is_named:
            self._files = [file for file in self._files if not _NOT_TEXTS.fullmatch(file.name)]
        self._finder = TextSourceFinder(folder, index, columns, is_named)
        self._all_tables = list(filter(is_table, files))

    def find_inputs(self, split_lists: SplitLists) -> list[Input]:
        """Return an input for each file of texts. Return [] if there is none, or if some table has text problems."""
        candidates = self._finder.find(self._files)
        if self._columns.solution == "label":  # only a table can have that column, unless the folders are the labels
            candidates = [texts for texts in candidates if texts.layout == Layout.TABLE]
        if self._finder.has_text_problems or not candidates:
            return []
        chosen = candidates if self._is_named else self._choose(candidates)
        self._check_unread_tables(candidates)
        if not self._is_named:
            self._report_unused(chosen)
        return [self._to_input(texts, split_lists) for texts in chosen]

    @property
    def tables(self) -> list[Path]:
        """The tables that may hold texts, or [] if all are just lists, such as those of the test files."""
        if self._finder.has_text_problems:
            return self._all_tables
        tables = list(filter(is_table, self._files))
        return [] if all(map(self._finder.is_list_of_names, tables)) else tables

    def labels_input(self, split_lists: SplitLists) -> Input:
        """Return the files with their folders' names as texts, or raise if some file could hold other texts."""
        unread_files = [file for file in self._files if not self._finder.is_list_of_names(file)]
        if unread_files and not self._columns.solution:
            raise no_labels_error(
                self._folder,
                f"{unread_files[0]} could hold some, so the folders' names are not taken for labels",
                "If they are labels, pass --columns.solution label.",
            )
        root = self._index.root
        files = select_labelled_files(self._index.files, root)
        texts = TextSource(root, Layout.SIDECARS, partial(read_label_folders, files, root), files, files.__iter__)
        return self._to_input(texts, split_lists)

    def _to_input(self, texts: TextSource, split_lists: SplitLists) -> Input:
        is_named_for_split = texts.path.is_file() and infer_split(texts.path.name)

        def read(columns: Columns) -> Iterator[Row]:
            return texts.read(columns) if is_named_for_split else split_lists.apply(texts.read(columns))

        def version() -> object:
            return files_version([*texts.text_files, *split_lists.files])

        return Input(str(texts.path), read, version, texts.path, self._folder)

    def _choose(self, candidates: list[TextSource]) -> list[TextSource]:
        """Leave out the texts that others repeat or replace, and raise if nothing decides between two."""
        splits_by_folder = defaultdict[Path, set[str | None]](set)
        for texts in candidates:
            splits_by_folder[texts.path.parent].add(infer_split(texts.path.name))
        chosen = [texts for texts in candidates if not _is_outside_the_splits(texts, splits_by_folder)]
        if len(chosen) == 1:
            return chosen
        all_files = set(map(os.path.abspath, self._index.files))
        covered_files: set[str] = set()
        for layout in Layout:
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

    def _check_unread_tables(self, candidates: list[TextSource]) -> None:
        """Raise the error of a table that cannot be read, unless it is plainly not needed for training."""
        read_names = {texts.path.name for texts in candidates}
        for file, error in self._finder.table_errors.items():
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

    def _report_unused(self, chosen: list[TextSource]) -> None:
        """Log the files that are left out. Refuse loose texts that cover too few files to be what the user meant."""
        used = {file for texts in chosen for file in texts.text_files}
        if unused := [file for file in self._files if file not in used and (is_table(file) or is_txt(file))]:
            log.info(f"Not taking texts from: {list_some(unused)}")
        if all(texts.layout not in (Layout.ID_LINES, Layout.SIDECARS) for texts in chosen):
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


def _is_outside_the_splits(texts: TextSource, splits_by_folder: dict[Path, set[str | None]]) -> bool:
    """Return whether a file is named for no split, beside files for training and for a held-out split."""
    if texts.layout == Layout.SIDECARS or infer_split(texts.path.name):
        return False
    sibling_splits = splits_by_folder[texts.path.parent]
    return "train" in sibling_splits and not sibling_splits.isdisjoint(HELD_OUT_SPLITS)


def _check_no_file_has_two_texts(chosen: list[TextSource]) -> None:
    owners: dict[str, TextSource] = {}
    for texts in chosen:
        for file in texts.files:
            owner = owners.setdefault(file, texts)
            if owner is not texts:
                raise SemdecError(
                    f"{owner.path} and {texts.path} both have a text for {file}.",
                    "Add any missing files. Or name the texts to read, and pass this folder as --root.",
                )
