"""`semdec generate`: answers to the problems of a command line and of a file."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from semdec.errors import SemdecError
from semdec.inference.decoding import Answer
from semdec.inference.model import fitted_problems, load
from semdec.inputs.columns import Columns
from semdec.inputs.pipes import spooled
from semdec.inputs.sources import read_problems
from semdec.settings.using import GenerateConfig

log = logging.getLogger("semdec")


def answer_all(
    run: str, texts: list[str], settings: GenerateConfig, columns: Columns, trust_remote_code: bool
) -> list[tuple[str, Answer]]:
    """Each answer beside its problem, or the place of its features. A blank line gets an empty one."""
    with ExitStack() as cleanup:
        columns = replace(columns, needs_solution=False)
        rows = [*read_problems(spooled(settings.file, columns, cleanup), columns)] if settings.file else []
    features = [row.features.arrays() for row in rows if row.features]
    if features and texts:
        raise SemdecError("there are both texts and features to answer.", "Give them in two commands.")
    problems = texts + [row.where if row.features else row.text.problem for row in rows]
    if not texts and not any(problems):
        raise SemdecError("there is no problem to answer.", "Give some in quotes, or a --file with one on each line.")

    model = load(run, trust_remote_code=trust_remote_code, best=settings.best, precision=settings.precision)
    options: dict[str, Any] = asdict(settings.decoding()) | {"batch_size": settings.batch_size, "seed": settings.seed}
    if features:
        a, b = ([row[role] for row in features if role in row] for role in ("data_a", "data_b"))
        answers = model.decode(a or None, b or None, **options)
    else:
        answers = model.generate(texts + fitted_problems(model, [row for row in rows if row.text.problem]), **options)
    if unfinished := sum(not answer.finished for answer in answers):
        log.warning(f"{unfinished} of {len(answers)} answers reached the token limit before their end.")
    written, empty = iter(answers), Answer("", "", True, 0.0)
    return [(one, next(written) if one else empty) for one in problems for _ in range(settings.num_answers)]
