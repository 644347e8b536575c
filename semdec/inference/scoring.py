"""The decoder's log-probability of given answers."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from semdec.device.layout import pack_arrays
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head


def decoder_log_probs(decoder: Decoder, head: Head, context: Context, targets: Sequence[np.ndarray]) -> Tensor:
    """Return the log-probability of each target, from BOS to EOS, given the problem at its index in `context`."""
    device = head.embedding_matrix.device
    inputs, layout = pack_arrays([ids[:-1] for ids in targets], device)
    labels, _ = pack_arrays([ids[1:] for ids in targets], device)
    states = decoder.states(inputs, layout, context, head.embedding_matrix)
    return layout.sums(-decoder.nll(states, labels.long(), layout, context, head))
