"""The decoder one token at a time, with a KV cache."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.packed import slots_of, starts_of, to_device
from semdec.errors import DIVERGED, SemdecError
from semdec.frozen.vocabulary import TokenIds
from semdec.models.attention import rotated
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.models.layers import Layer
from semdec.models.layout import Layout

_FIRST_CAPACITY = 32


class Writer:
    """It has `copies` rows for each problem of the context, side by side."""

    def __init__(self, decoder: Decoder, context: Context, head: Head, copies: int, ids: TokenIds) -> None:
        self._decoder, self._table, self._score = decoder, head.table, _scorer(decoder, context, head)
        self._rows = _Rows(np.repeat(np.arange(context.layout.count), copies), head.table.device)
        self._position = self._rows.owners.new_zeros(())
        self._count, self._controls = ids.count, self._position.new_tensor(ids.controls)
        self._layers = [_CachedLayer(layer, context, self._rows) for layer in decoder.layers]
        if context.prefix is not None:
            self._advance(context.prefix[self._rows.owners])

    def next(self, latest: list[int]) -> Tensor:
        """Each row's log-probabilities (N, V) after one more token. No control token has any."""
        hidden = self._advance(self._decoder.embed(self._position.new_tensor(latest), self._position, self._table))
        self._position = self._position + 1
        if not hidden.isfinite().all():
            raise SemdecError("the model has diverged: its output is not finite.", DIVERGED)
        return self._score(hidden, self._rows).index_fill_(1, self._controls, -torch.inf)[:, : self._count]

    def keep(self, rows: list[int]) -> None:
        """Go on from these rows, which stay in the order of their problems."""
        self._rows, kept = _Rows(self._rows.on_host[rows], self._table.device), self._position.new_tensor(rows)
        for layer in self._layers:
            layer.keep(kept, self._rows)

    def _advance(self, x: Tensor) -> Tensor:
        turns = self._decoder.turns(self._position.new_full((), self._layers[0].length))
        for layer in self._layers:
            x = layer(x, turns)
        return self._decoder.last_norm(x)


def likeliest(decoder: Decoder, context: Context, head: Head, hidden: Tensor, layout: Layout) -> Tensor:
    """(N,): the likeliest token after each hidden state."""
    score, owners, device = _scorer(decoder, context, head), layout.owners.cpu().numpy(), hidden.device
    parts = (slice(start, start + 128) for start in range(0, len(owners), 128))
    return torch.cat([score(hidden[part], _Rows(owners[part], device)).argmax(1) for part in parts])


class _Rows:
    """Which problem each row belongs to. A problem's rows attend together, so that its memory is held only once."""

    def __init__(self, owners: np.ndarray, device: torch.device) -> None:
        problems, counts = np.unique(owners, return_counts=True)
        slots, real = slots_of(starts_of(counts), counts)
        self.on_host, self.owners, self.problems = owners, to_device(owners, device), to_device(problems, device)
        self._slots, self._real = to_device(slots, device), to_device(np.flatnonzero(real), device)

    def by_problem(self, x: Tensor) -> Tensor:
        """(N, ...) to (problems, most rows of one, ...)."""
        return x[self._slots]

    def by_row(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[self._real]


class _CachedLayer:
    """A decoder layer that takes one token per row and remembers the earlier ones."""

    def __init__(self, layer: Layer, context: Context, rows: _Rows) -> None:
        self.layer, self.length, self.rows = layer, 0, rows
        padded = [context.layout.padded(x) for x in layer.multihead_attn.keys_and_values(context.memory)]
        self.memory = tuple(x.transpose(1, 2).contiguous() for x, _ in padded)
        self.memory_mask = padded[0][1][:, None, None]
        _, heads, _, width = self.memory[0].shape
        self.cache = context.memory.new_empty(2, len(rows.owners), heads, _FIRST_CAPACITY, width)

    def __call__(self, x: Tensor, turns: Tensor | None) -> Tensor:
        return self.layer(x, rotated(self._to_self, turns), self._to_memory, self.memory)

    def keep(self, kept: Tensor, rows: _Rows) -> None:
        if len(rows.problems) < len(self.rows.problems):
            left = torch.searchsorted(self.rows.problems, rows.problems)
            self.memory, self.memory_mask = tuple(x[left] for x in self.memory), self.memory_mask[left]
        self.cache[:, : len(kept), :, : self.length] = self.cache[:, kept, :, : self.length]
        self.cache, self.rows = self.cache[:, : len(kept)], rows

    def _to_self(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.length == self.cache.shape[3]:
            self.cache = F.pad(self.cache, (0, 0, 0, self.length))
        self.cache[0, :, :, self.length], self.cache[1, :, :, self.length] = k, v
        self.length += 1
        return F.scaled_dot_product_attention(q[:, :, None], *self.cache[:, :, :, : self.length])[:, :, 0]

    def _to_memory(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = self.rows.by_problem(q).transpose(1, 2)
        return self.rows.by_row(F.scaled_dot_product_attention(q, k, v, self.memory_mask).transpose(1, 2))


def _scorer(decoder: Decoder, context: Context, head: Head) -> Callable[[Tensor, _Rows], Tensor]:
    """A function from hidden states (N, D), and the problems that they belong to, to log-probabilities."""
    if not (copy := decoder.copy_head):
        return lambda hidden, _: head.logits(hidden).log_softmax(1, dtype=torch.float32)
    assert context.source is not None
    keys, real = context.layout.padded(copy.key(context.memory))
    ids = context.layout.padded(context.source)[0]

    def score(hidden: Tensor, rows: _Rows) -> Tensor:
        dots = rows.by_row(rows.by_problem(copy.query(hidden)) @ keys[rows.problems].mT)
        return copy.log_probabilities(head.logits(hidden), hidden, dots, ids[rows.owners], real[rows.owners])

    return score
