"""The lines of a text file, compressed or not."""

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

from semdec.errors import SemdecError, summary
from semdec.inputs.rows import MAX_TEXT_CHARACTERS

MAX_LINE_CHARACTERS = 16 * MAX_TEXT_CHARACTERS
COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, "zstd"),
}
READ_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError


def open_bytes(path: Path) -> Any:
    return COMPRESSIONS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise SemdecError(f"{path} is not UTF-8 text ({error.reason}).", "Save it again as UTF-8.") from None
    except READ_ERRORS as error:
        raise SemdecError(f"cannot read {path}: {summary(error)}.", "Check that the file is whole.") from error


def lines_of(path: Path, newline: str | None = None) -> Iterator[str]:
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise SemdecError(f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters.", "Shorten it.")
            yield line.removeprefix("\ufeff")  # where files were joined
