"""This module reads a WebDataset tar of recordings or pictures, whose samples are the members that share a stem.

A sample's columns are `file_name`, the keys of its `.json` member, and its other text members by suffix, such as `txt`.
"""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError, first_line
from semdec.inputs.cells import JSON_DECODER, MAX_TEXT_CHARACTERS
from semdec.inputs.columns import MEDIA_ROLES, Columns
from semdec.inputs.media import Media, media_kind
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.text_files import READ_ERRORS

_MEMBERS_TO_CHECK = 20
_TEXT_SUFFIXES = "txt", "text", "lab", "cls", "wrd"
_MAX_MEMBER_BYTES = 1 << 30


def starts_with_media(path: Path) -> bool:
    """Return whether a recording or a picture is among a tar's first members."""
    with _open_tar(path) as tar:
        return any(media_kind(member.name) for member in islice(tar, _MEMBERS_TO_CHECK))


def read_tar(path: Path, columns: Columns) -> Iterator[Row]:
    return read_rows(_read_records(path), columns, str(path))


def _read_records(path: Path) -> Iterator[Record]:
    with _open_tar(path) as tar:
        samples = defaultdict[str, dict[str, tarfile.TarInfo]](dict)
        for member in tar:
            folder, _, name = member.name.removeprefix("./").rpartition("/")
            stem, _, suffixes = name.partition(".")
            if member.isfile() and stem:
                key = f"{folder}/{stem}".lstrip("/")
                if samples[key].setdefault(suffixes.lower(), member) is not member:
                    raise SemdecError(f"{path} has two members called {member.name!r}.", "Give each its own name.")
        _check_is_whole(tar)
        for key, members in samples.items():
            location = f"{path}, sample {key[:200]!r}"
            yield location, _read_sample(tar, members, location)


def _read_sample(tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo], location: str) -> dict[str, Any]:
    def read(member: tarfile.TarInfo, max_bytes: int) -> bytes:
        if member.size > max_bytes:
            raise SemdecError(f"{location} has a member of {member.size:,} bytes.", f"The limit is {max_bytes:,}.")
        content = tar.extractfile(member)
        assert content
        return content.read()

    record: dict[str, Any] = {}
    media = None
    for suffixes, member in members.items():
        last_suffix = suffixes.rpartition(".")[2]
        if kind := media_kind(member.name):
            if media:
                raise SemdecError(f"{location} has two recordings or pictures, and a model reads one.", "Remove one.")
            media = Media(kind, read(member, _MAX_MEMBER_BYTES), member.name, location)
        elif last_suffix in (*_TEXT_SUFFIXES, "json"):
            try:
                text = read(member, 4 * MAX_TEXT_CHARACTERS).decode("utf-8-sig")
                value = JSON_DECODER.decode(text) if last_suffix == "json" else text
            except (ValueError, RecursionError) as error:
                raise SemdecError(
                    f"cannot read {member.name} in {location}: {first_line(error)}.", "Mend it."
                ) from None
            if isinstance(value, dict):
                record = {key: cell for key, cell in value.items() if key not in MEDIA_ROLES} | record
            else:
                record[suffixes.removeprefix("gt.")] = value
    return record | {"file_name": media}


def _check_is_whole(tar: tarfile.TarFile) -> None:
    """Raise unless the end-of-archive marker follows the last member. `tarfile` stops in silence without it."""
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short or damaged")


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as tar:
            yield tar
    except (tarfile.TarError, *READ_ERRORS) as error:
        cause = first_line(error).rstrip(":")
        raise SemdecError(f"cannot read {path}: {cause}.", "Check that the file is whole.") from error
