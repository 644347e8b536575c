"""From a record with any columns to a problem, its thinking and its solution."""

import ast
import json
import math
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import numpy as np

from semdec.errors import SemdecError, check_text
from semdec.inputs.chat import Turn, is_conversation, read_turns
from semdec.inputs.columns import MEDIA_ROLES, ColumnPath, Columns, choose, missing, paths_of, plain, require
from semdec.inputs.features import PrecomputedFeatures, names_a_file, read_cells
from semdec.inputs.media import Media, kind_of
from semdec.shards.samples import Text, text_hash

MAX_TEXT_CHARACTERS = 1_000_000
_RECORDS_THAT_SHOW_THE_COLUMNS = 100
_TEXT_ROLES = "problem", "thinking", "solution"
_SWITCHES = {"on", "off", "true", "false", "low", "medium", "high"}  # what a column called `reasoning` may hold instead
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")


class Numeral(str):
    """A number of JSON's as it was typed: 1.50 is not 1.5."""


JSON = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral)

Record = tuple[str, Mapping[str, Any]]
"""With its place in the file, for errors."""


@dataclass(frozen=True)
class Usage:
    used: tuple[tuple[str, str], ...]
    """Each role with its choice of columns."""
    unused: tuple[str, ...]
    """The other columns that hold text."""


@dataclass(frozen=True)
class Row:
    text: Text
    where: str
    usage: Usage | None = None
    turns: tuple[str, ...] = ()
    """A conversation's problem in parts, of which the oldest may go. The last starts at the last question."""
    note: str | None = None
    """The name of a count that it adds to."""
    features: PrecomputedFeatures | None = None
    media: Media | None = None
    kept: dict[str, str] = field(default_factory=dict)
    """The values of --columns.keep and --columns.group, by their columns' names."""
    group: str = ""
    folder: pathlib.Path = pathlib.Path()
    """The folder that the problem starts from, if a model of sound or pictures takes its text for a path."""

    @property
    def stand_in(self) -> PrecomputedFeatures | Media | None:
        """What is the problem, if its text is not."""
        return self.features or self.media

    @property
    def problem_hash(self) -> int:
        return self.stand_in.digest if self.stand_in else text_hash(self.text.problem)

    def has_problem(self, columns: Columns) -> bool:
        has_media = self.usage and self.usage.used[0][0] in MEDIA_ROLES
        return bool(self.stand_in if columns.has_features or has_media else self.text.problem)


def read_rows(records: Iterable[Record], columns: Columns, name: str, other_texts: Iterable[str] = ()) -> Iterator[Row]:
    """The first records show what a file has. Any of them may leave out a value, which counts as empty.

    `other_texts` are text columns that the file has and the records were read without.
    """
    records = iter(records)
    first = list(islice(records, _RECORDS_THAT_SHOW_THE_COLUMNS))
    if not first:
        raise SemdecError(f"{name} has no rows.", "Name a file with problems and solutions in it.")
    usual = require({plain(key): key for _, record in first for key in record}.values(), columns, name)
    known: dict[tuple[str, ...], tuple[dict[str, list[ColumnPath]], Usage]] = {}
    folder = file if (file := pathlib.Path(name)).is_dir() else file.parent if file.exists() else pathlib.Path()
    for where, record in chain(first, records):
        if (keys := tuple(record)) not in known:
            chosen = usual if missing(own := choose(keys, columns), keys, name) else own
            paths = {role: list(filter(None, paths_of(choice, keys, name))) for role, choice in chosen.items()}
            read = {path[0] for path in chain(*paths.values())}
            unused = [key for key in keys if key.strip() and key not in read and _holds_text(record[key])]
            known[keys] = paths, Usage(tuple(chosen.items()), (*unused, *other_texts))
            _check_paths(chain(*paths.values()), [(where, record), *first])
        paths, usage = known[keys]
        if columns_of_text := _columns_of_text(record, paths):
            yield _text_row(columns_of_text, paths, usage, columns, where)
            continue
        features = _features(record, paths, folder, columns, where) if columns.features else None
        media, (kept, group) = _media(record, paths, folder, where), _kept(record, paths, where)
        for number, solution in enumerate(_references(record, paths, where)):
            row = _row(record, paths, usage, columns, where, solution)
            row = replace(row, features=features, media=media, kept=kept, group=group)
            yield replace(row, note="more_references") if number else row


def _columns_of_text(record: Mapping[str, Any], paths: dict[str, list[ColumnPath]]) -> dict[str, str] | None:
    """Each role's text, if each has one column with plain text. That is the usual row, and it takes a short way."""
    found = {}
    for role, own in paths.items():
        value = record.get(own[0][0]) if len(own) == 1 and len(own[0]) == 1 and role in _TEXT_ROLES else None
        if type(value) is not str or "\r" in value or value.lstrip().startswith(("[", "{")):
            return None
        found[role] = value
    return found


def _text_row(
    texts: dict[str, str], paths: dict[str, list[ColumnPath]], usage: Usage, columns: Columns, where: str
) -> Row:
    """What `_row` makes of them, without its steps for conversations and lists."""
    problem, thinking, solution = (
        _checked(texts[role], f"{where}, column {paths[role][0][0]!r}") if role in texts else "" for role in _TEXT_ROLES
    )
    return Row(Text(problem, _thinking("", thinking, usage, columns), solution), where, usage)


def _references(record: Mapping[str, Any], paths: dict[str, list[ColumnPath]], where: str) -> list[str] | list[None]:
    """The texts of a solution that is a list of several."""
    value, *joined = [_value(record, path) for path in paths.get("solution", [])] or [None]
    if joined or not isinstance(value, list) or not all(item is None or type(item) is str for item in value):
        return [None]
    texts = list(filter(None, dict.fromkeys(as_typed(item, where) for item in value)))
    return texts if len(texts) > 1 else [None]


def _features(
    record: Mapping[str, Any], paths: dict[str, list[ColumnPath]], folder: pathlib.Path, columns: Columns, where: str
) -> PrecomputedFeatures | None:
    """None if a cell is empty."""
    found, files = {}, []
    for role, name in columns.features.items():
        cells = [_value(record, path) for path in paths[role]]
        found[role] = read_cells(cells, 1 if role == "data_a" else 2, folder, f"{where}, column {name[:40]!r}")
        files += [str(folder / cell.strip()) for cell in cells if names_a_file(cell)]
    if any(array is None for array in found.values()):
        return None
    return PrecomputedFeatures(found.get("data_a"), found.get("data_b"), columns.stored_as, tuple(files))


def _media(
    record: Mapping[str, Any], paths: dict[str, list[ColumnPath]], folder: pathlib.Path, where: str
) -> Media | None:
    if not (role := next((role for role in MEDIA_ROLES if paths.get(role)), None)):
        return None
    if len(paths[role]) > 1:
        raise SemdecError(f"--columns.{role} names several columns.", "Name one.")
    cell = _value(record, paths[role][0])
    if role != "file_name":
        return Media.of(cell, "audio" if role == "audio" else "image", folder, where)
    name = as_typed(cell, where).replace("\\", "/")  # a table that was written on Windows
    if not (kind := kind_of(name)) and name:
        raise SemdecError(
            f"{where} names {name[:80]!r}, whose suffix is not that of a recording or a picture.",
            "Pass --columns.audio file_name or --columns.image file_name. For text, pass --columns.problem.",
        )
    return kind and Media.of(name, kind, folder, where)


def _kept(record: Mapping[str, Any], paths: dict[str, list[ColumnPath]], where: str) -> tuple[dict[str, str], str]:
    """And the row's group, which does not depend on letter case."""

    def values(role: str) -> dict[str, str]:
        named = ((".".join(path), _value(record, path)) for path in paths.get(role, []))
        return {plain(name): as_typed(value, f"{where}, column {name!r}") for name, value in named}

    group = values("group")
    return values("keep") | group, plain("\n".join(group.values()))


def _row(
    record: Mapping[str, Any],
    paths: dict[str, list[ColumnPath]],
    usage: Usage,
    columns: Columns,
    where: str,
    reference: str | None,
) -> Row:
    def values(role: str) -> list[tuple[Any, str]]:
        return [(_value(record, path), f"{where}, column {'.'.join(path)!r}") for path in paths.get(role, [])]

    def turns(role: str, speaker: str) -> list[Turn]:
        found, texts = [], []
        for path, (value, place) in zip(paths.get(role, []), values(role), strict=True):
            if role == "messages" or plain(path[0]) in ("prompt", "completion", "messages", "conversations"):
                value = nested if is_conversation(nested := _unpacked(value)) or role == "messages" else value
            if role == "messages" or is_conversation(value):
                found += read_turns(value, place)
            else:
                texts.append(_as_lines(value, place) if role == "problem" else as_typed(value, place))
        return [*found, Turn(speaker, _joined(texts))] if texts else found

    asked = turns("problem", "user")
    answer = [Turn("assistant", reference)] if reference else turns("solution", "assistant")
    if "messages" in paths:
        asked = turns("messages", "user")
        asked, answer = (asked[:-1], asked[-1:]) if asked and asked[-1].is_assistant else (asked, [])
    asked = asked + answer[:-1]  # only the last turn of an answer is written
    last = answer[-1] if answer else Turn("assistant", "")
    if "messages" in paths and not answer and columns.needs_solution:
        asked = []

    thinking = _thinking(last.thinking, _joined(_as_lines(*value) for value in values("thinking")), usage, columns)
    question = max((at for at, turn in enumerate(asked) if turn.is_user), default=len(asked) - 1)
    parts = [*(turn.text for turn in asked[:question]), _joined(turn.text for turn in asked[question:])]
    solution = last.text if last.is_assistant and not last.calls_tool else ""
    text = Text(*(as_typed(part, where) for part in (_joined(parts), thinking, solution)))
    note = "tool_answers" if last.calls_tool else "tool_history" if any(turn.calls_tool for turn in asked) else None
    kept = tuple(stripped(part.replace("\r\n", "\n")) for part in parts if part.strip())
    return Row(text, where, usage, kept if len(kept) > 1 else (), note)


def _thinking(in_answer: str, in_column: str, usage: Usage, columns: Columns) -> str:
    """A column that a flag names comes before the answer's own thinking, and one that was only found comes after."""
    if columns.thinking is not None:
        return columns.thinking and (in_column or in_answer)
    is_switch = in_column.casefold() in _SWITCHES and dict(usage.used)["thinking"] != "thinking"
    return in_answer or ("" if is_switch else in_column)


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(stripped(text) for text in texts if text.strip())


def _value(record: Mapping[str, Any], path: ColumnPath) -> Any:
    value = record.get(path[0])
    for key in path[1:]:
        value = _inner(_unpacked(value), key)
    return value


def _inner(value: Any, key: str) -> Any:
    """A key of an object, a place in a list, or a key of each object in a list. None if it is not there."""
    if isinstance(value, list | np.ndarray):
        if key.isdecimal():
            return value[int(key)] if int(key) < len(value) else None
        return [inner for item in value if isinstance(item, dict) and (inner := _inner(item, key)) is not None] or None
    if isinstance(value, dict):
        return value[key] if key in value else next((v for k, v in value.items() if plain(str(k)) == plain(key)), None)
    return None


def _unpacked(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON or, from pandas, in Python's spelling. Neither is ever run."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (JSON.decode, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value.strip() if isinstance(value, str) else value


def _check_paths(paths: Iterable[ColumnPath], records: list[Record]) -> None:
    """A mistyped key would otherwise read as empty in every row."""
    for path in paths:
        if len(path) > 1 and all(_value(record, path) is None for _, record in records):
            where, outer = records[0][0], _unpacked(_value(records[0][1], path[:-1]))
            has = f"the keys {', '.join(map(repr, list(outer)[:10]))}" if isinstance(outer, dict) else "no such part"
            raise SemdecError(f"{where} has nothing at {'.'.join(path)!r}: {path[-2]!r} has {has}.", "Mend the path.")


def _holds_text(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_holds_text(item, depth - 1) for item in inner)
    return isinstance(value, str) and not _NUMBER.fullmatch(value)


def _as_lines(value: Any, where: str) -> str:
    """A list of several texts, such as choices or steps, has one on each line."""
    texts = [as_typed(item, where) for item in value] if isinstance(value, list) else []
    return "\n".join(filter(None, texts)) if len(set(texts)) > 1 else as_typed(value, where)


def as_typed(value: Any, where: str) -> str:
    """An absent or null value is empty, and a list of one text, however often repeated, is that text."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        if len(texts := {as_typed(item, where) for item in value} - {""}) > 1:
            raise SemdecError(f"{where} holds a list of {len(texts)} texts.", "Add .0 to its name to take the first.")
        return texts.pop() if texts else ""
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        keys = ", ".join(map(repr, list(value)[:10]))
        raise SemdecError(f"{where} holds an object with the keys {keys}.", "Add a dot and one of them to its name.")
    if not isinstance(value, str | int | float | Decimal):
        raise SemdecError(f"{where} holds a {type(value).__name__}, not text.", "Name a column of text, or convert it.")
    # A binary format keeps no spelling. There 42 turns into 42.0 as soon as its column holds a fraction or a null.
    return _checked(str(int(value) if isinstance(value, float) and value.is_integer() else value), where)


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise SemdecError(f"{where} has {len(text):,} characters.", f"Shorten it to {MAX_TEXT_CHARACTERS:,}.")
    check_text(text, where)
    return stripped(text.replace("\r\n", "\n"))


def stripped(text: str) -> str:
    """Without the white space around it, but for a first line's indentation, which code needs.

    That is a tab or four spaces, and before several lines two. One line with spaces after it too is only padded.
    """
    if (body := text.strip()) == text:
        return text
    indent = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    least = 2 if "\n" in body else math.inf if text.endswith((" ", "\t")) else 4
    return indent + body if body and not indent.strip(" \t") and len(indent.expandtabs(4)) >= least else body
