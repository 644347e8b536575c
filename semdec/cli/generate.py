"""`semdec generate`: reads problems from the command line, a file or a pipe, and prints a loaded model's answers."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError
from semdec.inference.answers import Answer
from semdec.inference.model import SamplingState, TrainedModel, load
from semdec.inputs.columns import Columns
from semdec.inputs.pipes import is_pipe, stream_problems
from semdec.inputs.problem_files import read_problems
from semdec.inputs.rows import Row
from semdec.settings.commands import GenerateConfig
from semdec.shards.samples import Text
from semdec.terminal import escape_control_characters

log = logging.getLogger("semdec")

_BLANK_ANSWER = Answer(thinking="", solution="", finished=True, log_probability=0.0)


def print_answers(
    run: str, texts: list[str], settings: GenerateConfig, columns: Columns, trust_remote_code: bool, as_json: bool
) -> None:
    """Answer the problems in `texts` and in `settings.file`. A blank line of the file gets an empty answer."""
    columns = replace(columns, needs_solution=False)
    file = settings.file
    pipe = stream_problems(file, columns) if file and is_pipe(file) else None
    argument_rows = _argument_rows(texts)
    file_rows = _file_rows(file, columns) if file and not pipe else []
    if argument_rows and any(row.features for row in file_rows):
        raise SemdecError("there are both texts and features to answer.", "Give them in two commands.")
    if not pipe and all(map(_is_blank, argument_rows + file_rows)):
        raise _no_problem()

    model = load(run, trust_remote_code=trust_remote_code, best=settings.best, precision=settings.precision)
    has_one_answer = len(texts) == settings.num_answers == 1 and not file
    printer = _AnswerPrinter(model, settings, as_json, shows_problems=not has_one_answer)
    argument_groups = [[row] for row in argument_rows] if printer.streams else [argument_rows]
    for rows in chain(argument_groups, [file_rows], pipe or ()):
        printer.answer(rows)

    if not printer.finished:
        raise _no_problem()
    if unfinished := printer.finished[False]:
        log.warning(f"{unfinished} of {printer.finished.total()} answers reached the token limit before their end.")


class _AnswerPrinter:
    """Answers groups of rows as they arrive. The answers do not depend on how the rows are grouped."""

    def __init__(self, model: TrainedModel, settings: GenerateConfig, as_json: bool, shows_problems: bool) -> None:
        self._model = model
        self._settings = settings
        self._as_json = as_json
        self._shows_problems = shows_problems
        self._beams = settings.decoding().beams
        self._options: dict[str, Any] = {
            "max_new_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": SamplingState(settings.seed),
            "stop": settings.stop,
            "start": settings.start,
        }
        self.streams = sys.stdout.isatty() and not as_json and self._beams == settings.num_answers == 1
        """Whether a problem that arrives alone has its answer printed piece by piece."""
        self.finished = Counter[bool]()
        """How many answers have ended by themselves (True), and how many at the token limit (False)."""

    def answer(self, rows: list[Row]) -> None:
        if self.streams and len(rows) == 1 and not _is_blank(rows[0]) and not rows[0].features:
            self._print_text(rows[0], self._count_when_done(self._model.stream(rows[0], **self._options)))
            return
        answers = iter(self._generate([row for row in rows if not _is_blank(row)]))
        for row in rows:
            for _ in range(self._settings.num_answers):
                answer = _BLANK_ANSWER if _is_blank(row) else next(answers)
                if self._as_json:
                    print(json.dumps({"problem": row.label, **asdict(answer)}), flush=True)
                else:
                    self._print_text(row, [str(answer)])

    def _generate(self, rows: list[Row]) -> list[Answer]:
        if not rows:
            return []
        settings = self._settings
        options: dict[str, Any] = dict(
            self._options, batch_size=settings.batch_size, beams=self._beams, num_answers=settings.num_answers
        )
        if features := [row.features for row in rows if row.features]:
            a = [row.a for row in features if row.a is not None]
            b = [row.b for row in features if row.b is not None]
            answers = self._model.decode(a or None, b or None, **options)
        else:
            answers = self._model.generate(rows, **options)
        self.finished.update(answer.finished for answer in answers)
        return answers

    def _count_when_done(self, stream: Generator[str, None, Answer]) -> Iterator[str]:
        answer = yield from stream
        self.finished[answer.finished] += 1

    def _print_text(self, row: Row, pieces: Iterable[str]) -> None:
        header, footer = ([f"> {row.label}\n"], ["\n\n"]) if self._shows_problems else ([], ["\n"])
        for piece in chain(header, pieces, footer):
            print(escape_control_characters(piece), end="", flush=True)


def _argument_rows(texts: list[str]) -> list[Row]:
    rows = [Row(Text(text, "", ""), f"problem {number}") for number, text in enumerate(texts, 1)]
    for row in rows:
        if not row.text.problem.strip():
            raise SemdecError(f"{row.location} is empty.", "Leave it out.")
    return rows


def _file_rows(file: str, columns: Columns) -> list[Row]:
    folder = Path(file).parent
    return [replace(row, folder=folder) for row in read_problems(file, columns)]


def _is_blank(row: Row) -> bool:
    return not (row.non_text_problem or row.text.problem)


def _no_problem() -> SemdecError:
    return SemdecError("there is no problem to answer.", "Give some in quotes, or a --file with one on each line.")
