"""Copying from the problem: which of its tokens go on with the answer or are in it already, and the head that picks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.models.attention import Buckets, padded
from semdec.models.layout import Layout

X = os.environ.get("X", "").split(",")
FOLLOWS, SAID = 6 if "k6" in X else 3, 2
MARKS = FOLLOWS + SAID
"""What is known of each token of the problem, at each place of the answer. Mark n < FOLLOWS says that the n + 1 tokens
before it are the answer's last ones. The others say that the answer has it already: alone, and after the same token."""

_FIRST_BONUS, _FIRST_GATE = 2.0, 3.0  # as training starts. Stored weights do not include them
_TINY = 1e-30


@dataclass(frozen=True)
class Spelling:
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


def marks_in(buckets: Buckets, written: Tensor, source: Tensor, positions: Tensor) -> Iterator[Tensor]:
    """For each bucket, the marks (n, T, MARKS, S) once each of these ids is written. `positions` are the source's."""
    for q, k, real in zip(buckets.q_slots, buckets.k_slots, buckets.masks, strict=True):
        assert real is not None
        same, has_before = (written[q][:, :, None] == source[k][:, None]) & real[:, 0], positions[k][:, None] > 0
        matches, follows = [same], [_moved_on(same) & has_before]
        while len(follows) < FOLLOWS:
            matches.append(same & F.pad(follows[-1], (0, 0, 1, -1)))
            follows.append(_moved_on(matches[-1]) & has_before)
        yield torch.stack(follows + [match.cumsum(1, dtype=torch.int32) > 0 for match in matches[:SAID]], 2)


def marks_after(marks: Tensor, written: Tensor, source: Tensor) -> Tensor:
    """The same one token at a time: from the marks (N, W, MARKS, S) before these ids (N, W), with `source` (N, S)."""
    same = (written[:, :, None] == source[:, None])[:, :, None]
    matches = torch.cat([same, same & marks[:, :, : FOLLOWS - 1]], 2)
    return torch.cat([_moved_on(matches), marks[:, :, FOLLOWS:] | matches[:, :, :SAID]], 2)


def _moved_on(x: Tensor) -> Tensor:
    return F.pad(x, (1, -1))


class CopyHead(nn.Module):
    """One softmax over the problem's tokens and the table, which then writes a token of its own.

    Without `spans` it knows no marks, and the table's share does not depend on how well the problem's tokens fit.
    """

    def __init__(self, width: int, heads: int, spans: bool) -> None:
        super().__init__()
        self.query, self.key, self.gate = nn.Linear(width, width), nn.Linear(width, width, False), nn.Linear(width, 1)
        self.spans = spans
        if spans:
            self.bonus, self.focus = nn.Linear(width, MARKS, False), nn.Parameter(torch.zeros(heads, MARKS))
            if "init" in X:
                self.focus.data[0, :2], self.focus.data[1:3, FOLLOWS:] = 0.2, -0.2

    def bias(self, marks: Tensor) -> Tensor:
        """(n, heads, T, S): what the marks add to the scores of the decoder's attention to the problem."""
        return (10 * self.focus.float() @ marks.float()).transpose(1, 2)

    def questions(self, hidden: Tensor) -> Tensor:
        """(N, ...): each state's query, its score for the table, and its bonus for each mark."""
        parts = [self.query(hidden) / hidden.shape[-1] ** 0.5, self.gate(hidden)]
        return torch.cat([*parts, self.bonus(hidden)] if self.spans else parts, -1)

    def log_shares(self, questions: Tensor, keys: Tensor, real: Tensor, marks: Tensor | None) -> Tensor:
        """(n, T, S + 1) in fp32, with the table's last, for questions (n, T, ...) to keys (n, S, width)."""
        queries, gate, bonus = questions.tensor_split([keys.shape[2], keys.shape[2] + 1], 2)
        scores, gate = (queries @ keys.mT).float().where(real, -torch.inf), gate.float()
        if marks is None:
            return torch.cat([scores, gate + scores.logsumexp(2, keepdim=True)], 2).log_softmax(2)
        bonus = bonus.float() + _FIRST_BONUS * (torch.arange(MARKS, device=bonus.device) < 3)
        return torch.cat([scores + (bonus[..., None] * marks).sum(2), gate + _FIRST_GATE], 2).log_softmax(2)

    def in_buckets(
        self, buckets: Buckets, hidden: Tensor, inputs: Tensor, memory: Tensor, source: Tensor, layout: Layout
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each bucket of packed states, their `log_shares` and the ids (n, 1, S) that those are of."""
        questions = padded(self.questions(hidden)[:, None], buckets.q_slots)
        keys = padded(self.key(memory)[:, None], buckets.k_slots)
        marks = marks_in(buckets, inputs, source, layout.positions)
        for q, k, slots, real in zip(questions, keys, buckets.k_slots, buckets.masks, strict=True):
            assert real is not None
            yield (
                self.log_shares(q[:, 0], k[:, 0], real[:, 0], next(marks) if self.spans else None),
                source[slots][:, None],
            )


def mixed_nll(shares: Iterator[tuple[Tensor, Tensor]], buckets: Buckets, table_nll: Tensor, labels: Tensor) -> Tensor:
    """The loss (N,) with a copy head's shares, from the table's own."""
    parts = [
        torch.stack([(logs[..., :-1].exp() * (labels[slots][..., None] == ids)).sum(2), logs[..., -1]], 2).flatten(0, 1)
        for (logs, ids), slots in zip(shares, buckets.q_slots, strict=True)
    ]
    copied, log_written = torch.cat(parts).index_select(0, buckets.unpad).unbind(1)
    # Where the label is not in the problem, a true log(0) would give a gradient of NaN.
    log_copied = copied.clamp(min=_TINY).log().masked_fill(copied == 0, -torch.inf)
    return -torch.logaddexp(log_written - table_nll, log_copied)


def mixed_log_probabilities(logits: Tensor, log_shares: Tensor, columns: Tensor) -> Tensor:
    """(N, V) from the table's logits, among whose `columns` (N, S) are the problem's tokens."""
    shares = log_shares.exp()
    return (shares[:, -1:] * logits.float().softmax(1)).scatter_add_(1, columns, shares[:, :-1]).log_()
