"""Progress of long work: a bar on a terminal or in a notebook, and a line now and then in a log file."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("semdec")

LINE_SECONDS = 15


class _LogLines:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr)


def progress_bar(label: str, unit: str, total: int | None = None, items: Iterable | None = None) -> tqdm:
    """Iterate over it, or `update` it. Work that is soon done shows nothing, and neither do ranks other than 0."""
    style: dict[str, Any] = {"delay": 1}
    if not sys.stderr.isatty() and not type(sys.stderr).__module__.startswith("ipykernel"):
        counted = "{desc}: {n:,} of {total:,}{unit}, {remaining} left" if total else "{desc}: {n:,}{unit}"
        style = {"file": _LogLines(), "bar_format": counted, "delay": LINE_SECONDS, "mininterval": LINE_SECONDS}
        style["miniters"] = 1  # or tqdm's watchdog thread repeats each line
    return tqdm(items, label, total, unit=f" {unit}", leave=False, disable=log.level > logging.INFO, **style)
