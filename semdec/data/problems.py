"""The file of problems that `semdec generate --file` answers."""

import json
from pathlib import Path

from semdec.errors import SemdecError


def read_problems(path: Path) -> list[str]:
    """One problem on each line: as plain text, or in a .jsonl file under the key `problem`."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise SemdecError(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from None
    if path.suffix.lower() in (".csv", ".tsv", ".json"):
        raise SemdecError(f"{path} is a table.", "Pass a .txt or .jsonl file with one problem on each line.")

    def problem(number: int, line: str) -> str:
        try:
            return {key.strip().casefold(): value for key, value in json.loads(line).items()}["problem"].strip()
        except (ValueError, KeyError, AttributeError):
            raise SemdecError(f"{path}, line {number} has no problem.", 'Write it as {"problem": "…"}.') from None

    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    return [problem(number, line) if is_json else line.strip() for number, line in enumerate(lines, 1) if line.strip()]
