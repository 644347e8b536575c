"""A recording or a picture: from a cell or an argument to its identity, and to what a processor takes."""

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

from semdec.errors import SemdecError, summary
from semdec.inputs import pictures, sound
from semdec.shards.manifest import MediaKind

_SUFFIXES: dict[MediaKind, set[str]] = {"audio": sound.SUFFIXES, "image": pictures.SUFFIXES}
_FORMS = {"audio": "a path, or a pair of samples and their rate", "image": "a path, a PIL image or an array of pixels"}
_MOST_BYTES = 1 << 30


def kind_of(name: object) -> MediaKind | None:
    """By a file's suffix."""
    suffix = os.path.splitext(str(name).strip())[1].lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


@dataclass(frozen=True, eq=False)
class Media:
    """Making one reads nothing, and it keeps nothing that it has decoded."""

    kind: MediaKind
    content: Any = field(repr=False)
    """A file's path or bytes, a PIL image, or a pair of samples and their rate."""
    name: str
    """Its path as the user gave it, if it has one. That is only shown."""
    where: str

    @staticmethod
    def of(value: Any, kind: MediaKind, folder: Path, where: str) -> "Media | None":
        """None for an empty cell. A path starts from this folder."""
        name = ""
        if isinstance(value, Mapping) and "array" in value:  # as `datasets` decodes a cell
            value = value["array"], value.get("sampling_rate")
        elif hasattr(value, "get_all_samples"):  # and as it does through torchcodec
            value = (decoded := value.get_all_samples()).data, decoded.sample_rate
        elif isinstance(value, Mapping) and {"bytes", "path"} & value.keys():  # and as it stores one
            value, name = value.get("bytes") or value.get("path"), str(value.get("path") or "")
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return None
        if isinstance(value, str | os.PathLike):
            name = os.fspath(value).strip()
            return Media(kind, folder / os.path.expanduser(name), name, where) if name else None
        if isinstance(value, bytes):
            return Media(kind, value, name, where) if value else None
        if kind == "audio" and isinstance(value, tuple | list) and len(value) == 2 and np.isscalar(value[1]):
            return Media(kind, sound.from_array(value[0], value[1], where), "", where)
        if kind == "image" and hasattr(value, "__array_interface__" if hasattr(value, "mode") else "__array__"):
            return Media(kind, pictures.from_object(value, where), "", where)
        shown = "an array with no rate" if kind == "audio" and hasattr(value, "shape") else reprlib.repr(value)
        raise SemdecError(f"{where} is {shown}.", f"Give {_FORMS[kind]}.")

    def __str__(self) -> str:
        return f"{self.where} ({self.name!r})" if self.name and self.name not in self.where else self.where

    @cached_property
    def digest(self) -> int:
        """Of its file's bytes. What has no file has that of its samples or its pixels."""
        with self._opened() as content:
            if isinstance(content, tuple):
                return xxh3_64_intdigest(content[0].tobytes(), seed=content[1])
            if not isinstance(content, io.BufferedIOBase):
                return xxh3_64_intdigest((picture := pictures.read(content)).tobytes(), seed=picture.width)
            digest = xxh3_64()
            while chunk := content.read(1 << 20):
                digest.update(chunk)
            return digest.intdigest()

    @cached_property
    def seconds(self) -> float:
        """0 for a picture. Either is decoded to its end, so this also finds one that is damaged."""
        with self._opened() as content:
            if self.kind == "audio":
                return sound.seconds_of(content)
            pictures.check(content)
            return 0

    def decoded(self, rate: int) -> Any:
        """One channel of samples at this rate, or an upright RGB picture."""
        with self._opened() as content:
            return sound.read(content, rate) if self.kind == "audio" else pictures.read(content)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Its content, as an open file if it is one. A failure inside the block is explained with its row."""
        try:
            if isinstance(self.content, Path):
                with self._file(self.content) as file:
                    yield file
            else:
                yield io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content
        except ImportError as error:
            raise SemdecError(
                f"reading {self} needs the package {error.name}.",
                f"Install semdec's extra [{self.kind}]: `pip install '.[{self.kind}]'` in its checkout.",
            ) from error
        except (SemdecError, MemoryError):
            raise
        except Exception as error:  # each format's decoder raises its own
            cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or summary(error)
            formats = sound.FORMATS if self.kind == "audio" else pictures.FORMATS
            raise SemdecError(
                f"cannot read {self}: {cause.rstrip('.')}.", f"Save it again as one of {formats}, or leave it out."
            ) from error

    def _file(self, path: Path) -> BinaryIO:
        if not os.path.isfile(path):
            raise SemdecError(
                f"{self.where}: there is no file {str(path)[:200]!r}.",
                f"Give {_FORMS[self.kind]}. A path in a file starts from that file's folder.",
            )
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise SemdecError(f"{self} has {size / 2**30:,.1f} GiB.", "Give files of at most 1 GiB.")
        return path.open("rb")
