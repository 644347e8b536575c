"""The output formats of `semdec generate`: plain text, JSON lines, CSV and subtitles."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from tqdm import tqdm

from semdec.cli.subtitles import subtitle_cues
from semdec.errors import SemdecError
from semdec.inference.answers import Answer, join_answers
from semdec.inputs.rows import Row
from semdec.terminal import escape_control_characters

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class Writer(Protocol):
    """A `Writer` prints answers to standard output."""

    def write(self, row: Row, pieces: Iterable[Answer]) -> None:
        """Print one answer. That of a long recording arrives in pieces, and any other as a single one."""

    def write_error(self, row: Row, error: SemdecError) -> None:
        """Mark the place of a problem that has no answer, if the format can. Standard error has the message."""


class TextWriter:
    """A `TextWriter` prints each answer under its problem, and a long recording's with a line for each piece."""

    def __init__(self, shows_problems: bool) -> None:
        self._shows_problems = shows_problems

    def write(self, row: Row, pieces: Iterable[Answer]) -> None:
        lines = (f"{piece}\n" for piece in pieces)
        self.write_lines(row, chain([next(lines, "\n")], lines))

    def write_lines(self, row: Row, texts: Iterable[str]) -> None:
        """Print texts as they come. The last must end its line."""
        header, footer = ([f"> {row.label}\n"], ["\n"]) if self._shows_problems else ([], [])
        for text in chain(header, texts, footer):
            _print(text)

    def write_error(self, row: Row, error: SemdecError) -> None:
        pass


class JsonWriter:
    def write(self, row: Row, pieces: Iterable[Answer]) -> None:
        values = join_answers(list(pieces)).as_dict()
        if values["log_probability"] == -math.inf:  # a choice that is too long for its clip, which JSON cannot say
            values["log_probability"] = None
        self._write_record(row, values)

    def write_error(self, row: Row, error: SemdecError) -> None:
        self._write_record(row, {"error": str(error)})

    def _write_record(self, row: Row, values: dict[str, object]) -> None:
        record = {"problem": row.label, **values}
        print(json.dumps(record | _kept_columns(row, _JSON_KEYS)), flush=True)


_JSON_KEYS = "problem", "thinking", "solution", "finished", "log_probability", "words", "choices", "error"


class CsvWriter:
    """A `CsvWriter` prints a table with a row for each answer. It has the kept columns of all of `first_rows`."""

    def __init__(self, first_rows: Iterable[Row], has_thinking: bool, has_choices: bool) -> None:
        results = ["thinking"] * has_thinking + ["solution"] + (["probability"] if has_choices else ["finished"])
        self._own_columns = ["problem", *results, "log_probability", "error"]
        kept = dict.fromkeys(name for row in first_rows for name in _kept_columns(row, self._own_columns))
        columns = ["problem", *kept, *self._own_columns[1:]]
        self._writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
        self._writer.writerow({name: _as_cell(name) for name in columns})

    def write(self, row: Row, pieces: Iterable[Answer]) -> None:
        answer = join_answers(list(pieces))
        self._write_record(row, vars(answer) | {"probability": answer.choices and answer.choices[answer.solution]})

    def write_error(self, row: Row, error: SemdecError) -> None:
        self._write_record(row, {"error": str(error)})

    def _write_record(self, row: Row, values: dict[str, object]) -> None:
        record = {"problem": row.label, **values} | _kept_columns(row, self._own_columns)
        self._writer.writerow({name: _as_cell(x) if isinstance(x, str) else x for name, x in record.items()})
        sys.stdout.flush()


class SubtitleWriter:
    def write(self, row: Row, pieces: Iterable[Answer]) -> None:
        for cue in subtitle_cues(word for piece in pieces for word in piece.words or ()):
            _print(cue)

    def write_error(self, row: Row, error: SemdecError) -> None:
        pass


def _kept_columns(row: Row, taken_names: Iterable[str]) -> dict[str, str]:
    """Return the values of `--columns.keep`. A column gets a prefix if its name clashes with a result."""
    return {f"kept_{name}" if name in taken_names else name: value for name, value in row.metadata.items()}


def _as_cell(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _print(text: str) -> None:
    with tqdm.external_write_mode():  # this moves a progress bar out of the way
        print(escape_control_characters(text), end="", flush=True)
