"""Turning generated token ids into the text of an answer, all at once or piece by piece."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from math import nan
from typing import Any

import numpy as np

from semdec.frozen.vocabulary import Vocabulary
from semdec.hashing import hash_integers
from semdec.inference.ctc.words import Word
from semdec.inference.generator import Hypothesis
from semdec.metrics.normalization import join_words, split_words
from semdec.settings.decoding import Decoding


@dataclass(frozen=True)
class Answer:
    """An `Answer` is the text that a model generated for one problem: its thinking, if any, and its solution."""

    thinking: str
    solution: str
    finished: bool
    """Whether the answer ended at its EOS or at a stop text. It is False if the token limit ended the answer."""
    log_probability: float = field(default=nan, compare=False)
    """The log-probability of all tokens, including the EOS or the stop text, in nats. It ignores the temperature.

    With a CTC head, it is what `TrainedModel.score` gives the whole text. A long recording's pieces are summed.
    """
    words: tuple[Word, ...] | None = field(default=None, compare=False, repr=False)
    """The solution's words, with their times and probabilities, if a CTC head's search found them."""
    choices: dict[str, float] | None = field(default=None, compare=False, repr=False)
    """The probability of each choice among them all, likeliest first, if the answer comes from a list."""

    def __str__(self) -> str:
        return _join(self.thinking, self.solution)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that this answer has, as `semdec generate --json` prints them."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def join_answers(pieces: Sequence[Answer]) -> Answer:
    """Return the answer to a long recording, given those to its pieces."""
    if len(pieces) == 1:
        return pieces[0]
    return Answer(
        thinking="",
        solution=join_words([piece.solution for piece in pieces]),
        finished=all(piece.finished for piece in pieces),
        log_probability=sum((piece.log_probability for piece in pieces), 0.0),
        words=tuple(word for piece in pieces for word in piece.words or ()),
    )


def stream_pieces(pieces: Iterable[Answer]) -> Generator[str, None, Answer]:
    """Yield texts that add up to that of the joined answers, and then return the joined answer."""
    seen: list[Answer] = []
    for piece in pieces:
        if piece.solution:
            last = seen[-1].solution if seen else ""
            yield join_words([last, piece.solution])[len(last) :] if last else piece.solution
        seen.append(piece)
    return join_answers(seen)


@dataclass(frozen=True)
class AnswerParser:
    """An `AnswerParser` detokenizes generated ids, separates the thinking from the solution, and applies stop texts."""

    vocabulary: Vocabulary
    stops: Sequence[str] = ()
    """The stop texts. A solution is cut just before the earliest stop text that it contains."""

    def parse(self, hypothesis: Hypothesis, extent: tuple[float, float] | None = None) -> Answer:
        """Return the `Answer` for a finished hypothesis. Its words need `extent`, the problem's start and end."""
        ids = self._cut_after_stop(hypothesis.ids)
        thinking, solution = self.detokenize(ids)
        stop_index = self._find_stop(solution)
        is_whole = stop_index is None and ids[-1] == self.vocabulary.ids.eos
        words = None
        if extent and hypothesis.words is not None:
            count = None if is_whole else len(split_words(solution[:stop_index]))
            words = tuple(word.placed_in(*extent) for word in hypothesis.words[:count])
        return Answer(
            thinking=thinking,
            solution=solution[:stop_index],
            finished=is_whole or stop_index is not None,
            log_probability=hypothesis.cumulative_log_probs[len(ids) - 1],
            words=words,
        )

    def has_stopped(self, ids: Sequence[int]) -> bool:
        """Return whether the solution in these ids contains a stop text."""
        if not self.stops:
            return False
        _, solution = self.detokenize(ids)
        return self._find_stop(solution) is not None

    def stream_text(self, partial_answers: Iterable[list[int]]) -> Generator[str, None, Answer]:
        """Yield pieces of text that add up to `str(answer)`, and then return the answer.

        `partial_answers` gives all the ids so far after each new token. Text that may still change is held back.
        """
        yielded = ""
        ids: list[int] = []
        for ids in partial_answers:
            if self.has_stopped(ids):
                break
            text = self._stable_text(ids)
            if len(text) > len(yielded) and text.startswith(yielded):
                yield text[len(yielded) :]
                yielded = text

        answer = self.parse(Hypothesis(tuple(ids), cumulative_log_probs=(nan,) * len(ids)))
        remainder = str(answer)[len(yielded) :]
        if remainder:
            yield remainder
        return answer

    def _stable_text(self, ids: list[int]) -> str:
        """Return the beginning of a partial answer's text that no later token can change."""
        thinking, solution = self.detokenize(ids)
        text = _join(thinking, solution)
        if not solution:
            # The thinking becomes the solution if the answer ends with no marker between the two. Stops then apply.
            text = text[: self._find_stop(text)]

        # The end of the text may be the beginning of a stop text.
        overlaps = [length for stop in self.stops for length in range(1, len(stop)) if text.endswith(stop[:length])]
        if overlaps:
            text = text[: -max(overlaps)]
        return text.rstrip()

    def _cut_after_stop(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Drop the ids after the token that completes a stop text.

        How far a search runs past a stop text depends on the hardware, and must not affect the answer.
        """
        if not self.has_stopped(ids):
            return ids
        shortest_length = bisect_left(range(len(ids)), True, key=lambda length: self.has_stopped(ids[:length]))
        return ids[:shortest_length]

    def detokenize(self, ids: Sequence[int]) -> tuple[str, str]:
        """Return the thinking and the solution in these ids."""
        ends_in_eos = bool(ids) and ids[-1] == self.vocabulary.ids.eos
        return self.vocabulary.decode_target(list(ids[:-1] if ends_in_eos else ids), ends_in_eos)

    def _find_stop(self, text: str) -> int | None:
        """Return the index of the earliest stop text in `text`, or None if it has none."""
        return min((text.index(stop) for stop in self.stops if stop in text), default=None)


def answer_seeds(problems: Sequence[int], decoding: Decoding, seen: Counter[int] | None = None) -> np.ndarray:
    """Return a sampling seed for each answer, (len(problems), num_answers), given the hashes of the problems.

    A seed depends on the problem and on how many answers it has had already, so a repeated problem gets new answers.
    `seen` carries these counts from one call to the next, and is updated in place.
    """
    answer_counts = Counter[int]() if seen is None else seen
    first_indices = []
    for problem_hash in problems:
        first_indices.append(answer_counts[problem_hash])
        answer_counts[problem_hash] += decoding.num_answers
    answer_indices = np.array(first_indices, int)[:, None] + np.arange(decoding.num_answers)
    return hash_integers(decoding.seed % 2**64, np.array(problems, np.uint64)[:, None], answer_indices)


def _join(thinking: str, solution: str) -> str:
    return "\n\n".join(part for part in (thinking, solution) if part)
