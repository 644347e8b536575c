"""Input from a pipe, which has no name to tell its type, and can be read only once."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import read_problems, with_problems
from semdec.inputs.json_files import is_a_row, line_records, starts_as_json
from semdec.inputs.line_files import has_header, line_row
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import MAX_LINE_CHARACTERS

_MOST_AT_ONCE = 1 << 16  # bytes


def is_pipe(source: str) -> bool:
    return source in ("-", "/dev/stdin") or Path(source).is_fifo()


def spooled(source: str, columns: Columns, cleanup: ExitStack) -> str:
    """A pipe, or `-` for standard input, as a file that lasts until `cleanup` ends. Any other source as it is."""
    return str(_saved(b"", _opened(source, cleanup), columns, cleanup)) if is_pipe(source) else source


def arriving_problems(source: str, columns: Columns) -> Iterator[list[Row]]:
    """A pipe's rows, in groups as they arrive if each is one line. A table or a JSON document is read to its end."""
    with ExitStack() as cleanup:
        pipe, start = _opened(source, cleanup), b""
        while not start.strip() and (more := _whole_lines(pipe)):
            start += more
        kind, first = _saved(start, io.BytesIO(), columns, cleanup).suffix, start.strip().partition(b"\n")[0]
        if not (is_a_row(first, columns) or (kind == ".txt" and first.strip() not in (b"[", b"{"))):
            yield list(read_problems(str(_saved(start, pipe, columns, cleanup)), columns))
            return
        name, done = "standard input" if source == "-" else source, 0
        for raw in chain([start], iter(lambda: _whole_lines(pipe), b"")):
            try:
                lines = list(enumerate(io.StringIO(raw.decode("utf-8-sig"), newline=None), done + 1))
            except UnicodeDecodeError as error:
                raise SemdecError(f"{name} is not UTF-8 text ({error.reason}).", "Convert it to UTF-8.") from None
            done += len(lines)
            if kind == ".txt":
                yield [line_row(line.removeprefix("\ufeff"), f"{name}, line {number}") for number, line in lines]
            elif records := list(line_records(lines, name, columns)):
                yield list(with_problems(read_rows(records, columns, name), columns))


def _opened(source: str, cleanup: ExitStack) -> Any:
    return sys.stdin.buffer if source == "-" else cleanup.enter_context(open(source, "rb"))


def _whole_lines(pipe: Any) -> bytes:
    """What has arrived, up to the end of its last line."""
    raw = pipe.read1(_MOST_AT_ONCE)
    rest = b"" if not raw or raw.endswith(b"\n") else pipe.readline(MAX_LINE_CHARACTERS)
    if len(rest) == MAX_LINE_CHARACTERS:
        raise SemdecError(f"a piped line has over {MAX_LINE_CHARACTERS:,} bytes.", "Shorten it, or name a file.")
    return raw + rest


def _saved(start: bytes, rest: Any, columns: Columns, cleanup: ExitStack) -> Path:
    """With the suffix that its content calls for."""
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "piped")
    with path.open("wb") as file:
        file.write(start)
        shutil.copyfileobj(rest, file)
    is_named = any([columns.problem, columns.solution, columns.messages, columns.features, columns.media])
    is_table = is_named or has_header(path, columns)
    return path.rename(path.with_suffix(".jsonl" if starts_as_json(path) else ".csv" if is_table else ".txt"))
