"""These functions read a record's recording or picture and its times, and refuse what a row would otherwise lose."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError
from semdec.inputs.cells import parse_nested, to_text
from semdec.inputs.media import Media, media_kind
from semdec.inputs.sound import Segment
from semdec.shards.manifest import MediaKind

WHOLE_FILES_REMEDY = "If the files are cut already, pass --columns.start ''."


def read_media_cell(value: Any, role: str, column: str, folder: Path, location: str) -> Media | None:
    """Return the recording or the picture in a cell of one of the `MEDIA_ROLES`, or None if the cell is empty."""
    if isinstance(value, Media):  # a reader has joined the text to its file already
        return value
    kind: MediaKind | None
    if role == "file_name":
        name = _file_name(value) if isinstance(value, Mapping | os.PathLike) else to_text(value, location)
        if not name:
            return None
        kind = media_kind(name)
        if kind is None:
            raise SemdecError(
                f"{location} names {name[:80]!r}, whose suffix is not that of a recording or a picture.",
                f"Pass --columns.audio {column} or --columns.image {column}. For text, pass --columns.problem.",
            )
        value = value if isinstance(value, Mapping) else name
    else:
        kind = "audio" if role == "audio" else "image"
    if type(value) is int:  # an id, which is a file's stem
        value = str(value)
    return Media.from_value(value, kind, folder, location)


def with_segment(media: Media, times: dict[str, Any], location: str) -> Media:
    """Return the stretch of a recording that the cells under "start", and "end" or "duration", describe."""
    start, end, duration = (_seconds(times.get(role), role, location) for role in ("start", "end", "duration"))
    if media.kind != "audio" or start is end is duration is None:
        return media
    start = start or 0.0
    if duration is not None:
        end = start + duration
    if start < 0 or (end is not None and end <= start):
        raise SemdecError(f"{location} starts at {start:g} and ends at {end} seconds.", "Mend its times.")
    return replace(media, segment=Segment(start, end))


def with_stated_seconds(media: Media, duration: Any) -> Media:
    """Return a whole recording with the duration that its row states, if that is a number."""
    try:
        return replace(media, stated_seconds=_seconds(duration, "duration", location=""))
    except SemdecError:
        return media


def holds_media(value: Any) -> bool:
    """Return whether a cell holds a recording or a picture, the path of one, or a list that starts with one."""
    value = parse_nested(value)
    if isinstance(value, Mapping):
        return any(value.get(key) is not None for key in ("bytes", "array")) or holds_media(_file_name(value))
    if isinstance(value, str | os.PathLike):
        return media_kind(os.fspath(value).partition("?")[0]) is not None
    if isinstance(value, list | tuple):
        return bool(value) and holds_media(value[0])
    return isinstance(value, bytes) or hasattr(value, "get_all_samples") or hasattr(value, "__array_interface__")


def _file_name(value: Any) -> str:
    if isinstance(value, Mapping):
        value = value.get("path") or value.get("url") or ""
    return str(value)


def _seconds(value: Any, role: str, location: str) -> float | None:
    text = to_text(value, location)
    if not text:
        return None
    try:
        seconds = float(text.replace(",", "."))  # some spreadsheets write a decimal comma
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise SemdecError(f"{location} has the {role} {text[:40]!r}.", f"Give it in seconds. {WHOLE_FILES_REMEDY}")
    return seconds
