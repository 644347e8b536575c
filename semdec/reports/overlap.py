"""BLEU and chrF, from sacrebleu with its default settings, in a form that can be resampled."""

from dataclasses import dataclass

import numpy as np
from sacrebleu import BLEU, CHRF

OVERLAPS = {"bleu": "BLEU", "chrf": "chrF"}
"""Each one's key, and its label."""


@dataclass(frozen=True)
class Overlap:
    metric: BLEU | CHRF
    counts: np.ndarray
    """(N, k): each answer's n-gram counts, which add up over a corpus."""

    @staticmethod
    def of(name: str, answers: list[str], references: list[str]) -> "Overlap":
        metric = BLEU(force=True) if name == "bleu" else CHRF()
        # Private, but what sacrebleu's own significance tests are built on. A test holds it to `corpus_score`.
        return Overlap(metric, np.array(metric._extract_corpus_statistics(answers, [references]), float))

    def score(self, totals: np.ndarray) -> float:
        return self.metric._compute_score_from_stats(totals.tolist()).score
