"""This module defines `Row`, and converts records with arbitrary columns to rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from semdec.errors import SemdecError
from semdec.inputs.cells import (
    clean_text,
    contains_text,
    get_cell,
    parse_nested,
    strip_keeping_indent,
    to_multiline_text,
    to_text,
)
from semdec.inputs.chat import Turn, is_conversation, read_turns
from semdec.inputs.column_detection import choose_columns, missing_columns, require_columns
from semdec.inputs.columns import MEDIA_ROLES, TIME_ROLES, ColumnPath, Columns, existing_paths, normalize_name
from semdec.inputs.feature_cells import is_npy_path, read_feature_cells
from semdec.inputs.features import PrecomputedFeatures
from semdec.inputs.media import Media
from semdec.inputs.media_cells import read_media_cell, with_segment, with_stated_seconds
from semdec.inputs.split_names import infer_split, is_split_name
from semdec.inputs.unread_columns import UnreadColumns, check_nothing_is_dropped, find_unread_columns
from semdec.shards.manifest import InputKind
from semdec.shards.samples import Text, text_hash

_RECORDS_TO_DETECT_COLUMNS = 100
_TEXT_ROLES = "problem", "thinking", "solution"
# A string in one of these columns may be a conversation that was saved as JSON.
_COLUMNS_WITH_CONVERSATIONS = "prompt", "completion", "messages", "conversations"
# A column called `reasoning` may hold one of these settings of a model, instead of the model's reasoning.
_REASONING_SETTINGS = {"on", "off", "true", "false", "low", "medium", "high"}


@dataclass(frozen=True)
class ColumnUsage:
    """A `ColumnUsage` records which columns a row was read from, so that a build can show them to the user."""

    used: tuple[tuple[str, str], ...]
    """The pairs of a role and the column that was read for it, such as ("problem", "question")."""
    unused: tuple[str, ...]
    """The names of the columns that hold text and were not read."""

    @cached_property
    def has_media_column(self) -> bool:
        return any(role in MEDIA_ROLES for role, _ in self.used)

    @property
    def has_split_column(self) -> bool:
        return "split" in dict(self.used)


@dataclass(frozen=True)
class Row:
    """A `Row` is one example from the user's data, before it is tokenized or encoded.

    The problem is usually `text.problem`. If `media` or `features` is set, the problem is that recording, that picture
    or those features instead, and the model never sees `text.problem`.
    """

    text: Text
    """The problem, the thinking and the solution. A part that the row lacks is an empty string."""
    location: str
    """The row's location for error messages, such as "train.jsonl, line 7"."""
    column_usage: ColumnUsage | None = None
    """The columns that the row was read from, or None if the row was given directly."""
    turns: tuple[str, ...] = ()
    """The turns of a problem that is a conversation, so that the oldest can be dropped if the problem is too long.

    The last item holds the last user message and all that follows it. A problem with a single turn has no items.
    """
    counter_name: str | None = None
    """The counter in the build's summary that this row adds to, such as "more_references" or "no_file"."""
    features: PrecomputedFeatures | None = None
    """The problem's Data A and Data B, if the user supplies them."""
    media: Media | None = None
    """The problem's recording or picture, if it has one."""
    metadata: dict[str, str] = field(default_factory=dict)
    """The values of the columns that --columns.keep and --columns.group name, which are stored with the sample."""
    group: str = ""
    """The row's value in --columns.group, case-folded. All rows of a group go to the same split."""
    split: str | None = None
    """The split that the row's own column or a list of files gives it: "train", "val", "eval" or "test"."""
    folder: Path = field(default=Path())
    """Where a relative path starts from, if `text.problem` turns out to name a recording or a picture."""

    @property
    def non_text_problem(self) -> PrecomputedFeatures | Media | None:
        """The precomputed features or the media that replace the problem's text, or None for a text problem."""
        return self.features or self.media

    @property
    def kind(self) -> InputKind:
        if self.media:
            return self.media.kind
        return "precomputed" if self.features else "text"

    @property
    def label(self) -> str:
        """What is printed as the problem: its text, its file's path, or the location of its features."""
        if self.media:
            return self.media.label or self.location
        return self.location if self.features else self.text.problem

    @property
    def problem_hash(self) -> int:
        """A 64-bit hash of the problem's content, whether that is text, media or precomputed features."""
        return self.non_text_problem.digest if self.non_text_problem else text_hash(self.text.problem)

    def has_problem(self, columns: Columns) -> bool:
        """Return whether the problem is non-empty. Text does not count if the input should have features or media."""
        if columns.has_features or (self.column_usage and self.column_usage.has_media_column):
            return self.non_text_problem is not None
        return bool(self.text.problem or self.media)


Record = tuple[str, Mapping[str, Any]]
"""A record's location for error messages, and its cells by column name."""


def read_rows(
    records: Iterable[Record], columns: Columns, input_name: str, unread_text_columns: Iterable[str] = ()
) -> Iterator[Row]:
    """Convert the records of one input to rows. A record with several reference solutions gives a row for each.

    The input's columns are detected from its first records. A record may omit a column, which then counts as empty.
    `unread_text_columns` are columns that the input has but its reader skipped. They are reported as unused.
    """
    records = iter(records)
    first_records = list(islice(records, _RECORDS_TO_DETECT_COLUMNS))
    if not first_records:
        raise SemdecError(f"{input_name} has no rows.", "Name a file with problems and solutions in it.")
    column_names = {normalize_name(name): name for _, record in first_records for name in record}
    default_choices = require_columns(column_names.values(), columns, input_name, first_record=first_records[0][1])
    folder = _base_folder(Path(input_name))

    # The records of a JSON file may differ in their keys, so each set of keys gets a parser.
    parsers: dict[tuple[str, ...], _RecordParser] = {}
    for location, record in chain(first_records, records):
        keys = tuple(record)
        if keys not in parsers:
            choices = choose_columns(keys, columns)
            if missing_columns(choices, keys, input_name):
                choices = default_choices
            elif "start" in default_choices and "start" not in choices:  # a segment at 0 may omit its start
                choices |= {role: default_choices[role] for role in TIME_ROLES if role in default_choices}
            paths = {role: existing_paths(choice, keys, input_name) for role, choice in choices.items()}
            _check_nested_paths(chain(*paths.values()), [(location, record), *first_records])
            unused = (*_unused_text_columns(record, paths), *unread_text_columns)
            usage = ColumnUsage(tuple(choices.items()), unused)
            parsers[keys] = _RecordParser(columns, paths, usage, folder, find_unread_columns(keys, choices, columns))
        parser = parsers[keys]
        if parser.unread:
            check_nothing_is_dropped(record, parser.unread, parser.usage.has_media_column, location)
        if texts := _plain_text_cells(record, parser.paths):
            yield parser.parse_plain_text(texts, location)
        else:
            yield from parser.parse(record, location)


def _base_folder(input_path: Path) -> Path:
    """Return the folder that relative paths in an input's cells start from."""
    if input_path.is_dir():
        return input_path
    return input_path.parent if input_path.exists() else Path()


def _unused_text_columns(record: Mapping[str, Any], paths: dict[str, list[ColumnPath]]) -> list[str]:
    used_names = {path[0] for path in chain(*paths.values())}
    return [name for name in record if name.strip() and name not in used_names and contains_text(record[name])]


def _check_nested_paths(paths: Iterable[ColumnPath], records: list[Record]) -> None:
    """Raise if no record has a value at a path such as `a.b`. A mistyped key would otherwise just read as empty."""
    for path in paths:
        if len(path) == 1 or any(get_cell(record, path) is not None for _, record in records):
            continue
        location, record = records[0]
        parent = parse_nested(get_cell(record, path[:-1]))
        contents = f"the keys {', '.join(map(repr, list(parent)[:10]))}" if isinstance(parent, dict) else "no such part"
        raise SemdecError(
            f"{location} has nothing at {'.'.join(path)!r}: {path[-2]!r} has {contents}.", "Mend the path."
        )


def _plain_text_cells(record: Mapping[str, Any], paths: dict[str, list[ColumnPath]]) -> dict[str, str] | None:
    """Return each role's text if every role is one top-level column with a plain string, and otherwise None."""
    texts = {}
    for role, role_paths in paths.items():
        if role not in _TEXT_ROLES or len(role_paths) != 1 or len(role_paths[0]) != 1:
            return None
        value = record.get(role_paths[0][0])
        if type(value) is not str or "\r" in value or value.lstrip().startswith(("[", "{")):
            return None
        texts[role] = value
    return texts


class _Cell(NamedTuple):
    """One value that has been read from a record."""

    path: ColumnPath
    value: Any
    location: str


@dataclass(frozen=True)
class _RecordParser:
    """A `_RecordParser` converts records that all have the same keys to rows."""

    columns: Columns
    paths: dict[str, list[ColumnPath]]
    """The columns to read for each role."""
    usage: ColumnUsage
    folder: Path
    """The folder that relative paths in cells start from."""
    unread: UnreadColumns

    def parse_plain_text(self, texts: dict[str, str], location: str) -> Row:
        """Build a row from one plain string for each role.

        This is the fast path, which most records take. It gives the same row as `parse`.
        """
        problem, thinking, solution = (
            clean_text(texts[role], f"{location}, column {self.paths[role][0][0]!r}") if role in texts else ""
            for role in _TEXT_ROLES
        )
        thinking = self._choose_thinking(from_answer="", from_column=thinking)
        return Row(Text(problem, thinking, solution), location, self.usage)

    def parse(self, record: Mapping[str, Any], location: str) -> Iterator[Row]:
        """Yield a record's row, or a row for each of its solutions if it lists several."""
        features = self._read_features(record, location)
        media = self._read_media(record, location)
        group_values = self._read_values(record, "group", location)
        kept_values = self._read_values(record, "keep", location) | group_values
        group = normalize_name("\n".join(group_values.values()))
        split = self._read_split(record, location)
        references = self._read_references(record, location)
        for index, reference in enumerate(references or [""]):
            row = self._read_text(record, location, reference)
            row = replace(row, features=features, media=media, metadata=kept_values, group=group, split=split)
            yield replace(row, counter_name="more_references") if index > 0 else row

    def _cells(self, record: Mapping[str, Any], role: str, location: str) -> list[_Cell]:
        return [
            _Cell(path, get_cell(record, path), f"{location}, column {'.'.join(path)!r}")
            for path in self.paths.get(role, [])
        ]

    def _read_features(self, record: Mapping[str, Any], location: str) -> PrecomputedFeatures | None:
        """Read the precomputed features. Return None if no flag names any, or if Data A or Data B is empty."""
        arrays = {}
        files = []
        for role, choice in self.columns.features.items():
            values = [get_cell(record, path) for path in self.paths[role]]
            ndim = 1 if role == "data_a" else 2
            arrays[role] = read_feature_cells(values, ndim, self.folder, f"{location}, column {choice[:40]!r}")
            files += [str(self.folder / value.strip()) for value in values if is_npy_path(value)]
        if not arrays or any(array is None for array in arrays.values()):
            return None
        return PrecomputedFeatures(arrays.get("data_a"), arrays.get("data_b"), self.columns.storage_dtype, tuple(files))

    def _read_media(self, record: Mapping[str, Any], location: str) -> Media | None:
        """Return the record's recording or picture, or None if it has none."""
        role = next((role for role in MEDIA_ROLES if self.paths.get(role)), None)
        if role is None:
            return None
        if len(self.paths[role]) > 1:
            raise SemdecError(f"--columns.{role} names several columns.", "Name one.")
        (path,) = self.paths[role]
        media = read_media_cell(get_cell(record, path), role, path[0], self.folder, location)
        times = {role: cell.value for role in TIME_ROLES for cell in self._cells(record, role, location)}
        if not media or not times:
            return media
        if self.paths.keys() & {"start", "end"}:
            return with_segment(media, times, location)
        return with_stated_seconds(media, times["duration"])

    def _read_split(self, record: Mapping[str, Any], location: str) -> str | None:
        """Return the split in the record's column of splits, if it has one.

        A column called `subset` or the like often means something else, so its other values are ignored.
        """
        for cell in self._cells(record, "split", location):
            if not self.columns.split and normalize_name(cell.path[0]) != "split":
                is_split = isinstance(cell.value, str) and is_split_name(cell.value.strip())
                return infer_split(cell.value) if is_split else None
            value = to_text(cell.value, cell.location)
            if value and not infer_split(value):
                raise SemdecError(
                    f"{cell.location} has {value[:40]!r}, which names no split.",
                    "Write train, validation or test. If the column means something else, pass --columns.split ''.",
                )
            return infer_split(value)
        return None

    def _read_values(self, record: Mapping[str, Any], role: str, location: str) -> dict[str, str]:
        """Return the text in each of a role's columns, by normalized column name."""
        cells = self._cells(record, role, location)
        return {normalize_name(".".join(cell.path)): to_text(cell.value, cell.location) for cell in cells}

    def _read_references(self, record: Mapping[str, Any], location: str) -> list[str]:
        """Return the unique solutions if there are several, in a list or in numbered columns, and otherwise []."""
        paths = self.paths.get("solution", [])
        if len(paths) == 1:
            value = get_cell(record, paths[0])
        elif dict(self.usage.used).get("solution", "").endswith("*"):
            value = [to_text(get_cell(record, path), location) for path in paths]
        else:
            return []
        if not isinstance(value, list) or not all(item is None or type(item) is str for item in value):
            return []
        unique_texts = dict.fromkeys(to_text(item, location) for item in value)
        references = [text for text in unique_texts if text]
        return references if len(references) > 1 or len(paths) > 1 else []

    def _read_text(self, record: Mapping[str, Any], location: str, reference: str) -> Row:
        """Build a row with only the record's text. A non-empty `reference` replaces the record's solution."""
        history, answer = self._read_conversation(record, location, reference)
        thinking_cells = self._cells(record, "thinking", location)
        column_thinking = _join_paragraphs(to_multiline_text(cell.value, cell.location) for cell in thinking_cells)
        problem_turns = _problem_turns(history)
        solution = answer.text if answer.is_assistant and not answer.calls_tool else ""
        text = Text(
            problem=clean_text(_join_paragraphs(problem_turns), location),
            thinking=clean_text(self._choose_thinking(answer.thinking, column_thinking), location),
            solution=clean_text(solution, location),
        )
        turns = tuple(strip_keeping_indent(turn.replace("\r\n", "\n")) for turn in problem_turns if turn.strip())
        return Row(
            text,
            location,
            self.usage,
            turns=turns if len(turns) > 1 else (),
            counter_name=_tool_counter(history, answer),
        )

    def _read_conversation(self, record: Mapping[str, Any], location: str, reference: str) -> tuple[list[Turn], Turn]:
        """Read any record as a conversation. Return the problem's turns and the turn that answers them."""
        no_answer = Turn("assistant", "")
        if "messages" in self.paths:
            messages = self._read_turns(record, "messages", location)
            if messages and messages[-1].is_assistant:
                return messages[:-1], messages[-1]
            return [] if self.columns.needs_solution else messages, no_answer
        history = self._read_turns(record, "problem", location)
        answers = [Turn("assistant", reference)] if reference else self._read_turns(record, "solution", location)
        if not answers:
            return history, no_answer
        # The model generates only the last turn, so any earlier turns of the solution become part of the problem.
        return history + answers[:-1], answers[-1]

    def _read_turns(self, record: Mapping[str, Any], role: str, location: str) -> list[Turn]:
        """Read a role's cells as turns. The cells that are not conversations are joined into one last turn."""
        turns = []
        texts = []
        for cell in self._cells(record, role, location):
            may_be_json = role == "messages" or normalize_name(cell.path[0]) in _COLUMNS_WITH_CONVERSATIONS
            value = parse_nested(cell.value) if may_be_json else cell.value
            if role == "messages" or is_conversation(value):
                turns += read_turns(value, cell.location)
            elif role == "problem":
                texts.append(to_multiline_text(cell.value, cell.location))
            else:
                texts.append(to_text(cell.value, cell.location))
        if texts:
            speaker = "user" if role == "problem" else "assistant"
            turns.append(Turn(speaker, _join_paragraphs(texts)))
        return turns

    def _choose_thinking(self, from_answer: str, from_column: str) -> str:
        """Choose between the thinking inside the answer and the thinking in a separate column.

        The column has priority if --columns.thinking names it, and the answer has priority if it was only detected.
        """
        if self.columns.thinking == "":
            return ""
        if self.columns.thinking is not None:
            return from_column or from_answer
        if from_column.casefold() in _REASONING_SETTINGS and dict(self.usage.used)["thinking"] != "thinking":
            return from_answer
        return from_answer or from_column


def _problem_turns(history: list[Turn]) -> list[str]:
    """Return the text of each turn, with the last user message and all later turns joined into one."""
    user_indices = [index for index, turn in enumerate(history) if turn.is_user]
    last_question = user_indices[-1] if user_indices else len(history) - 1
    texts = [turn.text for turn in history]
    return [*texts[:last_question], _join_paragraphs(texts[last_question:])]


def _tool_counter(history: list[Turn], answer: Turn) -> str | None:
    """Return the counter that a conversation with tool calls adds to, or None if it has no tool calls."""
    if answer.calls_tool:
        return "tool_answers"
    if any(turn.calls_tool for turn in history):
        return "tool_history"
    return None


def _join_paragraphs(texts: Iterable[str]) -> str:
    """Join the non-blank texts, with a blank line between them."""
    return "\n\n".join(strip_keeping_indent(text) for text in texts if text.strip())
