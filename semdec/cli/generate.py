"""`semdec generate`: reads problems from the command line, a file or a pipe, and prints a loaded model's answers."""

import logging
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from semdec.cli.writers import CsvWriter, JsonWriter, SubtitleWriter, TextWriter, Writer
from semdec.errors import SemdecError, pluralize
from semdec.inference.answers import Answer
from semdec.inference.loaded_model import LoadedModel, RowResult
from semdec.inference.options import AnswerOptions
from semdec.inputs.columns import Columns
from semdec.inputs.line_files import read_each_line
from semdec.inputs.pipes import is_pipe, stream_problems
from semdec.inputs.problem_files import read_problems
from semdec.inputs.rows import Row
from semdec.settings.commands import GenerateConfig
from semdec.shards.samples import Text

log = logging.getLogger("semdec")

_BLANK_ANSWER = Answer(thinking="", solution="", finished=True, log_probability=0.0)


def print_answers(
    run: str, texts: list[str], settings: GenerateConfig, columns: Columns, trust_remote_code: bool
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
    if pipe and columns.keep:  # the header of a table needs the first rows
        file_rows = next(pipe, [])
    if columns.keep and not any(row.metadata for row in file_rows):
        raise SemdecError(
            f"--columns.keep is {columns.keep!r}, and the problems come from no table with that column.",
            "Give such a table as --file. For a table of the answers alone, pass --csv.",
        )
    if settings.srt and (pipe or len(argument_rows + file_rows) * settings.num_answers > 1):
        raise SemdecError("--srt writes the subtitles of one recording.", "Give one, and ask for one answer.")
    options = _answer_options(settings)

    model = LoadedModel(run, trust_remote_code, settings.best, settings.precision)
    if settings.srt and not model.hears_words:
        raise SemdecError(f"--srt needs word times, and {run} has no CTC search over sound.", "Leave it out.")
    writer = _choose_writer(model, settings, columns, file_rows, has_one_problem=len(texts) == 1 and not file)
    printer = _AnswerPrinter(model, options, writer)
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


def _answer_options(settings: GenerateConfig) -> AnswerOptions:
    choices = None
    if settings.choices:
        choices = [row.text.problem for row in read_each_line(Path(settings.choices)) if row.text.problem]
    return AnswerOptions.of(
        seed=settings.seed,
        max_new_tokens=settings.max_new_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        stop=settings.stop,
        start=settings.start,
        lm=settings.lm,
        beams=settings.beams or 1,
        num_answers=settings.num_answers,
        batch_size=settings.batch_size,
        choices=choices,
    )


def _choose_writer(
    model: LoadedModel, settings: GenerateConfig, columns: Columns, first_rows: list[Row], has_one_problem: bool
) -> Writer:
    if settings.json:
        return JsonWriter()
    if settings.srt:
        return SubtitleWriter()
    if settings.csv or columns.keep:
        return CsvWriter(first_rows, model.info.text.marker is not None, has_choices=bool(settings.choices))
    return TextWriter(shows_problems=not has_one_problem or settings.num_answers > 1)


class _AnswerPrinter:
    """Answers groups of rows as they arrive. The answers do not depend on how the rows are grouped."""

    def __init__(self, model: LoadedModel, options: AnswerOptions, writer: Writer) -> None:
        self._model = model
        self._options = options
        self._writer = writer
        self._num_answers = options.num_answers
        is_for_terminal = isinstance(writer, TextWriter) and sys.stdout.isatty()
        self.streams = is_for_terminal and options.has_one_beam and not model.hears_words
        """Whether a problem that arrives alone has its answer printed token by token."""
        self.finished = Counter[bool]()
        """How many answers have ended by themselves (True), and how many at the token limit (False)."""
        self.num_refused = 0
        """How many problems have had an error in place of their answers."""

    def answer(self, rows: list[Row]) -> None:
        if stream := self._open_stream(rows):
            assert isinstance(self._writer, TextWriter)
            self._writer.write_lines(rows[0], self._count_when_done(stream))
            return
        results = iter(self._generate([row for row in rows if not _is_blank(row)]))
        for row in rows:
            if _is_blank(row):
                for _ in range(self._num_answers):
                    self._writer.write(row, [_BLANK_ANSWER])
            else:
                self._print(row, next(results))

    def _open_stream(self, rows: list[Row]) -> Generator[str, None, Answer] | None:
        """Begin the answer to a row that arrives alone, or return None if these rows' answers are not streamed."""
        if self.streams and len(rows) == 1 and not _is_blank(rows[0]) and not rows[0].features:
            with suppress(SemdecError):  # `_generate` meets the error again, and finds out whether it is the row's
                return self._model.stream(rows[0], self._options)
        return None

    def _generate(self, rows: list[Row]) -> Sequence[RowResult]:
        features = [row.features for row in rows if row.features]
        if not features:
            return self._model.answer_rows(rows, self._options, sets_aside=True) if rows else []
        a = [row.a for row in features if row.a is not None]
        b = [row.b for row in features if row.b is not None]
        return self._model.answer(self._model.contexts.from_features(a or None, b or None), self._options)

    def _print(self, row: Row, result: RowResult) -> None:
        if isinstance(result, SemdecError):
            self._refuse(row, result)
        elif isinstance(result, list):
            for answer in result:
                self.finished[answer.finished] += 1
                self._writer.write(row, [answer])
        else:
            try:
                self._writer.write(row, self._count_pieces(result))
            except SemdecError as error:  # a long recording is decoded as it is answered
                self._refuse(row, error)

    def _count_pieces(self, pieces: Iterator[Answer]) -> Iterator[Answer]:
        is_finished = True
        for piece in pieces:
            is_finished &= piece.finished
            yield piece
        self.finished[is_finished] += 1

    def _refuse(self, row: Row, error: SemdecError) -> None:
        self.num_refused += 1
        log.error(error)
        self._writer.write_error(row, error)

    def _count_when_done(self, stream: Generator[str, None, Answer]) -> Iterator[str]:
        answer = yield from stream
        self.finished[answer.finished] += 1
        yield "\n"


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
