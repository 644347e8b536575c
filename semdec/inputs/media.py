"""This module defines `Media`, a recording or a picture that is decoded only on demand."""

import io
import json
import os
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from semdec.errors import SemdecError, first_line
from semdec.inputs import pictures, sound
from semdec.inputs.waveforms import ScaleError, Waveform, resample, to_waveform
from semdec.shards.manifest import MediaKind

Result = TypeVar("Result")

_SUFFIXES: dict[MediaKind, set[str]] = {"audio": sound.SUFFIXES, "image": pictures.SUFFIXES}
_ACCEPTED_VALUES = {
    "audio": "a path, or a pair of samples and their rate",
    "image": "a path, a PIL image or an array of pixels",
}
_MAX_FILE_BYTES = 1 << 30
_STATED_SECONDS_TOLERANCE = 1  # a duration may be rounded down to whole seconds
_HASH_CHUNK_BYTES = 1 << 20
_REMEMBERED_RESULTS = 1 << 17


def media_kind(file_name: str | Path) -> MediaKind | None:
    """Return "audio" or "image" according to a file's suffix, or None for any other suffix."""
    suffix = os.path.splitext(str(file_name).strip())[1].lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


@dataclass(frozen=True, eq=False)
class Media:
    """A `Media` refers to one recording or picture, which is either a file or a value in memory.

    Creating it from a path reads no file, and it never caches decoded data, so it is cheap to hold many.
    """

    kind: MediaKind
    content: Any = field(repr=False)
    """A file's `Path`, a file's bytes, a `Waveform`, a PIL image or an array of pixels."""
    name: str
    """The file's path as the user gave it, or "" if there is none. The file is opened by `content`, not by this."""
    location: str
    """The location of the row or argument that it came from, for error messages."""
    segment: sound.Segment | None = None
    """The stretch of the recording that the row uses, or None for all of it."""
    stated_seconds: float | None = None
    """The duration that a row with no start gives. A recording that is much longer has more sound than its text."""

    @staticmethod
    def from_value(value: Any, kind: MediaKind, folder: Path, location: str) -> "Media | None":
        """Create a `Media` from a cell or an argument, or return None if the value is empty.

        A relative path starts from `folder`.
        """
        value, name = _unwrap_datasets_cell(value)
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return None
        if isinstance(value, str | os.PathLike):
            name = os.fspath(value).strip()
            return Media(kind, folder / os.path.expanduser(name), name, location) if name else None
        if hasattr(value, "read"):
            path = getattr(value, "name", "")
            return Media(kind, _read_open_file(value, location), path if isinstance(path, str) else "", location)
        if isinstance(value, bytes):
            return Media(kind, value, name, location) if value else None
        if kind == "audio" and isinstance(value, tuple | list) and len(value) == 2 and np.isscalar(value[1]):
            samples, rate = value
            return Media(kind, to_waveform(samples, rate, location), name="", location=location)
        if kind == "image" and pictures.is_image_or_array(value):
            return Media(kind, pictures.validate_in_memory(value, location), name="", location=location)
        description = "an array with no rate" if kind == "audio" and hasattr(value, "shape") else reprlib.repr(value)
        raise SemdecError(f"{location} is {description}.", f"Give {_ACCEPTED_VALUES[kind]}.")

    def __str__(self) -> str:
        if self.label and self.label not in self.location:
            return f"{self.location} ({self.label!r})"
        return self.location

    @property
    def label(self) -> str:
        """The file's name, followed by the times if this is a segment."""
        return f"{self.name} [{self.segment}]".lstrip() if self.segment else self.name

    @cached_property
    def digest(self) -> int:
        """A 64-bit hash of the file's bytes or, if there is no file, of the waveform or the pixels.

        A segment's hash also covers its times, to the microsecond.
        """
        if not self.segment:
            return self._content_digest
        microseconds = [None if time is None else round(time * 1e6) for time in self.segment]
        return xxh3_64_intdigest(json.dumps(microseconds).encode(), seed=self._content_digest)

    @property
    def seconds(self) -> float:
        """The duration of a recording or of its segment, or 0 for a picture.

        The file is read to its end, so this also raises if it is missing, of no known format or cut short. A recording
        is not decoded for that, so damage inside its packets may come to light only in `decode`.
        """
        if self.kind == "image":
            _once(("picture", self._content_digest), partial(self._read, pictures.check_decodes))
            return 0
        seconds = self._measure_seconds()
        if seconds > sound.MAX_SECONDS:
            raise SemdecError(
                f"{self} lasts over {sound.MAX_SECONDS // 60} minutes.",
                "Cut it at its pauses, or give a table with a row for each stretch, and its start and end in seconds.",
            )
        return seconds

    @cached_property
    def unlimited_seconds(self) -> float:
        """The duration of a recording or of its segment, however long. Only a `stretch` of it may fit in memory."""
        is_large = isinstance(self.content, Path) and os.path.isfile(self.content) and _is_too_large(self.content)
        return (replace(self, segment=self.segment or sound.Segment(0, None)) if is_large else self)._measure_seconds()

    def stretch(self, start: float, end: float) -> "Media":
        """Return the part of this recording or segment between two times, in seconds from its own beginning."""
        offset = self.segment.start if self.segment else 0
        part = replace(self, segment=sound.Segment(offset + start, offset + end))
        if not isinstance(self.content, Path):  # or each part would hash the whole recording again
            vars(part)["_content_digest"] = self._content_digest
        return part

    def _measure_seconds(self) -> float:
        if isinstance(self.content, Waveform):
            seconds = len(self.content.samples) / self.content.rate
        elif self.segment:
            seconds = self._seek_table().seconds
        else:
            seconds = _once(("seconds", self._content_digest), partial(self._read, sound.measure_seconds))
        if self.segment:
            return self._segment_seconds(self.segment, seconds)
        if self.stated_seconds and seconds > self.stated_seconds + _STATED_SECONDS_TOLERANCE:
            raise SemdecError(
                f"{self} lasts {seconds:.4g} seconds, and its row has the duration {self.stated_seconds:g}.",
                "To use just its beginning, give the row an offset of 0. To use all of it, pass --columns.start ''.",
            )
        return seconds

    def decode(self, rate: int = 0) -> Any:
        """Decode a recording or its segment to a mono waveform at `rate` Hz, or a picture to an upright RGB image."""
        if self.kind == "image":
            return self._read(pictures.decode_picture)
        _ = self.seconds  # this refuses a segment that lies outside its recording, and one that would fill the memory
        with self._open() as content:
            if isinstance(content, Waveform):
                return resample(sound.cut_waveform(content, self.segment) if self.segment else content, rate)
            if self.segment:
                return sound.decode_segment(content, self.segment, self._seek_table(), rate)
            return sound.decode_file(content, rate)

    @cached_property
    def _content_digest(self) -> int:
        if not self.segment or not isinstance(self.content, Path):
            return self._read(_hash_content)
        # A recording may have thousands of segments, so it is hashed again only if it has been written to.
        with self._open() as file:
            status = os.fstat(file.fileno())
            key = "digest", self.content, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            return _once(key, partial(_hash_content, file))

    def _seek_table(self) -> sound.SeekTable:
        return _once(("seek table", self._content_digest), partial(self._read, sound.build_seek_table))

    def _segment_seconds(self, segment: sound.Segment, recording_seconds: float) -> float:
        end = recording_seconds if segment.end is None else segment.end
        if segment.start >= recording_seconds or end > recording_seconds + sound.TOLERANCE_SECONDS:
            raise SemdecError(
                f"{self} goes past the end of its recording, which lasts {recording_seconds:.10g} seconds.",
                "Give its times in seconds from the beginning of that file. "
                "If the files are cut already, pass --columns.start ''.",
            )
        return round(min(end, recording_seconds) - segment.start, 6)

    def _read(self, reader: Callable[[Any], Result]) -> Result:
        with self._open() as content:
            return reader(content)

    @cached_property
    def size(self) -> tuple[int, int]:
        """A picture's width and height in pixels."""
        return self._read(pictures.upright_size)

    @property
    def aspect_ratio(self) -> float:
        """A picture's width divided by its height."""
        width, height = self.size
        return width / height

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """Yield the content, as a binary file object if it is a path or bytes.

        A decoder's exception inside the `with` block becomes a `SemdecError` that names the row.
        """
        try:
            if isinstance(self.content, Path):
                with self._open_file(self.content) as file:
                    yield file
            elif isinstance(self.content, bytes):
                yield io.BytesIO(self.content)
            else:
                yield self.content
        except ImportError as error:
            raise SemdecError(
                f"reading {self} needs the package {error.name}.",
                f"Install semdec's extra [{self.kind}]: `pip install '.[{self.kind}]'` in its checkout.",
            ) from error
        except (SemdecError, MemoryError):
            raise
        except ScaleError as error:
            raise SemdecError(f"cannot read {self}: {error}.", error.remedy) from error
        except Exception as error:  # every format's decoder has different exception types
            cause = getattr(error, "strerror", None) or first_line(error)
            formats = sound.FORMATS if self.kind == "audio" else pictures.FORMATS
            raise SemdecError(
                f"cannot read {self}: {cause.rstrip('.')}.", f"Save it again as one of {formats}, or leave it out."
            ) from error

    def _open_file(self, path: Path) -> BinaryIO:
        """Open a file for reading, or raise if it is missing, or too large and not cut into segments."""
        if not os.path.isfile(path):
            raise SemdecError(
                f"{self.location}: there is no file {str(path)[:200]!r}.",
                f"Give {_ACCEPTED_VALUES[self.kind]}. A path in a file starts from that file's folder.\n"
                "If the files are in another folder, pass it to a build as --root.",
            )
        if _is_too_large(path) and not self.segment:
            raise SemdecError(f"{self} has {path.stat().st_size / 2**30:,.1f} GiB.", "Give files of at most 1 GiB.")
        return path.open("rb")


class _Slot:
    """A `_Slot` holds the result of one computation. Its lock makes other threads wait, instead of repeating it."""

    __slots__ = "is_filled", "lock", "result"

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_filled = False
        self.result: Any = None


@lru_cache(_REMEMBERED_RESULTS)
def _slot(key: Hashable) -> _Slot:
    return _Slot()


def _once(key: Hashable, compute: Callable[[], Result]) -> Result:
    """Return what was computed for this key before, or else compute it. So the rows of one file share its checks."""
    slot = _slot(key)
    with slot.lock:
        if not slot.is_filled:
            slot.result = compute()
            slot.is_filled = True
        return slot.result


def _is_too_large(path: Path) -> bool:
    """Return whether a file is too large to be decoded whole."""
    return path.stat().st_size > _MAX_FILE_BYTES


def _hash_content(content: Any) -> int:
    if isinstance(content, Waveform):
        return xxh3_64_intdigest(content.samples.tobytes(), seed=content.rate)
    if isinstance(content, io.BufferedIOBase):
        hasher = xxh3_64()
        while chunk := content.read(_HASH_CHUNK_BYTES):
            hasher.update(chunk)
        return hasher.intdigest()
    picture = pictures.decode_picture(content)
    return xxh3_64_intdigest(picture.tobytes(), seed=picture.width)


def _read_open_file(file: Any, location: str) -> bytes:
    """Return all the bytes of a caller's file object. It keeps its position, because a build reads each row twice."""
    remedy = "Give a path, bytes, or a file that is open in binary mode."
    try:
        position = file.tell() if file.seekable() else None
        if position is not None:
            file.seek(0)
        content = file.read()
        if position is not None:
            file.seek(position)
    except (AttributeError, OSError, ValueError) as error:
        raise SemdecError(f"cannot read {location}: {first_line(error)}.", remedy) from error
    if not isinstance(content, bytes):
        raise SemdecError(f"{location} is a file of text.", remedy)
    return content


def _unwrap_datasets_cell(value: Any) -> tuple[Any, str]:
    """Return the content and the file name of a `datasets` Audio or Image cell. Any other value gets no name."""
    if isinstance(value, Mapping) and "array" in value:  # a decoded Audio cell
        return (value["array"], value.get("sampling_rate")), ""
    if hasattr(value, "get_all_samples"):  # an Audio cell that torchcodec decodes
        audio = value.get_all_samples()
        return (audio.data, audio.sample_rate), ""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():  # a cell as Arrow stores it
        return value.get("bytes") or value.get("path"), str(value.get("path") or "")
    return value, ""
