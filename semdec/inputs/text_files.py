"""These functions open UTF-8 text files, which may be compressed, and turn read errors into `SemdecError`s."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from semdec.errors import SemdecError, first_line
from semdec.inputs.cells import MAX_TEXT_CHARACTERS

MAX_LINE_CHARACTERS = 16 * MAX_TEXT_CHARACTERS
BYTE_ORDER_MARK = "\ufeff"
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, "zstd"),
}
READ_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError


def open_bytes(path: Path) -> Any:
    """Open a file for binary reading, and decompress it if its suffix says so."""
    decompressor = DECOMPRESSORS.get(path.suffix.lower())
    return decompressor(path) if decompressor else path.open("rb")


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file as UTF-8 text. A read error inside the `with` block becomes a `SemdecError`."""
    try:
        with io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise SemdecError(f"{path} is not UTF-8 text ({error.reason}).", "Save it again as UTF-8.") from None
    except READ_ERRORS as error:
        raise SemdecError(f"cannot read {path}: {first_line(error)}.", "Check that the file is whole.") from error


def iter_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yield a file's lines with their line endings, and raise at a line that is too long."""
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise SemdecError(f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters.", "Shorten it.")
            yield line.removeprefix(BYTE_ORDER_MARK)  # concatenated files may have one at the start of each
