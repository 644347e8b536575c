"""Copying from the problem: which of its tokens go on with the answer or are in it already, and the head that picks."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.buckets import Buckets

MATCH_FEATURES, _SPAN_FEATURES = 6, 4
"""What is known of each token of the problem, at each place of the answer. The first four say that the tokens before it
are the answer's last: one, two or three of them, and as many as before any other. The rest say that the answer has it
already: alone, and with the token before it."""
_DOUBLINGS = 1, 2, 4, 8, 16
_LONGEST_MATCH = 2 * _DOUBLINGS[-1]

# Stored weights include none of these. The first two are where training starts, and the last makes it learn faster.
_FIRST_BONUS, _FIRST_GATE, _FOCUS_GAIN = 2.0, 3.0, 10.0
_TINY = 1e-30


@dataclass(frozen=True)
class RetokenizedSource:
    """The problems in a vocabulary that is not the encoder's."""

    layout: Layout
    ids: Tensor
    starts: Tensor
    stops: Tensor
    """Of the rows that have each token's characters, within its problem's Data B."""

    def states(self, b: Tensor, layout: Layout) -> Tensor:
        """For each token, the sum of its first and its last row. That is 0 if the encoder did not read it."""
        before, is_read = layout.bounds[self.layout.owners], self.stops > self.starts
        first, last = (b.index_select(0, (before + at) * is_read) for at in (self.starts, self.stops - 1))
        return (first + last) * is_read[:, None]


@dataclass(frozen=True)
class Pairs:
    """Each place of an answer with each token of its problem, in buckets. Attention and the copy head share them."""

    buckets: Buckets
    ids: list[Tensor]
    """For each bucket, the problems' ids (n, 1, S),"""
    match_features: list[Tensor | None]
    """and the marks (MARKS, n, T, S) once each place is written. They are None for a head without spans."""

    @staticmethod
    def of(buckets: Buckets, written: Tensor, source: Tensor, positions: Tensor, spans: bool) -> "Pairs":
        """`written` has the id at each place, and `positions` are those of the `source`."""
        ids, match_features = [source[slots][:, None] for slots in buckets.keys.slots], []
        for q, k, own, sees in zip(buckets.queries.slots, buckets.keys.slots, ids, buckets.sees, strict=True):
            match_features.append(_marks_of_answers(written[q], own, positions[k][:, None], sees) if spans else None)
        return Pairs(buckets, ids, match_features)

    def without_prefixes(self, layout: Layout) -> "Pairs":
        return replace(self, buckets=replace(self.buckets, queries=self.buckets.queries.without_prefixes(layout)))


def _marks_of_answers(written: Tensor, source: Tensor, positions: Tensor, sees: Tensor) -> Tensor:
    """For one bucket's written ids (n, T), and the ids and positions (n, 1, S) of its problems."""
    matched, length = ((written[:, :, None] == source) & sees).byte(), written.shape[1]
    for step in _DOUBLINGS:  # a match of this length goes on with the one that ends as many tokens earlier
        earlier = F.pad(matched, (step, 0, step, 0))[:, :-step, :-step]
        matched = matched + earlier * ((matched == step) & (positions >= step))
    places = torch.arange(length, dtype=torch.int32, device=written.device)[:, None]
    firsts = [places.where(matched >= least, length).amin(1, keepdim=True) for least in (1, 2)]
    return _marks(matched, [places >= first for first in firsts], sees)


def next_match_features(state: Tensor, written: Tensor, source: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """The same one token at a time, for these ids (N, W) and a `source` (N, S). And the next `state` (N, W, 2, S).

    That has the length of the match that ends at each token, and the greatest so far. It starts at 0.
    """
    longer = (F.pad(state[:, :, 0], (1, -1)) + 1).clamp(max=_LONGEST_MATCH)
    matched = longer * (written[:, :, None] == source[:, None])
    most = torch.maximum(state[:, :, 1], matched)
    return _marks(matched, [most >= 1, most >= 2], real[:, None]), torch.stack([matched, most], 2)


def _marks(matched: Tensor, said: list[Tensor], real: Tensor) -> Tensor:
    follows = F.pad(matched, (1, -1)) * real
    least = 1, 2, 3, follows.amax(2, keepdim=True).clamp(min=1)
    return torch.stack([follows >= length for length in least] + said)


class CopyHead(nn.Module):
    """One softmax over the problem's tokens and the table, which then writes a token of its own.

    Without `spans` it knows no marks, and the table's share does not depend on how well the problem's tokens fit.
    """

    def __init__(self, width: int, heads: int, spans: bool) -> None:
        super().__init__()
        self.query, self.key, self.gate = nn.Linear(width, width), nn.Linear(width, width, False), nn.Linear(width, 1)
        self.spans = spans
        if spans:
            self.bonus, self.focus = (
                nn.Linear(width, MATCH_FEATURES, False),
                nn.Parameter(torch.zeros(heads, MATCH_FEATURES)),
            )

    def attention_bias(self, match_features: Tensor, dtype: torch.dtype) -> Tensor:
        """(n, heads, T, S): what the marks add to the scores with which the layers attend to the problem."""
        focus = _FOCUS_GAIN * self.focus.to(dtype)
        return (focus @ match_features.flatten(1).to(dtype)).unflatten(1, match_features.shape[1:]).transpose(0, 1)

    def questions(self, hidden: Tensor) -> Tensor:
        """(N, ...): each state's query, its score for the table, and its bonus for each mark."""
        parts = [self.query(hidden) / hidden.shape[-1] ** 0.5, self.gate(hidden)]
        return torch.cat([*parts, self.bonus(hidden)] if self.spans else parts, -1)

    def log_shares(self, questions: Tensor, keys: Tensor, real: Tensor, match_features: Tensor | None) -> Tensor:
        """(n, T, S + 1) in fp32, with the table's last, for questions (n, T, ...) to keys (n, S, width)."""
        queries, gate, bonus = questions.tensor_split([keys.shape[2], keys.shape[2] + 1], 2)
        scores, gate = (queries @ keys.mT).float().where(real, -torch.inf), gate.float()
        if match_features is None:
            return torch.cat([scores, gate + scores.logsumexp(2, keepdim=True)], 2).log_softmax(2)
        bonus = bonus.float() + _FIRST_BONUS * (torch.arange(MATCH_FEATURES, device=bonus.device) < _SPAN_FEATURES)
        return torch.cat(
            [scores + (bonus.movedim(2, 0)[..., None] * match_features).sum(0), gate + _FIRST_GATE], 2
        ).log_softmax(2)

    def in_buckets(self, pairs: Pairs, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        """The `log_shares` of each bucket, from packed states."""
        buckets = pairs.buckets
        questions, keys = buckets.queries.pad(self.questions(hidden)), buckets.keys.pad(self.key(memory))
        return [
            self.log_shares(*parts) for parts in zip(questions, keys, buckets.sees, pairs.match_features, strict=True)
        ]


def mixed_nll(log_shares: list[Tensor], pairs: Pairs, table_nll: Tensor, labels: Tensor) -> Tensor:
    """The loss (N,) with a copy head's shares, from the table's own."""
    queries, parts = pairs.buckets.queries, []
    for logs, ids, slots in zip(log_shares, pairs.ids, queries.slots, strict=True):
        of_label = (logs[..., :-1].exp() * (labels[slots][..., None] == ids)).sum(2)
        parts.append(torch.stack([of_label, logs[..., -1]], 2))
    copied, log_written = queries.unpad(parts).unbind(1)
    # Where the label is not in the problem, a true log(0) would give a gradient of NaN.
    log_copied = copied.clamp(min=_TINY).log().masked_fill(copied == 0, -torch.inf)
    return -torch.logaddexp(log_written - table_nll, log_copied)


def mixed_log_probabilities(logits: Tensor, log_shares: Tensor, columns: Tensor) -> Tensor:
    """(N, V) from the table's logits, among whose `columns` (N, S) are the problem's tokens."""
    shares = log_shares.exp()
    return (shares[:, -1:] * logits.float().softmax(1)).scatter_add_(1, columns, shares[:, :-1]).log_()
