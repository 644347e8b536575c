"""A beam search over bytes, which joins a CTC head with models of tokens (Hori et al., 2018).

A text's score is CTC's log-probability, plus each model's times its weight, plus a bonus for each byte. Every step adds
one byte to every beam, so the beams that compete are equally long. The problems of a batch are searched together, and
do not affect each other.

Shapes use N for problems, M for the beams of all problems together, and C for the candidates that extend them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.inference.ctc import utf8
from semdec.inference.ctc.byte_scorer import ByteScorer
from semdec.inference.ctc.prefixes import NEVER, CtcPrefixes
from semdec.inference.ctc.token_models import TokenModel
from semdec.inference.ctc.utf8 import END, NUM_SYMBOLS

MARGIN = 10.0
"""A candidate is dropped once its score is this far below that of the last answer that the caller wants."""
CANDIDATES_PER_BEAM = 8
"""CTC chooses this many candidates for the models to score, times the number of beams."""


class WeightedModel(NamedTuple):
    model: TokenModel
    weight: float


class Transcript(NamedTuple):
    """A `Transcript` is a finished text."""

    score: float
    text: bytes
    log_probs: list[float]
    """The text's log-probability by CTC, and then by each of the models."""


@dataclass(frozen=True)
class _Beams:
    """The beams of all problems, or the candidates that extend them."""

    problems: Tensor
    ranks: Tensor
    """The index of each beam among those of its problem."""
    texts: Tensor
    """The symbols so far, (M, length)."""
    utf8_states: Tensor
    scorers: list[ByteScorer]

    def select(self, indices: Tensor, ranks: Tensor) -> "_Beams":
        scorers = [scorer.select(indices) for scorer in self.scorers]
        return _Beams(self.problems[indices], ranks, self.texts[indices], self.utf8_states[indices], scorers)


class JointSearch:
    """A `JointSearch` finds the best texts for one batch of problems."""

    def __init__(
        self, log_probs: Tensor, models: Sequence[WeightedModel], bonus: float, num_beams: int, num_answers: int = 1
    ) -> None:
        """`log_probs` (N, T, 257) comes from `CtcHead.padded_log_probs`."""
        self._num_problems = len(log_probs)
        self._device = log_probs.device
        self._ctc = CtcPrefixes(log_probs)
        self._models = models
        self._bonus = bonus
        self._num_beams = num_beams
        self._num_answers = num_answers
        self._transitions = to_device(utf8.transitions(), self._device)
        self._finished: list[list[Transcript]] = [[] for _ in log_probs]

    def run(self) -> list[list[Transcript]]:
        """Return the texts that the search has finished for each problem, best first.

        There are none if all of a problem's beams run out of outputs in the middle of a character.
        """
        problems = torch.arange(self._num_problems, device=self._device)
        scorers = [ByteScorer.start(model) for model, _ in self._models]
        states = torch.full_like(problems, utf8.BETWEEN_CHARACTERS)
        beams = _Beams(problems, 0 * problems, problems.new_empty(len(problems), 0), states, scorers)
        while len(beams.problems):
            beams = self._step(beams)
        return self._finished

    def _step(self, beams: _Beams) -> _Beams:
        """Extend the beams by one symbol. Record those that end, and return the best of the others."""
        # CTC proposes the candidates.
        ctc_log_probs = self._ctc.next_log_probs(beams.ranks)
        next_states = self._transitions[beams.utf8_states]
        ctc_log_probs.masked_fill_((next_states == utf8.INVALID) | (ctc_log_probs < NEVER / 2), -torch.inf)
        lengths = beams.texts.shape[1] + (torch.arange(NUM_SYMBOLS, device=self._device) != END)
        base_scores = ctc_log_probs + self._bonus * lengths.double()
        bounds = base_scores + self._weighted_sum([scorer.log_probs[:, None] for scorer in beams.scorers])
        parents, symbols, ranks = self._choose(
            beams.problems, beams.ranks, bounds, CANDIDATES_PER_BEAM * self._num_beams
        )
        if not len(parents):
            return beams.select(parents, ranks)
        problems = beams.problems[parents]
        base_scores = base_scores[parents, symbols]

        # The models score them. Running a model is the main cost, so it is done only for those that may be kept.
        bounds = base_scores + self._weighted_sum([scorer.upper_bounds(parents, symbols) for scorer in beams.scorers])
        promising, _, _ = self._choose(problems, ranks, bounds[:, None], self._num_beams)
        is_promising = torch.zeros_like(parents, dtype=torch.bool).index_fill_(0, promising, True)
        scorers = [scorer.extend(parents, symbols, is_promising) for scorer in beams.scorers]
        scores = base_scores + self._weighted_sum([scorer.log_probs for scorer in scorers])
        texts = torch.cat([beams.texts[parents], symbols[:, None]], 1)
        candidates = _Beams(problems, ranks, texts, next_states[parents, symbols], scorers)

        is_end = symbols == END
        self._record(candidates, is_end.nonzero()[:, 0], scores, ctc_log_probs[parents, symbols])
        kept, _, ranks = self._choose(problems, ranks, scores.masked_fill(is_end, -torch.inf)[:, None], self._num_beams)
        self._ctc.advance(parents[kept], symbols[kept])
        return candidates.select(kept, ranks)

    def _weighted_sum(self, log_probs: list[Tensor]) -> Tensor | int:
        """Return the models' part of a score, given a log-probability by each."""
        return sum(weight * values for (_, weight), values in zip(self._models, log_probs, strict=True))

    def _choose(self, problems: Tensor, ranks: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Choose up to `count` elements of `scores` (M, columns) for each problem, from those within the margin.

        Each row has a problem, and a rank within it. Return the chosen elements' rows, columns and new ranks.
        """
        width = int(ranks.max()) + 1
        by_problem = scores.new_full((self._num_problems, width, scores.shape[1]), -torch.inf)
        by_problem[problems, ranks] = scores
        row_indices = problems.new_zeros(self._num_problems, width)
        row_indices[problems, ranks] = torch.arange(len(scores), device=self._device)

        best, picks = F.pad(by_problem.flatten(1), (0, count), value=-torch.inf).topk(count)
        floors = torch.maximum(best[:, self._num_answers - 1], self._last_wanted_scores()) - MARGIN
        problems, ranks = (best > floors[:, None]).nonzero(as_tuple=True)
        picks = picks[problems, ranks]
        return row_indices[problems, picks // scores.shape[1]], picks % scores.shape[1], ranks

    def _last_wanted_scores(self) -> Tensor:
        """Return the score that a text must beat to be among each problem's answers."""
        index = self._num_answers - 1
        scores = [texts[index].score if len(texts) > index else -torch.inf for texts in self._finished]
        return to_device(torch.tensor(scores, dtype=torch.float64), self._device)

    def _record(self, candidates: _Beams, indices: Tensor, scores: Tensor, ctc_log_probs: Tensor) -> None:
        """Add the candidates at `indices`, whose last symbol is `END`, to the finished texts."""
        log_probs = torch.stack([ctc_log_probs, *(scorer.log_probs for scorer in candidates.scorers)], 1)
        columns = candidates.problems, scores, candidates.texts[:, :-1], log_probs
        for problem, score, text, parts in zip(*(column[indices].tolist() for column in columns), strict=True):
            self._finished[problem].append(Transcript(score, bytes(text), parts))
            self._finished[problem].sort(reverse=True)
