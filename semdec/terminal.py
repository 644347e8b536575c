"""What goes to a terminal or a log file: messages, users' text, and the progress of long work."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("semdec")

LINE_SECONDS = 15


def printable(text: str) -> str:
    """With its control characters spelled out, so that a user's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + printable(record.getMessage()).replace("\n", "\n" + " " * len(prefix))


def stderr_handler() -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Format())
    return handler


class _LogLines:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)


def progress_bar(label: str, unit: str, total: int | None = None, items: Iterable | None = None) -> tqdm:
    """A bar on a terminal or in a notebook, and a line now and then in a log file. Iterate over it, or `update` it.

    Work that is soon done shows nothing, and neither do ranks other than 0.
    """
    style: dict[str, Any] = {"delay": 1}
    if not sys.stderr.isatty() and not type(sys.stderr).__module__.startswith("ipykernel"):
        counted = "{desc}: {n:,} of {total:,}{unit}, {remaining} left" if total else "{desc}: {n:,}{unit}"
        style = {"file": _LogLines(), "bar_format": counted, "delay": LINE_SECONDS, "mininterval": LINE_SECONDS}
        style["miniters"] = 1  # or tqdm's watchdog thread repeats each line
    return tqdm(items, label, total, unit=f" {unit}", leave=False, disable=log.level > logging.INFO, **style)


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
