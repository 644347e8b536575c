"""This module defines `Media`, a recording or a picture that is decoded only on demand."""

import io
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from semdec.errors import SemdecError, first_line
from semdec.inputs import pictures, sound
from semdec.shards.manifest import MediaKind

_SUFFIXES: dict[MediaKind, set[str]] = {"audio": sound.SUFFIXES, "image": pictures.SUFFIXES}
_ACCEPTED_VALUES = {
    "audio": "a path, or a pair of samples and their rate",
    "image": "a path, a PIL image or an array of pixels",
}
_MAX_FILE_BYTES = 1 << 30
_HASH_CHUNK_BYTES = 1 << 20


def media_kind(file_name: str | Path) -> MediaKind | None:
    """Return "audio" or "image" according to a file's suffix, or None for any other suffix."""
    suffix = os.path.splitext(str(file_name).strip())[1].lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


@dataclass(frozen=True, eq=False)
class Media:
    """A `Media` refers to one recording or picture, which is either a file or a value in memory.

    Creating it reads no file, and it never caches decoded data, so it is cheap to hold many.
    """

    kind: MediaKind
    content: Any = field(repr=False)
    """A file's `Path`, a file's bytes, a `sound.Waveform`, a PIL image or an array of pixels."""
    name: str
    """The file's path as the user gave it, or "" if there is none. The file is opened by `content`, not by this."""
    location: str
    """The location of the row or argument that it came from, for error messages."""
    segment: sound.Segment | None = None
    """The stretch of the recording that the row uses, or None for all of it."""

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
        if isinstance(value, bytes):
            return Media(kind, value, name, location) if value else None
        if kind == "audio" and isinstance(value, tuple | list) and len(value) == 2 and np.isscalar(value[1]):
            samples, rate = value
            return Media(kind, sound.to_waveform(samples, rate, location), name="", location=location)
        if kind == "image" and pictures.is_image_or_array(value):
            return Media(kind, pictures.validate_in_memory(value, location), name="", location=location)
        description = "an array with no rate" if kind == "audio" and hasattr(value, "shape") else reprlib.repr(value)
        raise SemdecError(f"{location} is {description}.", f"Give {_ACCEPTED_VALUES[kind]}.")

    def __str__(self) -> str:
        if self.name and self.name not in self.location:
            return f"{self.location} ({self.name!r})"
        return self.location

    @cached_property
    def digest(self) -> int:
        """A 64-bit hash of the file's bytes or, if there is no file, of the waveform or the pixels."""
        with self._open() as content:
            if isinstance(content, sound.Waveform):
                return xxh3_64_intdigest(content.samples.tobytes(), seed=content.rate)
            if isinstance(content, io.BufferedIOBase):
                hasher = xxh3_64()
                while chunk := content.read(_HASH_CHUNK_BYTES):
                    hasher.update(chunk)
                return hasher.intdigest()
            picture = pictures.decode_picture(content)
            return xxh3_64_intdigest(picture.tobytes(), seed=picture.width)

    @cached_property
    def seconds(self) -> float:
        """The duration of a recording, or 0 for a picture.

        Both kinds are decoded to the end, so reading this property also raises if the file is damaged.
        """
        with self._open() as content:
            if self.kind == "audio":
                return sound.measure_seconds(content)
            pictures.check_decodes(content)
            return 0

    def decode(self, rate: int = 0) -> Any:
        """Decode a recording to a mono waveform at `rate` Hz, or a picture to an upright RGB PIL image."""
        with self._open() as content:
            if self.kind == "audio":
                return sound.decode_waveform(content, rate)
            return pictures.decode_picture(content)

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
        except Exception as error:  # every format's decoder has different exception types
            cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or first_line(error)
            formats = sound.FORMATS if self.kind == "audio" else pictures.FORMATS
            raise SemdecError(
                f"cannot read {self}: {cause.rstrip('.')}.", f"Save it again as one of {formats}, or leave it out."
            ) from error

    def _open_file(self, path: Path) -> BinaryIO:
        """Open a file for reading, or raise if it is missing or too large."""
        if not os.path.isfile(path):
            raise SemdecError(
                f"{self.location}: there is no file {str(path)[:200]!r}.",
                f"Give {_ACCEPTED_VALUES[self.kind]}. A path in a file starts from that file's folder.",
            )
        size = path.stat().st_size
        if size > _MAX_FILE_BYTES:
            raise SemdecError(f"{self} has {size / 2**30:,.1f} GiB.", "Give files of at most 1 GiB.")
        return path.open("rb")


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
