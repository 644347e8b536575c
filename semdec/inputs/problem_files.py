"""This module reads the problems that `semdec generate --file` answers."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder
from semdec.inputs.folder_listing import list_files
from semdec.inputs.json_files import looks_like_json, read_json
from semdec.inputs.kaldi import is_kaldi_text
from semdec.inputs.line_files import FilePair, read_each_line
from semdec.inputs.matrix_files import is_matrix, read_vectors
from semdec.inputs.media import media_kind
from semdec.inputs.media_index import MediaIndex
from semdec.inputs.rows import Row
from semdec.inputs.split_lists import clip_of
from semdec.inputs.tables import is_table, is_tar, is_txt, read_table
from semdec.inputs.transcripts import file_media
from semdec.shards.samples import Text


def read_problems(data_source: str, columns: Columns) -> Iterator[Row]:
    """Yield the problems of a data source. No split is left out.

    This accepts more than a build does: a .npy matrix alone, a media file or a glob of them, and a file with any other
    suffix, which has JSON or a problem on each line. Only such a line may be blank. Any other empty problem raises.
    """
    path = Path(data_source)
    is_other_file = path.is_file() and not (is_table(path) or is_tar(path) or is_kaldi_text(path))
    if is_matrix(path) and not FilePair.parse(data_source):
        yield from read_vectors(path)
    elif media_rows := _read_folder(path, columns) if path.is_dir() else _read_media_glob(data_source):
        yield from require_problems(iter(media_rows), columns)
    elif is_other_file and not is_txt(path) and looks_like_json(path):
        yield from require_problems(read_json(path, columns), columns)
    elif is_other_file and not columns.features:
        yield from read_each_line(path)
    else:
        for data_input in InputFinder(columns).find(data_source):
            yield from require_problems(data_input.read(columns), replace(columns, has_matrix=data_input.has_matrix))


def require_problems(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Yield the rows, and raise at the first one that has no problem."""
    for row in rows:
        if not row.has_problem(columns):
            raise SemdecError(f"{row.location} has no problem.", "Give it one, or leave it out.")
        yield row


def _read_folder(folder: Path, columns: Columns) -> list[Row]:
    """Return the rows of a folder's tables, and then a row for each file that they do not name.

    Return [] if the folder has no recordings or pictures, or has a table of other problems.
    """
    files = list_files(folder)
    index = MediaIndex(folder, files)
    if not index.files:
        return []
    rows: dict[object, Row] = {}
    for table in filter(is_table, files):
        table_rows = read_table(table, index, columns)
        try:
            first_row = next(table_rows)
        except SemdecError:  # it has no column of files, so all of them are answered
            continue
        if not (first_row.column_usage and first_row.column_usage.has_media_column):
            return []
        for row in (first_row, *table_rows):
            rows.setdefault((row.media and clip_of(row.media)) or row.location, row)
    named_files = {clip[0] for clip in rows if isinstance(clip, tuple)}
    other_files = [file for file in index.files if os.path.abspath(file) not in named_files]
    return [*rows.values(), *(_file_row(file, folder) for file in other_files)]


def _read_media_glob(data_source: str) -> list[Row]:
    """Return a row for a recording or a picture, or for each one that a glob matches. Other data sources give []."""
    files = [data_source] if Path(data_source).exists() else sorted(glob.glob(data_source, recursive=True))
    return [_file_row(Path(file), Path()) for file in files if media_kind(file)]


def _file_row(file: Path, folder: Path) -> Row:
    return Row(Text("", "", ""), str(file), media=file_media(file, folder, str(file)))
