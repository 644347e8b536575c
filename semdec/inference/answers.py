"""From the ids that a search has written to an answer's texts: whole, cut at a stop text, or piece by piece."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from math import nan

import numpy as np

from semdec.frozen.vocabulary import Vocabulary
from semdec.hashing import hashed
from semdec.inference.generator import Hypothesis
from semdec.settings.commands import Decoding


@dataclass(frozen=True)
class Answer:
    thinking: str
    solution: str
    finished: bool
    """False if the token limit ended it, and not its own EOS or a stop text."""
    log_probability: float = field(default=nan, compare=False)
    """Of all its tokens with the EOS or the stop text, in nats, whatever the temperature."""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.thinking, self.solution)))


@dataclass(frozen=True)
class AnswerReader:
    vocabulary: Vocabulary
    stops: Sequence[str] = ()
    """A solution ends before the first of these that it has."""

    def answer(self, written: Hypothesis) -> Answer:
        ids = written.ids
        if self.has_stopped(ids):  # how much further the search went depends on the hardware, and must not show
            ids = ids[: bisect_left(range(len(ids)), True, key=lambda length: self.has_stopped(ids[:length]))]
        thinking, solution = self._texts(ids)
        end = self._stop_in(solution)
        finished = end is not None or ids[-1] == self.vocabulary.ids.eos
        return Answer(thinking, solution[:end], finished, written.totals[len(ids) - 1])

    def has_stopped(self, ids: Sequence[int]) -> bool:
        return bool(self.stops) and self._stop_in(self._texts(ids)[1]) is not None

    def pieces(self, growing: Iterable[list[int]]) -> Generator[str, None, Answer]:
        """Texts that add up to `str(answer)`, from its ids after each token. What may yet change is held back."""
        given, ids = "", list[int]()
        for ids in growing:
            if self.has_stopped(ids):
                break
            text = "\n\n".join(filter(None, self._texts(self.vocabulary.without_open_marker(ids))))
            sure = text[: self._stop_in(text) if not self._texts(ids)[1] else None].rstrip("\ufffd\b")
            if begun := [n for stop in self.stops for n in range(1, len(stop)) if sure.endswith(stop[:n])]:
                sure = sure[: -max(begun)]
            if len(sure := sure.rstrip()) > len(given) and sure.startswith(given):
                yield sure[len(given) :]
                given = sure
        answer = self.answer(Hypothesis(tuple(ids), (nan,) * len(ids)))
        if rest := str(answer)[len(given) :]:
            yield rest
        return answer

    def _texts(self, ids: Sequence[int]) -> tuple[str, str]:
        finished = bool(ids) and ids[-1] == self.vocabulary.ids.eos
        return self.vocabulary.read_target(list(ids[:-1] if finished else ids), finished)

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stops if stop in text), default=None)


def answer_seeds(problems: Sequence[int], decoding: Decoding, seen: Counter[int] | None = None) -> np.ndarray:
    """(B, num_answers), from the problems' hashes. One that is repeated, or was `seen`, gets its next answers."""
    seen, firsts = Counter() if seen is None else seen, []
    for problem in problems:
        firsts.append(seen[problem])
        seen[problem] += decoding.num_answers
    numbers = np.array(firsts, int)[:, None] + np.arange(decoding.num_answers)
    return hashed(decoding.seed % 2**64, np.array(problems, np.uint64)[:, None], numbers)
