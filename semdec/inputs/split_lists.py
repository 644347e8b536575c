"""This module holds out the recordings and pictures that a file named for a held-out split lists.

Such a file is a list of names, as Speech Commands' `testing_list.txt`, or a table, as Common Voice's `test.tsv`.
A file with "split" in its name may instead give the split of each one.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.media import Media
from semdec.inputs.media_index import MediaIndex
from semdec.inputs.rows import Row
from semdec.inputs.sound import Segment
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split, is_split_name
from semdec.inputs.tables import format_suffix, is_table, is_txt, read_table
from semdec.inputs.text_files import iter_lines, open_text
from semdec.inputs.transcripts import IdLines, find_sidecar_name

_JSON_STRING = re.compile(r'"([^"\\\n]+)"')

Clip = tuple[str, Segment | None]
"""A file's absolute path, and the stretch of it that a row uses."""


def clip_of(media: Media) -> Clip | None:
    """Return what identifies a row's recording or picture without reading it, or None if it is no file."""
    return (os.path.abspath(media.content), media.segment) if isinstance(media.content, Path) else None


def may_list_splits(file: Path) -> bool:
    has_list_suffix = is_table(file) or is_txt(file) or file.suffix in (".lst", ".list", ".eval", ".val", ".test")
    return has_list_suffix and (infer_split(file.name) in HELD_OUT_SPLITS or "split" in file.name.lower())


class SplitLists:
    """`SplitLists` knows the split of each file that is listed as held out. It reads the lists on first use."""

    def __init__(self, list_candidates: Callable[[], list[Path]], index: MediaIndex, columns: Columns) -> None:
        """`list_candidates` returns files of any kind. Those that are not such lists are ignored."""
        self._list_candidates = list_candidates
        self._index = index
        self._columns = replace(columns, needs_solution=False, keep=None, group=None, solution=None, problem="")

    @cached_property
    def files(self) -> list[Path]:
        """The files whose names say that they may be such lists."""
        return [file for file in self._list_candidates() if may_list_splits(file)]

    def apply(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Give each listed row the split of its list, unless the row has a split of its own."""
        for row in rows:
            clip = clip_of(row.media) if row.media and not row.split and self._columns.split != "" else None
            if clip and (split := self._splits.get(clip) or self._splits.get((clip[0], None))):
                row = replace(row, split=split)
            yield row

    @cached_property
    def _splits(self) -> dict[Clip, str]:
        listed = [entry for file in self.files for entry in self._read_list(file)]
        # A file that several lists name goes to the most held-out of their splits.
        return {clip: split for wanted in HELD_OUT_SPLITS for clip, split in listed if split == wanted}

    def _read_list(self, file: Path) -> list[tuple[Clip, str | None]]:
        """Return each clip that a file names, with its split."""
        if not is_table(file) and find_sidecar_name(file, self._index):
            return []
        named_split = infer_split(file.name)
        is_held_out = named_split in HELD_OUT_SPLITS
        columns = self._columns if is_held_out else replace(self._columns, split=self._columns.split or "split")
        rows = read_table(file, self._index, columns)
        try:
            first_row = next(rows)
        except SemdecError:  # it has no header with the columns that are needed
            names = self._read_names(file)
            if is_held_out:
                return [((os.path.abspath(listed), None), named_split) for listed, _ in names]
            return [
                ((os.path.abspath(listed), None), infer_split(text)) for listed, text in names if is_split_name(text)
            ]
        clips_and_splits = ((clip_of(row.media), row.split) for row in (first_row, *rows) if row.media)
        return [(clip, named_split if is_held_out else split) for clip, split in clips_and_splits if clip]

    def _read_names(self, file: Path) -> list[tuple[Path, str]]:
        """Return the files that the lines of a file start with, each with the rest of its line.

        In JSON, any string may name a file. In a list such as `list.eval`, a name may have any suffix.
        """
        try:
            if format_suffix(file) == ".json":
                with open_text(file) as text:
                    names = _JSON_STRING.findall(text.read())
            elif is_split_name(file.suffix[1:]):
                names = [os.path.splitext(line.strip())[0] for line in iter_lines(file)]
            else:
                lines = IdLines(file, self._index)
                names = None
        except SemdecError:  # it is not text
            return []
        if names is None:
            return list(lines.iter_files_and_texts())
        files = (self._index.find(name, file.parent, None, str(file)) for name in names if self._index.has_name(name))
        return [(listed, "") for listed in files if listed]
