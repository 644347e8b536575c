"""From hidden states to the next token's options: the likeliest few, or one that is drawn."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.frozen.vocabulary import TokenIds
from semdec.models.copying import mixed_log_probabilities
from semdec.models.decoder import Context, Decoder, States
from semdec.models.dropout import hashed_on_device
from semdec.models.head import Head
from semdec.settings.commands import Decoding

_ROWS_AT_ONCE = 128
_BLOCK = 128  # columns
_LEAST_FORCED = -1e4  # a token that must be written has at least this log-probability


class CopyInputs(NamedTuple):
    """What a copy head knows of N problems."""

    keys: Tensor
    """(N, S, d_model)"""
    ids: Tensor
    real: Tensor
    match_features: Tensor | None
    """(MARKS, N, W, S)"""


class TokenSelector:
    def __init__(self, decoder: Decoder, head: Head, ids: TokenIds) -> None:
        self.decoder, self.head, self.ids = decoder, head, ids
        self._banned = to_device(
            np.array([*ids.controls, *range(ids.count, len(head.embedding_matrix))], int), head.embedding_matrix.device
        )

    def options(
        self,
        hidden: Tensor,
        source: CopyInputs,
        decoding: Decoding,
        seeds: Tensor,
        position: Tensor,
        forced: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and ids (N * W, K) for W beams of N problems, with enough of them for a search.

        Where `forced` (N * W, 1) is not -1, that is the only option.
        """
        scores = self._scores(hidden, source).index_fill_(1, self._banned, -torch.inf)
        if decoding.temperature:
            ids = _draw(scores, decoding, hashed_on_device(seeds, position)).expand(-1, 2)
            found = F.pad(scores.gather(1, ids[:, :1]), (0, 1), value=-torch.inf)
        else:
            found, ids = largest(scores, min(decoding.beams + 1, scores.shape[1]))
        if forced is None:
            return found, ids
        only = scores.gather(1, forced.clamp(min=0)).clamp(min=_LEAST_FORCED)
        only = F.pad(only, (0, ids.shape[1] - 1), value=-torch.inf)
        return found.where(forced < 0, only), ids.where(forced < 0, forced)

    def _scores(self, hidden: Tensor, source: CopyInputs) -> Tensor:
        """Log-probabilities (N * W, V)."""
        logits = self.head.logits(hidden)
        if not (copy := self.decoder.copy_head):
            return torch.log_softmax(logits := logits.float(), 1, out=logits)
        questions = copy.questions(hidden).unflatten(0, (len(source.ids), -1))
        log_shares = copy.log_shares(questions, source.keys, source.real[:, None], source.match_features)
        copied = source.ids.repeat_interleave(questions.shape[1], 0)
        return mixed_log_probabilities(logits, log_shares.flatten(0, 1), copied)


def likeliest(decoder: Decoder, context: Context, head: Head, states: States) -> Tensor:
    """(N,): the likeliest token after each of these states."""
    hidden, pairs = states
    if not (decoder.copy_head and pairs):
        return torch.cat([largest(head.logits(some), 1)[1][:, 0] for some in hidden.split(_ROWS_AT_ONCE)])
    queries, found = pairs.buckets.queries, []
    all_logs = decoder.copy_head.in_buckets(pairs, hidden, context.memory)
    for logs, source, slots in zip(all_logs, pairs.ids, queries.slots, strict=True):
        rows = (x.flatten(0, 1).split(_ROWS_AT_ONCE) for x in (hidden[slots], logs, source.expand_as(logs[..., 1:])))
        for some, log_shares, columns in zip(*rows, strict=True):
            found.append(largest(mixed_log_probabilities(head.logits(some), log_shares, columns), 1)[1][:, 0])
    return torch.cat(found)[queries.places]


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`x.topk(count)` of (N, V), several times as fast: those lie in the blocks that have the highest maxima."""
    blocks, arange = x.shape[1] // _BLOCK, torch.arange(_BLOCK, device=x.device)
    if blocks <= count:
        return x.topk(count)
    best = x[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).topk(count).indices
    rest = (blocks * _BLOCK + arange[: x.shape[1] % _BLOCK]).expand(len(x), -1)
    columns = torch.cat([(best[:, :, None] * _BLOCK + arange).flatten(1), rest], 1)
    values, at = x.gather(1, columns).topk(count)
    return values, columns.gather(1, at)


def _draw(scores: Tensor, decoding: Decoding, bits: Tensor) -> Tensor:
    """(N, 1): an id for each row's random bits, from the fewest likeliest ones that hold `top_p` of the probability."""
    shifted = scores - scores.amax(1, keepdim=True)  # or a tiny temperature underflows
    weights = shifted.div_(decoding.temperature).exp_()
    weights, ids = weights.sort(dim=1, descending=True, stable=True) if decoding.top_p < 1 else (weights, None)
    cumulative, last = weights.cumsum_(1), scores.shape[1] - 1  # NaN would lead past the last
    total = cumulative.gather(1, torch.searchsorted(cumulative, decoding.top_p * cumulative[:, -1:]).clamp(max=last))
    chosen = torch.searchsorted(cumulative, total * ((bits[:, None] >> 40 & 2**24 - 1) + 1) / 2**24).clamp(max=last)
    return chosen if ids is None else ids.gather(1, chosen)
