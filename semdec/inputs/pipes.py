"""This module reads from a named pipe or standard input, which has no suffix and can be read only once."""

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
from semdec.inputs.json_files import is_jsonl_record, looks_like_json, parse_jsonl
from semdec.inputs.line_files import has_header, line_to_row
from semdec.inputs.problem_files import read_problems, require_problems
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import BYTE_ORDER_MARK, MAX_LINE_CHARACTERS

_MAX_READ_BYTES = 1 << 16


def is_pipe(data_source: str) -> bool:
    return data_source in ("-", "/dev/stdin") or Path(data_source).is_fifo()


def spool_if_pipe(data_source: str, columns: Columns, cleanup: ExitStack) -> str:
    """Copy a pipe to a temporary file and return that file's path. Any other data source is returned unchanged.

    The file is deleted when `cleanup` exits.
    """
    if not is_pipe(data_source):
        return data_source
    pipe = _open_pipe(data_source, cleanup)
    return str(_save_temporary_file(b"", pipe, columns, cleanup))


def stream_problems(data_source: str, columns: Columns) -> Iterator[list[Row]]:
    """Yield a pipe's problems in batches, as soon as they arrive.

    That needs one problem on each line, as text or JSONL. A table or a JSON document is read to its end, as one batch.
    """
    with ExitStack() as cleanup:
        pipe = _open_pipe(data_source, cleanup)
        chunks = iter(lambda: _read_available_lines(pipe), b"")
        head = b""
        for chunk in chunks:
            head += chunk
            if head.strip():
                break

        is_text = _save_temporary_file(head, io.BytesIO(), columns, cleanup).suffix == ".txt"
        first_line = head.strip().partition(b"\n")[0]
        opens_json_document = first_line.strip() in (b"[", b"{")
        if is_jsonl_record(first_line, columns) or (is_text and not opens_json_document):
            input_name = "standard input" if data_source == "-" else data_source
            yield from _parse_chunks(chain([head], chunks), is_text, input_name, columns)
        else:
            path = _save_temporary_file(head, pipe, columns, cleanup)
            yield list(read_problems(str(path), columns))


def _parse_chunks(chunks: Iterator[bytes], is_text: bool, input_name: str, columns: Columns) -> Iterator[list[Row]]:
    """Yield the rows in each chunk of complete lines. The lines are plain text if `is_text`, and otherwise JSONL."""
    next_line_number = 1
    for chunk in chunks:
        try:
            text = chunk.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SemdecError(f"{input_name} is not UTF-8 text ({error.reason}).", "Convert it to UTF-8.") from None
        numbered_lines = list(enumerate(io.StringIO(text, newline=None), next_line_number))
        next_line_number += len(numbered_lines)
        if is_text:
            yield [
                line_to_row(line.removeprefix(BYTE_ORDER_MARK), f"{input_name}, line {number}")
                for number, line in numbered_lines
            ]
        elif records := list(parse_jsonl(numbered_lines, input_name, columns)):
            yield list(require_problems(read_rows(records, columns, input_name), columns))


def _open_pipe(data_source: str, cleanup: ExitStack) -> Any:
    return sys.stdin.buffer if data_source == "-" else cleanup.enter_context(open(data_source, "rb"))


def _read_available_lines(pipe: Any) -> bytes:
    """Wait for data, and return what has arrived plus the rest of its last line. Return b"" at the end of the pipe."""
    chunk = pipe.read1(_MAX_READ_BYTES)
    if not chunk or chunk.endswith(b"\n"):
        return chunk
    rest_of_line = pipe.readline(MAX_LINE_CHARACTERS)
    if len(rest_of_line) == MAX_LINE_CHARACTERS:
        raise SemdecError(f"a piped line has over {MAX_LINE_CHARACTERS:,} bytes.", "Shorten it, or name a file.")
    return chunk + rest_of_line


def _save_temporary_file(head: bytes, stream: Any, columns: Columns, cleanup: ExitStack) -> Path:
    """Save `head` and then the rest of `stream` to a temporary file, whose suffix is guessed from its content."""
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "piped")
    with path.open("wb") as file:
        file.write(head)
        shutil.copyfileobj(stream, file)
    return path.rename(path.with_suffix(_guess_suffix(path, columns)))


def _guess_suffix(path: Path, columns: Columns) -> str:
    has_column_flags = any([columns.problem, columns.solution, columns.messages, columns.features, columns.media])
    is_table = has_column_flags or has_header(path, columns)
    if looks_like_json(path):
        return ".jsonl"
    return ".csv" if is_table else ".txt"
