"""From a record with any column names to a problem, its thinking and its solution."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from data_prep.chat import chat_row
from data_prep.config import Columns
from semdec.data.shards import Text
from semdec.errors import SemdecError

MAX_TEXT_CHARACTERS = 1_000_000

_USUAL_NAMES = {
    "problem": ("question", "prompt", "instruction", "input", "query"),
    "thinking": ("reasoning", "rationale"),
    "solution": ("answer", "response", "output", "completion"),
}


def _plain(name: str) -> str:
    return name.strip().casefold()


def required(columns: Columns) -> dict[str, str]:
    """The columns that a source must have, by role."""
    return {role: name for role, name in asdict(columns).items() if name and role != "messages"}


def find_columns(names: Iterable[str], columns: Columns, where: str) -> dict[str, str]:
    """Each role's column among `names`, as spelled there. A role without one is left out."""
    names, wanted, found = list(names), required(columns), {}
    if columns.thinking is None and "thinking" not in map(_plain, wanted.values()):
        wanted["thinking"] = "thinking"
    if not {_plain(columns.problem), _plain(columns.solution)} & set(map(_plain, names)):
        wanted["messages"] = columns.messages
    for role, name in wanted.items():
        matches = [n for n in names if n == name] or [n for n in names if _plain(n) == _plain(name)]
        if len(matches) > 1:
            raise SemdecError(f"{where} has {len(matches)} columns called {name!r}.", "Rename all but one of them.")
        if matches:
            found[role] = matches[0]
    return found


def require_columns(names: Iterable[str], columns: Columns, where: str) -> dict[str, str]:
    names = list(names)
    found = find_columns(names, columns, where)
    missing = {role: name for role, name in required(columns).items() if role not in found}
    if not missing or "messages" in found:
        return found
    guesses = {role: next((n.strip() for n in names if _plain(n) in _USUAL_NAMES[role]), "NAME") for role in missing}
    has = ", ".join(name[:40] for name in names[:20])
    raise SemdecError(
        f"{where} has no column {' or '.join(map(repr, missing.values()))} (it has: {has}).",
        f"Pass {' '.join(f'--columns.{role} {guess}' for role, guess in guesses.items())}.",
    )


def to_text(record: Mapping[str, Any], found: dict[str, str], where: str) -> Text:
    """An absent or null value becomes empty."""
    if name := found.get("messages"):
        record = chat_row(record.get(name), f"{where}, column {name!r}")
        found = {role: role for role in record}
    texts = {role: _as_typed(record.get(name), f"{where}, column {name!r}") for role, name in found.items()}
    return Text(**{"problem": "", "thinking": "", "solution": ""} | texts)


def _as_typed(value: Any, where: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | Decimal):
        raise SemdecError(f"{where} holds a {type(value).__name__}, not text.", "Name a column of text, or convert it.")
    # A binary format keeps no spelling. There 42 turns into 42.0 as soon as its column holds a fraction or a null.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise SemdecError(f"{where} has {len(text):,} characters.", f"Shorten it to {MAX_TEXT_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise SemdecError(f"{where} holds {half}, which is half of a character.", "Mend or remove it.") from None
    return text.replace("\r\n", "\n").strip()
