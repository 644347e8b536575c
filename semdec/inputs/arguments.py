"""Rows from the arguments of a loaded model's methods: texts, paths, pictures, or recordings as arrays.

Each function takes one problem or several. An item may also be a `Row`, as `semdec generate` reads from a file.
"""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from semdec.errors import SemdecError, check_text
from semdec.inputs.cells import strip_keeping_indent
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.inputs.snapshots import iter_snapshots
from semdec.shards.manifest import NOUNS, MediaKind
from semdec.shards.samples import Text

Texts = str | Iterable[str]


def as_texts(texts: Texts, noun: str, strip: bool = True) -> list[str]:
    """Return one text or several as a list. Error messages call each of them by this `noun`."""
    checked = [_checked_text(text, f"{noun} {number}") for number, text in enumerate(_as_list(texts, noun), 1)]
    return [strip_keeping_indent(text) for text in checked] if strip else checked


def as_text_rows(problems: Any) -> list[Row]:
    rows = []
    for number, item in enumerate(_as_list(problems, "problem"), 1):
        row = item if isinstance(item, Row) else Row(Text(item, "", ""), f"problem {number}")
        if row.media:
            raise SemdecError(
                f"{row.media} is {NOUNS[row.media.kind]}, which this model does not read.", "Name another model."
            )
        text = strip_keeping_indent(_checked_text(row.text.problem, row.location))
        if not text:
            raise SemdecError(f"{row.location} is empty.", "Leave it out.")
        rows.append(row if text == row.text.problem else replace(row, text=Text(text, "", "")))
    return rows


def as_media_rows(problems: Any, kind: MediaKind) -> list[Row]:
    if hasattr(problems, "columns") or hasattr(problems, "column_names"):
        raise SemdecError(f"the problems are a {type(problems).__name__}.", "Give a list, or one column.")
    rows = []
    for number, item in enumerate([problems] if _is_one_file(problems) else iter_snapshots(problems, "problem"), 1):
        if isinstance(item, Row):
            location = item.location
            media = item.media or Media.from_value(item.text.problem, kind, item.folder, location)
        else:
            location = f"problem {number}"
            media = Media.from_value(item, kind, Path(), location)
        if not media:
            raise SemdecError(f"{location} is empty.", "Leave it out.")
        if media.kind != kind:
            raise SemdecError(f"{media} is {NOUNS[media.kind]}, and the model reads {NOUNS[kind]}.", "Leave it out.")
        rows.append(Row(Text("", "", ""), location, media=media))
    return rows


def _as_list(texts: Any, noun: str) -> list[Any]:
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")  # iterating over one gives its column names
    if is_table or not np.iterable(texts):
        raise SemdecError(
            f"the {noun}s are a {type(texts).__name__}.", "Give a text, or a list or one column of texts."
        )
    return [texts] if isinstance(texts, str) else list(texts)


def _checked_text(text: Any, location: str) -> str:
    if not isinstance(text, str):
        raise SemdecError(
            f"{location} is {reprlib.repr(text)}.", "Give a text, or leave it out. Features go to `decode`."
        )
    check_text(text, location)
    return text


def _is_one_file(value: Any) -> bool:
    """Return whether the value is a single recording or picture, and not a collection of them."""
    if isinstance(value, str | bytes | Mapping) or hasattr(value, "read") or not np.iterable(value):
        return True
    if isinstance(value, tuple | list):  # a recording may be a pair of samples and their rate
        return len(value) == 2 and isinstance(value[1], int | float | np.number)
    holds_objects_or_texts = getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U", "T")
    return not holds_objects_or_texts and 0 < getattr(value, "ndim", 0) < 4
