"""`semdec generate`: answers to the problems of a command line, a file or a pipe."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inference.answers import Answer
from semdec.inference.model import TrainedModel, load, seed_or_random
from semdec.inference.reading import Problems
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import read_problems
from semdec.inputs.media import Media
from semdec.inputs.pipes import arriving_problems, is_pipe
from semdec.inputs.rows import Row
from semdec.settings.commands import GenerateConfig
from semdec.shards.manifest import NOUNS, MediaKind
from semdec.shards.samples import Text

log = logging.getLogger("semdec")


def answer_all(
    run: str, texts: list[str], settings: GenerateConfig, columns: Columns, trust_remote_code: bool, streams: bool
) -> Iterator[tuple[str, Answer | Iterator[str]]]:
    """Each answer beside its problem, its file's path, or the place of its features. A blank line gets an empty one.

    If it `streams`, a problem that comes alone gets its answer in pieces.
    """
    columns, file = replace(columns, needs_solution=False), settings.file
    given = [Row(Text(text, "", ""), f"problem {number}") for number, text in enumerate(texts, 1)]
    if blank := next((row for row in given if not row.text.problem.strip()), None):
        raise SemdecError(f"{blank.where} is empty.", "Leave it out.")
    rows = list(read_problems(file, columns)) if file and not is_pipe(file) else []
    if texts and any(row.features for row in rows):
        raise SemdecError("there are both texts and features to answer.", "Give them in two commands.")
    piped = arriving_problems(file, columns) if file and is_pipe(file) else None
    no_problem = SemdecError(
        "there is no problem to answer.", "Give some in quotes, or a --file with one on each line."
    )
    if not piped and not any(map(_is_problem, given + rows)):
        raise no_problem

    model = load(run, trust_remote_code=trust_remote_code, best=settings.best, precision=settings.precision)
    if kind := model._reader.kind:  # a text is then a path
        given, rows = _as_files(given, kind, Path()), _as_files(rows, kind, Path(file or "").parent)
        piped = piped and (_as_files(some, kind, Path()) for some in piped)
    session = _Session(model, replace(settings, seed=seed_or_random(settings.seed)))
    for group in chain([[row] for row in given] if streams else [given], [rows], piped or ()):
        if streams and len(group) == 1 and _is_problem(group[0]) and not group[0].features:
            yield _shown(group[0]), session.stream(group)
        else:
            yield from session.write(group)
    if not session.finished:
        raise no_problem
    if unfinished := session.finished[False]:
        log.warning(f"{unfinished} of {session.finished.total()} answers reached the token limit before their end.")


class _Session:
    """Rows get the answers that they would get in one call, however they are grouped."""

    def __init__(self, model: TrainedModel, settings: GenerateConfig) -> None:
        self._model, self._settings, self.finished = model, settings, Counter[bool]()
        self._options = settings.stop, settings.start, Counter[int]()

    def write(self, rows: list[Row]) -> Iterator[tuple[str, Answer]]:
        settings, real, answers = self._settings, list(filter(_is_problem, rows)), []
        if real:
            answers = self._model._write(self._problems(real), settings.decoding(), settings.batch_size, *self._options)
        self.finished.update(answer.finished for answer in answers)
        written, empty = iter(answers), Answer("", "", True, 0.0)
        for row in rows:
            for _ in range(settings.num_answers):
                yield _shown(row), next(written) if _is_problem(row) else empty

    def stream(self, rows: list[Row]) -> Iterator[str]:
        answer = yield from self._model._stream(self._problems(rows), self._settings.decoding(), *self._options)
        self.finished[answer.finished] += 1

    def _problems(self, rows: list[Row]) -> Problems:
        """As a build would keep them: a long conversation loses its oldest turns."""
        if features := [row.features.arrays() for row in rows if row.features]:
            a, b = ([row[role] for row in features if role in row] for role in ("data_a", "data_b"))
            return self._model._reader.of_features(a or None, b or None)
        if self._model._reader.kind:
            return self._model._reader.of([row.media for row in rows])
        if media := next((row.media for row in rows if row.media), None):
            raise SemdecError(f"{media} is {NOUNS[media.kind]}, which this model does not read.", "Name another model.")
        texts = [self._model._reader.source.latest(row.turns) if row.turns else row.text.problem for row in rows]
        for row, text in zip(rows, texts, strict=True):
            if text != row.text.problem:
                log.warning(f"{row.where} loses its oldest turns to the model's limit.")
        return self._model._reader.of(texts, [row.where for row in rows])


def _as_files(rows: list[Row], kind: MediaKind, folder: Path) -> list[Row]:
    return [
        row if row.stand_in else replace(row, media=Media.of(row.text.problem, kind, folder, row.where)) for row in rows
    ]


def _is_problem(row: Row) -> bool:
    return bool(row.stand_in or row.text.problem)


def _shown(row: Row) -> str:
    return (row.media.name or row.where) if row.media else row.where if row.features else row.text.problem
