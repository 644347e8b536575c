"""The decoder's log-probability of given answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import pack_arrays
from semdec.device.transfer import to_device
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head

_MAX_CHUNK_TOKENS = 256  # limits how many tokens' logits are held at once


def decoder_log_probs(
    decoder: Decoder, head: Head, context: Context, targets: Sequence[np.ndarray], problems: np.ndarray
) -> Tensor:
    """Return the log-probability of each target, from BOS to EOS. `problems` has each one's index in `context`."""
    device = head.embedding_matrix.device
    context = context.select(problems)
    inputs, layout = pack_arrays([ids[:-1] for ids in targets], device)
    labels = pack_arrays([ids[1:] for ids in targets], device)[0].long()
    states = decoder.states(inputs, layout, context, head.embedding_matrix)
    vocab_nll = _vocabulary_nll(head, states.hidden, labels, _number_prefixes(targets, problems))
    return layout.sums(-decoder.with_copying(vocab_nll, states, labels, context))


def _number_prefixes(targets: Sequence[np.ndarray], problems: np.ndarray) -> np.ndarray:
    """Number the input tokens from 0, with one number for those that end equal beginnings of one problem's targets."""
    numbers: dict[tuple[int, int], int] = {}
    prefixes = []
    for target, problem in zip(targets, problems.tolist(), strict=True):
        prefix = -1 - problem
        for token in target[:-1].tolist():
            prefix = numbers.setdefault((prefix, token), len(numbers))
            prefixes.append(prefix)
    return np.array(prefixes)


def _vocabulary_nll(head: Head, hidden: Tensor, labels: Tensor, prefixes: np.ndarray) -> Tensor:
    """Return each label's loss. Tokens with one prefix have one hidden state, so they share the costly softmax."""
    _, first_tokens = np.unique(prefixes, return_index=True)
    nll = torch.empty_like(labels, dtype=torch.float32)
    for start in range(0, len(first_tokens), _MAX_CHUNK_TOKENS):
        logits = head.logits(hidden[to_device(first_tokens[start : start + _MAX_CHUNK_TOKENS], hidden.device)]).float()
        tokens = np.flatnonzero(prefixes // _MAX_CHUNK_TOKENS == start // _MAX_CHUNK_TOKENS)
        rows, indices = (to_device(x, hidden.device) for x in (prefixes[tokens] - start, tokens))
        nll[indices] = -torch.log_softmax(logits, 1, out=logits)[rows, labels[indices]]
    return nll
