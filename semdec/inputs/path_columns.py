"""This module refuses a column of paths that would be learned as if the paths were the texts."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.media import media_kind
from semdec.inputs.rows import Row

_ROWS_TO_CHECK = 100
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z]\w{1,7}")


def refuse_paths_as_text(rows: Iterator[Row], folders: list[Path]) -> Iterator[Row]:
    """Yield the rows, unless most of the first problems or solutions are paths. These may start from any `folders`."""
    first_rows = list(islice(rows, _ROWS_TO_CHECK))
    if row := _find_path_column(first_rows, lambda row: "" if row.non_text_problem else row.text.problem, folders):
        raise SemdecError(
            f"{row.location}: the problems are a column of paths, such as {row.text.problem[:80]!r}.",
            "For recordings or pictures, name that column of a table with --columns.audio or --columns.image.\n"
            "For text, put the texts themselves in the table.",
        )
    if row := _find_path_column(first_rows, lambda row: row.text.solution, folders):
        raise SemdecError(
            f"{row.location}: the solutions are a column of paths, such as {row.text.solution[:80]!r}.",
            "Put the texts themselves in the table. Or, if each text's file has the stem of its recording or picture, "
            "name their folder.",
        )
    yield from chain(first_rows, rows)


def _find_path_column(rows: list[Row], text_of: Callable[[Row], str], folders: list[Path]) -> Row | None:
    """Return a row whose text is a path, if that holds for most of the rows that have a text."""
    rows_with_text = list(filter(text_of, rows))
    rows_with_path = [row for row in rows_with_text if _is_path(text_of(row), folders)]
    return rows_with_path[0] if 2 * len(rows_with_path) > len(rows_with_text) else None


def _is_path(text: str, folders: list[Path]) -> bool:
    """Return whether a text is the path of a file that exists, or one word with a recording's or a picture's suffix."""
    if not _FILE_NAME.fullmatch(text):
        return False
    if media_kind(text) and " " not in text:
        return True
    return any(os.path.isfile(folder / text.replace("\\", "/")) for folder in folders)
