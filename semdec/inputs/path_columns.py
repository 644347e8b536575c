"""This module refuses a column of paths that would be learned as if the paths were the texts."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.media import media_kind
from semdec.inputs.rows import Row

_ROWS_TO_CHECK = 100
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z]\w{1,7}")


def refuse_paths_as_text(rows: Iterator[Row], folders: list[Path]) -> Iterator[Row]:
    """Yield the rows, unless all of the first problems or solutions are paths. These may start from any `folders`."""
    first_rows = list(islice(rows, _ROWS_TO_CHECK))
    text_rows = [row for row in first_rows if row.text.problem and not row.non_text_problem]
    if text_rows and all(_is_path(row.text.problem, folders) for row in text_rows):
        row = text_rows[0]
        raise SemdecError(
            f"{row.location}: the problems are a column of paths, such as {row.text.problem[:80]!r}.",
            "For recordings or pictures, name that column of a table with --columns.audio or --columns.image.\n"
            "For text, put the texts themselves in the table.",
        )
    solved_rows = [row for row in first_rows if row.text.solution]
    if solved_rows and all(_is_path(row.text.solution, folders) for row in solved_rows):
        row = solved_rows[0]
        raise SemdecError(
            f"{row.location}: the solutions are a column of paths, such as {row.text.solution[:80]!r}.",
            "Put the texts themselves in the table. Or, if each text's file has the stem of its recording or picture, "
            "name their folder.",
        )
    yield from chain(first_rows, rows)


def _is_path(text: str, folders: list[Path]) -> bool:
    """Return whether a text is the path of a file that exists, or one word with a recording's or a picture's suffix."""
    if not _FILE_NAME.fullmatch(text):
        return False
    if media_kind(text) and " " not in text:
        return True
    return any(os.path.isfile(folder / text.replace("\\", "/")) for folder in folders)
