"""The words of a transcript, each with its place among the CTC head's outputs and the probability that it is right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from rapidfuzz.distance import Levenshtein

from semdec.inference.ctc.search import Transcript
from semdec.metrics.normalization import split_words
from semdec.models.ctc import BLANK, required_outputs

_SCORE_TEMPERATURE = 2.0
_MISFIT_SCALE = 0.1


@dataclass(frozen=True)
class Word:
    """A `Word` is one word of an answer. In a script without spaces, it is one character."""

    text: str
    start: float
    """Where it starts: in seconds of a recording, in pixels from a line's left edge, or in frames of given features."""
    end: float
    probability: float
    """An estimate of the probability that the word is right."""

    def placed_in(self, start: float, end: float) -> "Word":
        """Turn this word's times from fractions of a problem into the units in which that has this start and end."""
        length = end - start
        return replace(self, start=round(start + self.start * length, 3), end=round(start + self.end * length, 3))


def find_words(text: bytes, rivals: Sequence[Transcript], log_probs: np.ndarray) -> tuple[Word, ...]:
    """Return the words of a text, with their times as fractions of the outputs `log_probs` (T, 257).

    `rivals` are all the texts that the search has finished. A word's probability is the share of their probability that
    agrees on it, lowered by how much CTC would rather write something else there.
    """
    words = split_words(text.decode())
    if not words:
        return ()
    path, firsts, lasts = align(text, log_probs)
    misfits = log_probs.max(1) - log_probs[np.arange(len(path)), path]

    results = []
    end_byte = 0
    for word, agreement in zip(words, _agreement(words, rivals), strict=True):
        start_byte = text.index(word.encode(), end_byte)
        end_byte = start_byte + len(word.encode())
        start, end = int(firsts[start_byte]), int(lasts[end_byte - 1]) + 1
        probability = agreement * np.exp(-_MISFIT_SCALE * misfits[start:end].sum())
        results.append(Word(word, start / len(path), end / len(path), round(float(probability), 4)))
    return tuple(results)


def align(text: bytes, log_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the likeliest path that spells a text (Viterbi). Return its classes, and each byte's first and last output."""
    assert required_outputs(text) <= len(log_probs)
    # The states are the text's bytes, with a blank before, between and after them.
    classes = np.full(2 * len(text) + 1, BLANK)
    classes[1::2] = list(text)
    skip_penalties = np.where(classes[2:] != classes[:-2], 0, -np.inf)

    arrivals = np.full((3, len(classes)), -np.inf)  # the score of staying, of moving on, and of skipping a blank
    arrivals[0, :2] = 0
    moves = np.empty((len(log_probs), len(classes)), np.int8)
    for time, emissions in enumerate(log_probs[:, classes]):
        moves[time] = arrivals.argmax(0)
        scores = arrivals.max(0) + emissions
        arrivals[0], arrivals[1, 1:], arrivals[2, 2:] = scores, scores[:-1], scores[:-2] + skip_penalties

    states = np.empty(len(log_probs), int)
    state = len(classes) - 2 + int(arrivals[0, -2:].argmax())
    for time in reversed(range(len(log_probs))):
        states[time] = state
        state -= int(moves[time, state])
    byte_states = np.arange(1, len(classes), 2)
    return classes[states], states.searchsorted(byte_states), states.searchsorted(byte_states, "right") - 1


def _agreement(words: list[str], rivals: Sequence[Transcript]) -> np.ndarray:
    """Return, for each word, the share of the rivals' probability that goes to texts with that word in its place."""
    scores = np.array([rival.score for rival in rivals])
    shares = np.exp((scores - scores.max()) / _SCORE_TEMPERATURE)
    agreement = np.zeros(len(words))
    for rival, share in zip(rivals, shares / shares.sum(), strict=True):
        for block in Levenshtein.opcodes(words, split_words(rival.text.decode())).as_matching_blocks():
            agreement[block.a : block.a + block.size] += share
    return agreement
