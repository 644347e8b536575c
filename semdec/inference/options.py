"""The options of one call that answers problems, as `TrainedModel` and `semdec generate` both collect them."""

import secrets
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from semdec.inputs.arguments import Texts
from semdec.settings.decoding import Decoding


class SamplingState:
    """A seed, with the number of answers that each problem has been given so far.

    Several groups of problems that share one state get the samples that they would get together. In particular, a
    problem that comes again gets new answers.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = secrets.randbits(63) if seed is None else seed
        self.answers_so_far = Counter[int]()


@dataclass(frozen=True)
class AnswerOptions:
    """`TrainedModel.generate` describes these."""

    decoding: Decoding
    sampling: SamplingState
    batch_size: int = 32
    stop: Texts | None = None
    start: Texts | None = None
    lm: str | Path | None = None
    choices: Texts | None = None
    num_chosen: int = 1
    """How many of the likeliest choices are a problem's answers."""

    @staticmethod
    def of(
        *,
        seed: int | None,
        max_new_tokens: int | None,
        temperature: float,
        top_p: float,
        stop: Texts | None,
        start: Texts | None,
        lm: str | Path | None,
        beams: int = 1,
        num_answers: int = 1,
        batch_size: int = 32,
        choices: Texts | None = None,
    ) -> "AnswerOptions":
        sampling = SamplingState(seed)
        # Choices are ranked and not searched for, so several answers need neither beams nor a temperature.
        num_searched, num_chosen = (num_answers, 1) if choices is None else (1, num_answers)
        decoding = Decoding(max_new_tokens, temperature, top_p, sampling.seed, beams, num_searched)
        return AnswerOptions(decoding, sampling, batch_size, stop, start, lm, choices, num_chosen)

    @property
    def num_answers(self) -> int:
        return self.decoding.num_answers if self.choices is None else self.num_chosen

    @property
    def has_one_beam(self) -> bool:
        """Whether each token of the one answer is final as soon as it is generated."""
        return self.decoding.beams == self.num_answers == 1 and self.choices is None
