"""Choosing the weights of the joint search on validation rows.

A search is slow, and scoring its finished texts again is not. So each round searches once, and finds the weights that
would have picked the best texts from all that the searches have found (Och, 2003). The next round tries those.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from semdec.metrics.text_metrics import count_edits
from semdec.settings.search_weights import DECODER_ALONE, SearchWeights

_DECODER_WEIGHTS = 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.2, 3.0
_UNIGRAM_WEIGHTS = 0.0, 0.1, 0.2, 0.4, 0.6, 0.9
_BONUSES = -1.0, -0.5, 0.0, 0.25, 0.5, 0.75, 1.25, 1.75, 2.5, 3.5
_NUM_MODELS = 3  # CTC, the decoder and the unigram model
_MAX_MOVES = 3
_SHARPNESS = 4
_PULL_TO_DEFAULTS = 1.0
"""The errors that it must save to halve or double the decoder's weight, or to move another weight as far."""


class Candidate(NamedTuple):
    """A text that a search has found for one row."""

    text: str
    log_probs: Sequence[float]
    """Its log-probability by CTC, by the decoder and, if that had a weight, by the unigram model."""


FindCandidates = Callable[[SearchWeights], list[list[Candidate]]]
"""A function that answers every row with these weights, and returns each row's texts, best first."""
_Pool = dict[str, list[float]]
"""The texts found for one row, each with the four terms of its score and then its errors."""


def tune_search(
    find_candidates: FindCandidates, decoded: list[str], references: list[str]
) -> tuple[SearchWeights, list[str]]:
    """Return the weights with the fewest errors, and the answers that they give.

    A few rows could favour any weights, so moving far from the defaults must save several errors. The decoder, whose
    own answers are `decoded`, answers alone if that saves more than the standard error of the saving.
    """
    word_length = sum(map(len, references)) / max(1, sum(len(reference.split()) for reference in references))

    def errors(text: str, reference: str) -> float:
        """Count the wrong words, and the wrong characters in words of a usual length, and return the mean."""
        words, characters = (count_edits(name, text, reference)[0] for name in ("wer", "cer"))
        return (words + characters / np.clip(word_length, 1, 8)) / 2

    def best_errors(found: list[list[Candidate]]) -> np.ndarray:
        return np.array([errors(texts[0].text, reference) for texts, reference in zip(found, references, strict=True)])

    weights = SearchWeights()
    found = find_candidates(weights)
    pools: list[_Pool] = [{} for _ in references]
    for _ in range(_MAX_MOVES):
        for pool, candidates, reference in zip(pools, found, references, strict=True):
            for text, log_probs in reversed(candidates):
                if len(log_probs) == _NUM_MODELS:
                    pool[text] = [*log_probs, len(text.encode()), errors(text, reference)]
        proposal = _propose(pools)
        if proposal == weights:
            break
        proposal_found = find_candidates(proposal)
        if best_errors(proposal_found).sum() >= best_errors(found).sum():
            break
        weights, found = proposal, proposal_found

    savings = best_errors(found) - list(map(errors, decoded, references))
    if savings.sum() > np.linalg.norm(savings):
        return DECODER_ALONE, decoded
    return weights, [candidates[0].text for candidates in found]


def _propose(pools: list[_Pool]) -> SearchWeights:
    """Return the weights with the fewest errors on average, if each row's text is drawn by the softmax of the scores.

    That average is smooth in the weights, whereas the errors of the best texts alone are mostly noise.
    """
    grid = np.array(list(product([1.0], _DECODER_WEIGHTS, _UNIGRAM_WEIGHTS, _BONUSES)))
    _, decoders, unigrams, bonuses = grid.T
    default = SearchWeights()
    distances = np.log2(decoders / default.decoder), unigrams / default.unigram - 1, bonuses / default.bonus - 1
    costs = _PULL_TO_DEFAULTS * np.linalg.norm(distances, axis=0)
    for pool in filter(None, pools):
        table = np.array(list(pool.values()))
        terms, errors = table[:, :-1], table[:, -1]
        scores = grid @ terms.T / (1 + decoders + unigrams)[:, None]  # or larger weights would be sharper
        odds = np.exp(_SHARPNESS * (scores - scores.max(1, keepdims=True)))
        costs += odds @ errors / odds.sum(1)
    _, decoder, unigram, bonus = grid[costs.argmin()].tolist()
    return SearchWeights(decoder=decoder, unigram=unigram, bonus=bonus)
