"""This module holds out the recordings and pictures that a file named for a held-out split lists.

Such a file is a list of names, as Speech Commands' `testing_list.txt`, or a table, as Common Voice's `test.tsv`.
"""

import os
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
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split
from semdec.inputs.tables import is_table, is_txt, read_table
from semdec.inputs.transcripts import IdLines, find_sidecar_name

Clip = tuple[str, Segment | None]
"""A file's absolute path, and the stretch of it that a row uses."""


def clip_of(media: Media) -> Clip | None:
    """Return what identifies a row's recording or picture without reading it, or None if it is no file."""
    return (os.path.abspath(media.content), media.segment) if isinstance(media.content, Path) else None


class SplitLists:
    """`SplitLists` knows the split of each file that is listed as held out. It reads the lists on first use."""

    def __init__(self, list_candidates: Callable[[], list[Path]], index: MediaIndex, columns: Columns) -> None:
        """`list_candidates` returns files of any kind. Those that are not such lists are ignored."""
        self._list_candidates = list_candidates
        self._index = index
        self._columns = replace(columns, needs_solution=False, keep=None, group=None, solution=None, problem="")

    @cached_property
    def files(self) -> list[Path]:
        """The files that are named for a held-out split."""
        candidates = (file for file in self._list_candidates() if infer_split(file.name) in HELD_OUT_SPLITS)
        return [file for file in candidates if is_table(file) or is_txt(file) or file.suffix in (".lst", ".list")]

    def apply(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Give each listed row the split of its list, unless the row has a split of its own."""
        for row in rows:
            clip = clip_of(row.media) if row.media and not row.split and self._columns.split != "" else None
            if clip and (split := self._splits.get(clip) or self._splits.get((clip[0], None))):
                row = replace(row, split=split)
            yield row

    @cached_property
    def _splits(self) -> dict[Clip, str]:
        splits: dict[Clip, str] = {}
        for split in HELD_OUT_SPLITS:  # "test" comes last, so it wins
            for file in self.files:
                if infer_split(file.name) == split:
                    splits |= dict.fromkeys(self._read_list(file), split)
        return splits

    def _read_list(self, file: Path) -> list[Clip]:
        if not is_table(file) and find_sidecar_name(file, self._index):
            return []
        rows = read_table(file, self._index, self._columns)
        try:
            first_row = next(rows)
        except SemdecError:  # it has no header with a column of files
            return self._read_ids(file)
        media = [row.media for row in (first_row, *rows) if row.media]
        return [clip for clip in map(clip_of, media) if clip]

    def _read_ids(self, file: Path) -> list[Clip]:
        try:
            lines = IdLines(file, self._index)
        except SemdecError:  # it is not text
            return []
        return [(os.path.abspath(listed), None) for listed in lines.iter_files()] if lines.names_files else []
