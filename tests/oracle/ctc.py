"""The plain version of CTC: every path for small cases, and the textbook recursion for the loss."""

from collections import defaultdict
from itertools import groupby, product
from math import exp, log

import torch

BLANK = 256


def all_paths(log_probs):
    """Yield the text and the log-probability of every possible path through `log_probs` (outputs, 257)."""
    choices = [[(symbol, value) for symbol, value in enumerate(row) if value > -1e3] for row in log_probs.tolist()]
    for path in product(*choices):
        symbols, values = zip(*path, strict=True)
        yield bytes(symbol for symbol, _ in groupby(symbols) if symbol != BLANK), sum(values)


def exhaustive_texts(log_probs):
    """Return the log-probability of every text that is valid UTF-8."""
    totals = defaultdict(float)
    for text, log_prob in all_paths(log_probs):
        totals[text] += exp(log_prob)
    return {text: log(total) for text, total in totals.items() if text.decode(errors="ignore").encode() == text}


def tokenizations(text, token_bytes):
    """Yield every list of ids that spells the text."""
    if not text:
        yield []
    for token_id, token in enumerate(token_bytes):
        if token and text.startswith(token):
            yield from ([token_id, *rest] for rest in tokenizations(text[len(token) :], token_bytes))


def plain_ctc_loss(log_probs, text):
    """Return the loss of a text, or None if no path spells it."""
    states = [BLANK, *(symbol for byte in text for symbol in (byte, BLANK))]
    forward = {state: log_probs[0, states[state]] for state in range(min(2, len(states)))}
    for row in log_probs[1:]:
        before, forward = forward, {}
        for state, symbol in enumerate(states):
            may_skip = state >= 2 and symbol != states[state - 2]
            if sources := [
                before[at] for at in (state, state - 1, state - 1 - may_skip)[: 2 + may_skip] if at in before
            ]:
                forward[state] = torch.stack(sources).logsumexp(0) + row[symbol]
    ends = [forward[state] for state in (len(states) - 1, len(states) - 2) if state in forward]
    return -torch.stack(ends).logsumexp(0) if ends else None


def best_path_score(log_probs, text):
    return max(score for spelled, score in all_paths(log_probs) if spelled == text)
