"""This module reads a Kaldi data folder: `text` and `wav.scp`, and `segments` and `utt2spk` if it has them.

The folder is read as a table with the columns `id`, `audio` and `text`, and `speaker`, `start` and `end` from those.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.media import Media
from semdec.inputs.media_index import FileClaims, MediaIndex
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import iter_lines
from semdec.shards.samples import Text

FILE_NAMES = "text", "wav.scp", "segments", "utt2spk"


def is_kaldi_text(file: Path) -> bool:
    """Return whether a file is the `text` of a Kaldi data folder."""
    return file.name == "text" and file.with_name("wav.scp").is_file()


def is_share_of_a_job(text_file: Path) -> bool:
    """Return whether a `text` repeats a part of another, as `train/split8/1/text` does for one of eight jobs."""
    return is_kaldi_text(text_file.parent.parent.parent / "text") and text_file.parent.name.isdecimal()


def read_kaldi(text_file: Path, index: MediaIndex, columns: Columns) -> Iterator[Row]:
    """Yield a row for each line of `text`. One with no recording gives an empty row, so that a build counts it."""
    recordings = _read_map(text_file.with_name("wav.scp"))
    segments = _read_map(text_file.with_name("segments"))
    speakers = _read_map(text_file.with_name("utt2spk"))
    claims = FileClaims()
    without_file: list[Row] = []

    def iter_records() -> Iterator[Record]:
        for location, utterance, text in _iter_entries(text_file):
            record: dict[str, Any] = {"id": utterance, "text": text}
            if speakers:
                record["speaker"] = speakers[utterance][1] if utterance in speakers else ""
            recording = None if segments else utterance
            if utterance in segments:
                recording, record["start"], record["end"] = _parse_segment(*segments[utterance])
            if recording in recordings:
                record["audio"] = _find_recording(*recordings[recording], text_file.parent, index)
                claims.add(record["audio"].name, record["audio"].content, location)
                yield location, record
            else:
                without_file.append(Row(Text("", "", ""), location, counter_name="no_file"))

    yield from read_rows(iter_records(), columns, str(text_file))
    yield from without_file


def _iter_entries(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each line's location, its first word and the rest of it."""
    for number, line in enumerate(iter_lines(path), 1):
        if fields := line.split(maxsplit=1):
            yield f"{path}, line {number}", fields[0], "".join(fields[1:]).strip()


def _read_map(path: Path) -> dict[str, tuple[str, str]]:
    """Return the location and the value of each id in a file. A missing file has none."""
    entries: dict[str, tuple[str, str]] = {}
    for location, key, value in _iter_entries(path) if path.is_file() else ():
        if entries.setdefault(key, (location, value))[1] != value:
            raise SemdecError(f"{location} has the id {key[:80]!r} of an earlier line.", "Give each line its own id.")
    return entries


def _parse_segment(location: str, value: str) -> tuple[str, str, str]:
    """Return a segment's recording, start and end. Kaldi writes -1 for the end of the recording."""
    fields = value.split()
    if len(fields) != 3:
        raise SemdecError(f"{location} has {len(fields) + 1} fields.", "Give an id, a recording, a start and an end.")
    recording, start, end = fields
    return recording, start, "" if end.rstrip("0").rstrip(".") == "-1" else end


def _find_recording(location: str, name: str, folder: Path, index: MediaIndex) -> Media:
    """Return the file of an entry in `wav.scp`. Its path starts from the recipe's folder, which is above the data's."""
    if name.endswith("|"):
        raise SemdecError(
            f"{location} is a command, which is never run.", "Save its output as a file, and write that file's path."
        )
    starts = folder, index.root, *Path(os.path.abspath(folder)).parents
    file = next((start / name for start in starts if os.path.isfile(start / name)), None)
    file = file or index.find(name, folder, "audio", location) or folder / name
    return Media("audio", file, name, location)
