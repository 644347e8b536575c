"""The decoder one token at a time, with a KV cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.errors import DIVERGED, SemdecError
from semdec.models.attention import rotated
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.models.layers import Layer
from semdec.packed import Packed

_FIRST_CAPACITY = 32


class Writer:
    """It has `copies` rows for each problem of the context, side by side."""

    def __init__(self, decoder: Decoder, context: Context, head: Head, copies: int) -> None:
        self._decoder, self._table, self._score = decoder, head.table, _scorer(decoder, context, head)
        self._problems = torch.arange(len(context.memory), device=head.table.device).repeat_interleave(copies)
        self._position = self._problems.new_zeros(())
        self._layers = [_CachedLayer(layer, context.memory, self._problems) for layer in decoder.layers]
        if context.prefix is not None:
            self._advance(context.prefix[self._problems])

    def next(self, latest: list[int]) -> Tensor:
        """Each row's log-probabilities (N, V) after one more token."""
        hidden = self._advance(self._decoder.embed(self._problems.new_tensor(latest), self._position, self._table))
        self._position = self._position + 1
        if not hidden.isfinite().all():
            raise SemdecError("the model has diverged: its output is not finite.", DIVERGED)
        return self._score(hidden, self._problems)

    def keep(self, rows: list[int]) -> None:
        """Go on from these rows. If they are as many as before, each must replace a row of its own problem."""
        kept = self._problems.new_tensor(rows)
        self._problems = self._problems[kept]
        for layer in self._layers:
            layer.keep(kept)

    def _advance(self, x: Tensor) -> Tensor:
        turns = self._decoder.turns(self._problems.new_full((), self._layers[0].length))
        for layer in self._layers:
            x = layer(x, turns)
        return self._decoder.last_norm(x)


def likeliest(decoder: Decoder, context: Context, head: Head, hidden: Packed) -> Tensor:
    """(N,): the likeliest token after each hidden state."""
    score, parts = _scorer(decoder, context, head), (x.split(128) for x in (hidden.values, hidden.owners()))
    return torch.cat([score(*part).argmax(1) for part in zip(*parts, strict=True)])


class _CachedLayer:
    """A decoder layer that takes one token per row and remembers the earlier ones."""

    def __init__(self, layer: Layer, memory: Packed, problems: Tensor) -> None:
        self.layer, self.length = layer, 0
        padded = [memory.like(x).padded() for x in layer.multihead_attn.keys_and_values(memory.values)]
        self.memory = tuple(x.transpose(1, 2)[problems].contiguous() for x, _ in padded)
        self.memory_mask = padded[0][1][problems, None, None]
        batch, heads, _, width = self.memory[0].shape
        self.cache = memory.values.new_empty(2, batch, heads, _FIRST_CAPACITY, width)

    def __call__(self, x: Tensor, turns: Tensor | None) -> Tensor:
        return self.layer(x, rotated(self._to_self, turns), self._to_memory, self.memory)

    def keep(self, rows: Tensor) -> None:
        if len(rows) < len(self.memory_mask):
            self.memory, self.memory_mask = tuple(x[rows] for x in self.memory), self.memory_mask[rows]
        self.cache[:, : len(rows), :, : self.length] = self.cache[:, rows, :, : self.length]
        self.cache = self.cache[:, : len(rows)]

    def _to_self(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if self.length == self.cache.shape[3]:
            self.cache = F.pad(self.cache, (0, 0, 0, self.length))
        self.cache[0, :, :, self.length], self.cache[1, :, :, self.length] = k, v
        self.length += 1
        return F.scaled_dot_product_attention(q[:, :, None], *self.cache[:, :, :, : self.length])[:, :, 0]

    def _to_memory(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return F.scaled_dot_product_attention(q[:, :, None], k, v, self.memory_mask)[:, :, 0]


def _scorer(decoder: Decoder, context: Context, head: Head) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from hidden states (N, D), and the problem (N,) that each belongs to, to log-probabilities."""
    if not (copy := decoder.copy_head):
        return lambda hidden, _: head.logits(hidden).log_softmax(1, dtype=torch.float32)
    assert context.source is not None
    keys, real = context.memory.like(copy.key(context.memory.values)).padded()
    ids = context.memory.like(context.source).padded()[0]
    return lambda hidden, own: copy.log_probabilities(head.logits(hidden), hidden, keys[own], ids[own], real[own])
