"""Answering from a closed list: every choice is scored for every problem, and the encoder runs once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from semdec.errors import SemdecError, pluralize
from semdec.inference.answers import Answer
from semdec.inference.options import AnswerOptions
from semdec.inputs.arguments import as_texts
from semdec.models.decoder import Context
from semdec.settings.ranges import PositiveInt
from semdec.settings.validation import convert_number

_MAX_TARGETS_PER_PASS = 256

Score = Callable[[Context, Sequence[np.ndarray], np.ndarray], Tensor]
"""A function that gives the log-probabilities of targets, given the index of each one's problem in a context."""


def check_choices(options: AnswerOptions) -> tuple[list[str], int]:
    """Return the distinct choices and the number of answers. Raise if those or the other options cannot be used."""
    if options.choices is None or isinstance(options.choices, str):
        raise SemdecError("the choices are no list.", "Give a list of texts.")
    texts = list(dict.fromkeys(as_texts(options.choices, "choice")))
    num_answers = convert_number("num_answers", PositiveInt, options.num_answers)
    if len(texts) < num_answers:
        raise SemdecError(f"the list has {pluralize(len(texts), 'choice')}.", f"Give at least {num_answers}.")
    decoding = options.decoding
    search_options = {
        "a temperature": decoding.temperature,
        "beams": decoding.beams > 1,
        "max_new_tokens": decoding.max_new_tokens,
        "a stop text": options.stop,
        "a start": options.start,
        "a language model": options.lm,
    }
    for name, is_given in search_options.items():
        if is_given:
            raise SemdecError(f"choices are scored whole and not searched for, so {name} has no use.", "Leave it out.")
    return texts, num_answers


def choose(
    score: Score, context: Context, texts: list[str], targets: list[np.ndarray], num_answers: int
) -> list[list[Answer]]:
    """Return the `num_answers` likeliest choices for each problem of a context."""
    problems, choices = np.divmod(np.arange(context.layout.num_sequences * len(texts)), len(texts))
    parts = []
    for start in range(0, len(problems), _MAX_TARGETS_PER_PASS):
        part = slice(start, start + _MAX_TARGETS_PER_PASS)
        parts.append(score(context, [targets[choice] for choice in choices[part]], problems[part]))
    log_probs = torch.cat(parts).view(-1, len(texts)).double().cpu()
    if not log_probs.amax(1).isfinite().all():
        raise SemdecError("a problem has too few frames for any of the choices.", "Add a shorter one, or leave it out.")

    answers = []
    for scores, probabilities in zip(log_probs.tolist(), log_probs.softmax(1).tolist(), strict=True):
        ranking = np.argsort(np.negative(scores), kind="stable").tolist()
        by_text = {texts[index]: probabilities[index] for index in ranking}
        answers.append([Answer("", texts[i], True, scores[i], choices=by_text) for i in ranking[:num_answers]])
    return answers
