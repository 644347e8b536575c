"""`semdec generate`: reads problems from the command line, a file or a pipe, and prints a loaded model's answers."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError, pluralize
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
) -> int:
    """Answer the problems in `texts` and in `settings.file`, and return how many of them could not be read.

    Each of those gets an error in place of its answers. A blank line of the file gets an empty answer.
    """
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

    if not printer.finished and not printer.num_refused:
        raise _no_problem()
    if unfinished := printer.finished[False]:
        log.warning(f"{unfinished} of {printer.finished.total()} answers reached the token limit before their end.")
    if printer.num_refused and printer.finished:
        log.error(f"{pluralize(printer.num_refused, 'problem')} could not be read. The others were answered.")
    return printer.num_refused


class _AnswerPrinter:
    """Answers groups of rows as they arrive. The answers do not depend on how the rows are grouped."""

    def __init__(self, model: TrainedModel, settings: GenerateConfig, as_json: bool, shows_problems: bool) -> None:
        self._model = model
        self._settings = settings
        self._as_json = as_json
        self._shows_problems = shows_problems
        self._sampling = SamplingState(settings.seed)
        self._decoding = replace(settings.decoding(), seed=self._sampling.seed)
        self._options: dict[str, Any] = {
            "max_new_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": self._sampling,
            "stop": settings.stop,
            "start": settings.start,
            "lm": settings.lm,
        }
        self.streams = sys.stdout.isatty() and not as_json and self._decoding.beams == settings.num_answers == 1
        """Whether a problem that arrives alone has its answer printed piece by piece."""
        self.finished = Counter[bool]()
        """How many answers have ended by themselves (True), and how many at the token limit (False)."""
        self.num_refused = 0
        """How many problems have had an error in place of their answers."""

    def answer(self, rows: list[Row]) -> None:
        if stream := self._open_stream(rows):
            self._print_text(rows[0], self._count_when_done(stream))
            return
        results = iter(self._generate([row for row in rows if not _is_blank(row)]))
        for row in rows:
            if _is_blank(row):
                self._print_answers(row, [_BLANK_ANSWER] * self._settings.num_answers)
            elif isinstance(result := next(results), SemdecError):
                self.num_refused += 1
                self._print_error(row, result)
            else:
                self.finished.update(answer.finished for answer in result)
                self._print_answers(row, result)

    def _open_stream(self, rows: list[Row]) -> Generator[str, None, Answer] | None:
        """Begin the answer to a row that arrives alone, or return None if these rows' answers are not streamed."""
        if self.streams and len(rows) == 1 and not _is_blank(rows[0]) and not rows[0].features:
            with suppress(SemdecError):  # `_generate` meets the error again, and finds out whether it is the row's
                return self._model.stream(rows[0], **self._options)
        return None

    def _generate(self, rows: list[Row]) -> Sequence[list[Answer] | SemdecError]:
        """Return each row's answers, or its error."""
        if not rows:
            return []
        settings = self._settings
        features = [row.features for row in rows if row.features]
        if not features:
            return self._model.answer_rows(
                rows, self._decoding, self._sampling, settings.batch_size, settings.stop, settings.start, settings.lm
            )
        a = [row.a for row in features if row.a is not None]
        b = [row.b for row in features if row.b is not None]
        count = settings.num_answers
        answers = self._model.decode(
            a or None,
            b or None,
            batch_size=settings.batch_size,
            beams=self._decoding.beams,
            num_answers=count,
            **self._options,
        )
        return [answers[first : first + count] for first in range(0, len(answers), count)]

    def _print_answers(self, row: Row, answers: list[Answer]) -> None:
        for answer in answers:
            if self._as_json:
                print(json.dumps({"problem": row.label, **asdict(answer)}), flush=True)
            else:
                self._print_text(row, [str(answer)])

    def _print_error(self, row: Row, error: SemdecError) -> None:
        log.error(error)
        if self._as_json:
            print(json.dumps({"problem": row.label, "error": str(error)}), flush=True)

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
