"""Reading `metrics.jsonl`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger("semdec")

METRICS = "metrics.jsonl"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Its whole lines. A copy of model/ has none, and a last line that a crash cut short is not worth a warning."""
    if not (path := run / METRICS).is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n") or not text.strip():
                continue
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line = None
            has_step = isinstance(line, dict) and isinstance(line.get("step"), int)
            if has_step and all(isinstance(value, int | float | None) for value in line.values()):
                yield line
            else:
                log.warning(f"{path}, line {number} is damaged, and is passed over.")
