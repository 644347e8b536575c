"""Formats what is shown on a terminal or in a log file: log messages, users' text, progress bars and tables."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("semdec")

PROGRESS_LINE_SECONDS = 15
"""The number of seconds between lines of progress in a log file."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # any but tab and newline


def escape_control_characters(text: str) -> str:
    """Replace control characters with their escapes, so that a user's text cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


class _MessageFormatter(logging.Formatter):
    """This formatter starts a warning or an error with its level, and indents its further lines to match."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        indent = " " * len(prefix)
        return prefix + escape_control_characters(record.getMessage()).replace("\n", f"\n{indent}")


def stderr_handler() -> logging.Handler:
    """Return a logging handler that prints messages to stderr in semdec's format."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_MessageFormatter())
    return handler


class _LineStream:
    """This file-like object prints each update of a tqdm bar on a new line, for logs that cannot redraw a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)


def progress_bar(label: str, unit: str, total: int | None = None, items: Iterable | None = None) -> "tqdm":
    """Return a progress bar. Iterate over it if it has `items`, or else call its `update`.

    A terminal or a notebook shows a bar, and a log file gets a line every `PROGRESS_LINE_SECONDS`. Nothing is shown
    for work that ends quickly, or on ranks other than 0, whose log level is above INFO.
    """
    from tqdm import tqdm  # imported here to keep `--help` quick

    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    options: dict[str, Any]
    if sys.stderr.isatty() or is_notebook:
        options = {"delay": 1}
    else:
        options = {
            "file": _LineStream(),
            "bar_format": "{desc}: {n:,} of {total:,}{unit}, {remaining} left" if total else "{desc}: {n:,}{unit}",
            "delay": PROGRESS_LINE_SECONDS,
            "mininterval": PROGRESS_LINE_SECONDS,
            "miniters": 1,  # otherwise tqdm's monitor thread repeats each line
        }
    return tqdm(items, label, total, unit=f" {unit}", leave=False, disable=log.level > logging.INFO, **options)


def format_table(rows: list[list[str]]) -> list[str]:
    """Format rows of cells as the lines of a table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def list_some(items: Sequence[object], limit: int = 8) -> str:
    """List the first few items for a message, followed by the number of others."""
    names = ", ".join(map(str, items[:limit]))
    return f"{names} and {len(items) - limit:,} more" if len(items) > limit else names
