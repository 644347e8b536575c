"""From hidden states to the next token's options: the likeliest few, or one that is drawn."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.packed import to_device
from semdec.frozen.vocabulary import TokenIds
from semdec.inference.shortlist import Shortlist, largest
from semdec.models.attention import Buckets
from semdec.models.copying import mixed_log_probabilities
from semdec.models.decoder import Context, Decoder
from semdec.models.dropout import hashed_on_device
from semdec.models.head import Head
from semdec.models.layout import Layout
from semdec.settings.using import Decoding

_ROWS_AT_ONCE = 128
_LEAST_FORCED = -1e4  # a token that must be written has at least this log-probability


class Source(NamedTuple):
    """What a copy head knows of N problems."""

    keys: Tensor
    """(N, S, d_model)"""
    ids: Tensor
    real: Tensor
    marks: Tensor | None
    """(N, W, MARKS, S)"""


class Chooser:
    def __init__(self, decoder: Decoder, head: Head, ids: TokenIds, shortlists: bool) -> None:
        self.decoder, self.head, self.ids, self._shortlists = decoder, head, ids, shortlists
        self._banned = to_device(np.array([*ids.controls, *range(ids.count, len(head.table))], int), head.table.device)
        self._is_banned = head.table.new_zeros(len(head.table), dtype=torch.bool).index_fill_(0, self._banned, True)

    def options(
        self, hidden: Tensor, source: Source, decoding: Decoding, seeds: Tensor, position: Tensor, forced: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and ids (N * W, K) for W beams of N problems, with enough of them for a search.

        Where `forced` (N * W, 1) is not -1, that is the only option.
        """
        copied, may_shorten = (
            source.ids.repeat_interleave(decoding.beams, 0),
            not decoding.temperature and forced is None,
        )
        if may_shorten and (few := self._from_shortlist(hidden, source, copied, decoding.beams)):
            return few
        scores = self._scores(self.head.logits(hidden), hidden, source, copied).index_fill_(1, self._banned, -torch.inf)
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

    def _from_shortlist(
        self, hidden: Tensor, source: Source, copied: Tensor, beams: int
    ) -> tuple[Tensor, Tensor] | None:
        if not self._shortlist or not (found := self._shortlist(hidden, beams + 1, copied, self._is_banned)):
            return None
        ids, logits = found
        scores = self._scores(logits, hidden, source, torch.searchsorted(ids, copied))[:, :-1]
        best, at = scores.masked_fill(self._is_banned[ids], -torch.inf).topk(beams + 1)
        return best, ids.gather(1, at)

    @cached_property
    def _shortlist(self) -> Shortlist | None:
        if not (self._shortlists and self.decoder.prior) or self.head.bias is None:
            return None
        return Shortlist.of(self.head.keys, self.head.bias)

    def _scores(self, logits: Tensor, hidden: Tensor, source: Source, copied: Tensor) -> Tensor:
        """Log-probabilities in place of these logits, among whose columns the source's tokens are `copied`."""
        if not (copy := self.decoder.copy_head):
            return torch.log_softmax(logits := logits.float(), 1, out=logits)
        questions = copy.questions(hidden).unflatten(0, (len(source.ids), -1))
        log_shares = copy.log_shares(questions, source.keys, source.real[:, None], source.marks)
        return mixed_log_probabilities(logits, log_shares.flatten(0, 1), copied)


def likeliest(decoder: Decoder, context: Context, head: Head, hidden: Tensor, ids: Tensor, layout: Layout) -> Tensor:
    """(N,): the likeliest token after each of some packed ids, from their hidden states."""
    if not decoder.copy_head:
        return torch.cat([largest(head.logits(some), 1)[1][:, 0] for some in hidden.split(_ROWS_AT_ONCE)])
    buckets, found = Buckets.of(layout, context.layout), []
    for (logs, source), slots in zip(decoder.shares(buckets, hidden, ids, context), buckets.q_slots, strict=True):
        rows = (x.flatten(0, 1).split(_ROWS_AT_ONCE) for x in (hidden[slots], logs, source.expand_as(logs[..., 1:])))
        for some, log_shares, columns in zip(*rows, strict=True):
            found.append(largest(mixed_log_probabilities(head.logits(some), log_shares, columns), 1)[1][:, 0])
    return torch.cat(found)[buckets.unpad]


def _draw(scores: Tensor, decoding: Decoding, bits: Tensor) -> Tensor:
    """(N, 1): an id for each row's random bits, from the fewest likeliest ones that hold `top_p` of the probability."""
    shifted = scores - scores.amax(1, keepdim=True)  # or a tiny temperature underflows
    weights = shifted.div_(decoding.temperature).exp_()
    weights, ids = weights.sort(dim=1, descending=True, stable=True) if decoding.top_p < 1 else (weights, None)
    cumulative, last = weights.cumsum_(1), scores.shape[1] - 1  # NaN would lead past the last
    total = cumulative.gather(1, torch.searchsorted(cumulative, decoding.top_p * cumulative[:, -1:]).clamp(max=last))
    chosen = torch.searchsorted(cumulative, total * ((bits[:, None] >> 40 & 2**24 - 1) + 1) / 2**24).clamp(max=last)
    return chosen if ids is None else ids.gather(1, chosen)
