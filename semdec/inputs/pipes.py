"""Input from a pipe, which has no name to tell its type, and can be read only once."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from semdec.inputs.columns import Columns
from semdec.inputs.json_files import starts_as_json
from semdec.inputs.line_files import has_header


def spooled(source: str, columns: Columns, cleanup: ExitStack) -> str:
    """A pipe, or `-` for standard input, as a file that lasts until `cleanup` ends. Any other source as it is."""
    if source not in ("-", "/dev/stdin") and not Path(source).is_fifo():
        return source
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "piped")
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer if source == "-" else cleanup.enter_context(open(source, "rb")), file)  # noqa: SIM115
    is_table = any([columns.problem, columns.solution, columns.messages, columns.features]) or has_header(path, columns)
    return str(path.rename(path.with_suffix(".jsonl" if starts_as_json(path) else ".csv" if is_table else ".txt")))
