"""This module stops a build from dropping a part of a row's problem: its question, its times or its file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from semdec.errors import SemdecError
from semdec.inputs.column_detection import COMMON_NAMES, is_media_column_name
from semdec.inputs.columns import MEDIA_ROLES, ColumnChoices, Columns, existing_paths, normalize_name
from semdec.inputs.media_cells import WHOLE_FILES_REMEDY, holds_media

_QUESTION_NAMES = {"problem", *COMMON_NAMES["problem"]}
_TIME_NAME = re.compile(r"(start|begin|onset|offset)([\W_].*|time|sample|frame)?")

UnreadColumns = dict[str, Literal["file", "question", "time"]]
"""The columns that are not read, each with the part of a problem that its name suggests."""


def find_unread_columns(column_names: Iterable[str], choices: ColumnChoices, columns: Columns) -> UnreadColumns:
    """Return the columns that may hold a part of the problem, and that no flag reads, keeps or leaves out."""
    if columns.has_features:  # the features stand for the whole problem
        return {}
    column_names = list(column_names)
    read_names = {path[0] for choice in choices.values() for path in existing_paths(choice, column_names, "")}
    has_media = bool(choices.keys() & MEDIA_ROLES)
    leaves_out_files = "" in (columns.audio, columns.image)
    unread: UnreadColumns = {}
    for column in column_names:
        name = normalize_name(column)
        if column in read_names:
            continue
        if not has_media:
            if is_media_column_name(name, plural=True) and not leaves_out_files:
                unread[column] = "file"
        elif name in ("audio", "image"):
            if not columns.media and not leaves_out_files:
                unread[column] = "file"
        elif name in _QUESTION_NAMES and columns.problem != "":
            unread[column] = "question"
        elif _TIME_NAME.fullmatch(name) and columns.start is None and not choices.keys() & {"start", "image"}:
            unread[column] = "time"
    return unread


def check_nothing_is_dropped(record: Mapping[str, Any], unread: UnreadColumns, has_media: bool, location: str) -> None:
    """Raise if one of the unread columns holds a part of this record's problem."""
    for column, part in unread.items():
        value = record[column]
        if part == "file" and holds_media(value):
            if has_media:
                raise SemdecError(
                    f"{location} has a second recording or picture in {column!r}, and a model reads one.",
                    "Name the one to read with --columns.audio or --columns.image.",
                )
            raise _question_with_file_error(location, f"the file in {column!r}")
        is_filled = bool(value.strip()) if isinstance(value, str) else value is not None and value == value  # not NaN
        if part == "question" and is_filled:
            raise _question_with_file_error(location, f"the question in {column!r}")
        if part == "time" and is_filled:
            raise SemdecError(
                f"{location} has a time in {column!r}, which would be ignored.",
                f"Name the times, in seconds, with --columns.start and --columns.end. {WHOLE_FILES_REMEDY}",
            )


def _question_with_file_error(location: str, unread_part: str) -> SemdecError:
    return SemdecError(
        f"{location}: a picture or a recording with a question is not supported, and {unread_part} would be lost.",
        "To learn from the text alone, pass --columns.image '' or --columns.audio ''.\n"
        "To learn from the file alone, pass --columns.problem '' and name its column with one of those flags.",
    )
