"""Choosing the weights of the joint search on validation rows.

A search is slow, and scoring its finished texts again is not. So each round searches once, and finds the weights that
would have picked the best texts from all that it has found (Och, 2003). The next round tries those.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from semdec.metrics.text_metrics import count_edits
from semdec.settings.search_weights import DECODER_ALONE, SearchWeights

_DECODER_WEIGHTS = 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.2, 2.0
_UNIGRAM_WEIGHTS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.6
_BONUSES = -0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0
_MAX_MOVES = 2
_SHARPNESS = 4


class Candidate(NamedTuple):
    """A text that a search has found for one row."""

    text: str
    log_probs: Sequence[float] = ()
    """Its log-probability by CTC, by the decoder and, if that had a weight, by the unigram model."""


FindCandidates = Callable[[SearchWeights], list[list[Candidate]]]
"""A function that answers every row with these weights, and returns each row's texts, best first."""


def tune_search(find_candidates: FindCandidates, references: list[str]) -> tuple[SearchWeights, list[str]]:
    """Return the weights with the fewest errors, and the answers that they give.

    A few rows could favour any weights. So the search moves from its defaults only for a gain of more than a standard
    error. The decoder answers alone if that has fewer errors at all.
    """
    totals = {name: max(1, sum(count_edits(name, "", text)[1] for text in references)) for name in ("wer", "cer")}

    def errors(text: str, reference: str) -> float:
        """Return a text's share of the sum of the word and the character error rate."""
        return sum(count_edits(name, text, reference)[0] / total for name, total in totals.items())

    def best_texts(found: list[list[Candidate]]) -> list[str]:
        return [candidates[0].text for candidates in found]

    def gains(texts: list[str], other_texts: list[str]) -> np.ndarray:
        return np.subtract(list(map(errors, texts, references)), list(map(errors, other_texts, references)))

    weights = SearchWeights()
    found = find_candidates(weights)
    pools: list[dict[str, Sequence[float]]] = [{} for _ in references]
    for _ in range(_MAX_MOVES):
        for pool, candidates in zip(pools, found, strict=True):
            pool |= {text: log_probs for text, log_probs in candidates if len(log_probs) == 3}
        pool_errors = [
            [errors(text, reference) for text in pool] for pool, reference in zip(pools, references, strict=True)
        ]
        proposal = _least_expected_errors(pools, pool_errors)
        if proposal == weights:
            break
        proposal_found = find_candidates(proposal)
        row_gains = gains(best_texts(found), best_texts(proposal_found))
        if row_gains.sum() <= np.linalg.norm(row_gains):
            break
        weights, found = proposal, proposal_found

    texts = best_texts(found)
    decoder_texts = best_texts(find_candidates(DECODER_ALONE))
    return (DECODER_ALONE, decoder_texts) if gains(texts, decoder_texts).sum() > 0 else (weights, texts)


def _least_expected_errors(pools: list[dict[str, Sequence[float]]], pool_errors: list[list[float]]) -> SearchWeights:
    """Return the weights with the fewest errors on average, if each row's text is drawn by the softmax of the scores.

    That average is smooth in the weights, whereas the errors of the best texts alone are mostly noise.
    """
    grid = np.array(list(product([1.0], _DECODER_WEIGHTS, _UNIGRAM_WEIGHTS, _BONUSES)))
    expected_errors = np.zeros(len(grid))
    for pool, errors in zip(pools, pool_errors, strict=True):
        if not pool:
            continue
        terms = np.array([[*log_probs, len(text.encode())] for text, log_probs in pool.items()])
        scores = grid @ terms.T / grid[:, :3].sum(1, keepdims=True)  # or larger weights would win by being sharper
        odds = np.exp(_SHARPNESS * (scores - scores.max(1, keepdims=True)))
        expected_errors += odds @ errors / odds.sum(1)
    _, decoder, unigram, bonus = grid[expected_errors.argmin()].tolist()
    return SearchWeights(decoder=decoder, unigram=unigram, bonus=bonus)
