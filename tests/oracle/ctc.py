"""The plain version of CTC: every path for small cases, and the textbook recursion for the loss."""

from collections import defaultdict
from itertools import groupby, product
from math import exp, log

import torch

BLANK = 256


def exhaustive_texts(log_probs):
    """Return the log-probability of every valid text, by adding up all paths through `log_probs` (outputs, 257)."""
    choices = [[(symbol, value) for symbol, value in enumerate(row) if value > -1e3] for row in log_probs.tolist()]
    totals = defaultdict(float)
    for path in product(*choices):
        text = bytes(symbol for symbol, _ in groupby(symbol for symbol, _ in path) if symbol != BLANK)
        totals[text] += exp(sum(value for _, value in path))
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
