"""The words of a transcript, each with its place among the CTC head's outputs and the probability that it is right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from rapidfuzz.distance import Levenshtein

from semdec.inference.ctc.search import Transcript
from semdec.metrics.normalization import split_words
from semdec.models.ctc import BLANK, required_outputs

# A word's probability is a logistic regression, which was fitted on validation speakers of speechocean762.
_INTERCEPT, _AGREEMENT_FACTOR, _CTC_LOSS_FACTOR, _DECODER_LOSS_FACTOR = 3.1, 3.0, -0.7, -2.0
_TEMPERATURE = 3.2
"""What the rivals' scores are divided by, for each unit of CTC's and the decoder's weights."""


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


def find_words(
    transcript: Transcript, rivals: Sequence[Transcript], log_probs: np.ndarray, decoder_weight: float
) -> tuple[Word, ...]:
    """Return the words of a transcript, with their times as fractions of the outputs `log_probs` (T, 257).

    `rivals` are all the texts that the search has finished. A word's probability rises with the share of them that
    agree on it. It falls with CTC's loss per byte around the word, and with the decoder's on the whole text.
    """
    text = transcript.text
    words = split_words(text.decode())
    if not words:
        return ()
    path, firsts, lasts = align(text, log_probs)
    byte_starts, byte_ends = _locate_words(words, text)
    starts, ends = firsts[byte_starts], lasts[byte_ends - 1] + 1

    summed_losses = np.append(0, -log_probs[np.arange(len(path)), path].cumsum())
    losses_between_neighbours = summed_losses[np.append(starts[1:], len(path))] - summed_losses[np.append(0, ends[:-1])]
    decoder_loss = -decoder_weight * transcript.log_probs[1] / len(text) if decoder_weight else 0
    logits = (
        _INTERCEPT
        + _AGREEMENT_FACTOR * np.log(agreement(words, rivals, _TEMPERATURE * (1 + decoder_weight)) + 1e-3)
        + _CTC_LOSS_FACTOR * losses_between_neighbours / (byte_ends - byte_starts + 1)
        + _DECODER_LOSS_FACTOR * decoder_loss
    )
    probabilities = np.exp(-np.logaddexp(0, -logits)).round(4)
    return tuple(map(Word, words, (starts / len(path)).tolist(), (ends / len(path)).tolist(), probabilities.tolist()))


def align(text: bytes, log_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the classes of the likeliest path that spells a text (Viterbi), and each byte's first and last output."""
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


def agreement(words: list[str], rivals: Sequence[Transcript], temperature: float) -> np.ndarray:
    """Return, for each word, the share of the rivals' probability that goes to texts with that word in its place."""
    scores = np.array([rival.score for rival in rivals])
    shares = np.exp((scores - scores.max()) / temperature)
    totals = np.zeros(len(words))
    for rival, share in zip(rivals, shares / shares.sum(), strict=True):
        for block in Levenshtein.opcodes(words, split_words(rival.text.decode())).as_matching_blocks():
            totals[block.a : block.a + block.size] += share
    return totals


def _locate_words(words: list[str], text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the index in the text of each word's first byte, and of the byte after its last."""
    starts, ends = [], []
    position = 0
    for word in words:
        starts.append(text.index(word[0].encode(), position))
        for character in map(str.encode, word):  # a word may have a mark that the text has after a space
            position = text.index(character, position) + len(character)
        ends.append(position)
    return np.array(starts), np.array(ends)
