"""Writing token by token, with a KV cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.data.packed import Packed
from semdec.errors import DIVERGED, SemdecError
from semdec.kernels import fast_kernels
from semdec.models.decoder import Context, Decoder, DecoderLayer
from semdec.models.head import Head


class _CachedLayer:
    """A decoder layer that takes one token per row and remembers the earlier ones."""

    def __init__(self, layer: DecoderLayer, memory: Packed, capacity: int) -> None:
        self.layer, self.length = layer, 0
        padded = [memory.like(x).padded() for x in layer.multihead_attn.keys_and_values(memory.values)]
        self.memory = tuple(x.transpose(1, 2).contiguous() for x, _ in padded)
        self.memory_mask = padded[0][1][:, None, None]
        batch, heads, _, width = self.memory[0].shape
        self.keys, self.values = memory.values.new_empty(2, batch, heads, capacity, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.layer(x, self._to_self, self._to_memory, self.memory)

    def keep(self, rows: Tensor) -> None:
        """Forget all other rows. Only the filled part of the cache is moved."""
        self.memory, self.memory_mask = tuple(x[rows] for x in self.memory), self.memory_mask[rows]
        for cache in (self.keys, self.values):
            cache[: len(rows), :, : self.length] = cache[rows, :, : self.length]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]

    def _to_self(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        self.keys[:, :, self.length], self.values[:, :, self.length] = k, v
        self.length += 1
        seen = slice(self.length)
        return F.scaled_dot_product_attention(q[:, :, None], self.keys[:, :, seen], self.values[:, :, seen])[:, :, 0]

    def _to_memory(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return F.scaled_dot_product_attention(q[:, :, None], k, v, self.memory_mask)[:, :, 0]


def _scorer(decoder: Decoder, context: Context, head: Head) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from hidden states (N, D), and the problem (N,) that each belongs to, to next-token logits."""
    if not (copy := decoder.copy_head):
        return lambda hidden, _: head.logits(hidden)
    assert context.source is not None
    keys, real = context.memory.like(copy.key(context.memory.values)).padded()
    ids = context.memory.like(context.source).padded()[0]
    return lambda hidden, own: copy.log_probabilities(head.logits(hidden), hidden, keys[own], ids[own], real[own])


def likeliest(decoder: Decoder, context: Context, head: Head, hidden: Packed) -> Tensor:
    """(N,): the likeliest token after each hidden state."""
    score, parts = _scorer(decoder, context, head), (x.split(128) for x in (hidden.values, hidden.owners()))
    return torch.cat([score(*part).argmax(1) for part in zip(*parts, strict=True)])


@fast_kernels()
def sample(
    decoder: Decoder,
    context: Context,
    head: Head,
    *,
    bos_id: int,
    eos_id: int,
    vocab_size: int,
    max_new_tokens: int,
    temperature: float,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> list[list[int]]:
    """Each row's new ids, up to its own EOS, `max_new_tokens` or the decoder's last position. 0 degrees is greedy.

    Ids from `vocab_size` up are rows of the table that the tokenizer does not know, and are never drawn.
    """
    steps, device = min(max_new_tokens, decoder.pos_embed.num_embeddings), head.table.device
    score = _scorer(decoder, context, head)
    layers = [_CachedLayer(layer, context.memory, steps + 1) for layer in decoder.layers]

    def advance(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    if context.prefix is not None:
        advance(context.prefix)
    written: list[list[int]] = [[] for _ in range(len(context.memory))]
    latest = torch.full((len(written),), bos_id, device=device)
    active = torch.arange(len(written), device=device)
    for position in torch.arange(steps, device=device):
        hidden = advance(decoder.embed(latest, position, head.table))
        if not hidden.isfinite().all():
            raise SemdecError("the model has diverged: its output is not finite.", DIVERGED)
        logits = score(hidden, active)[:, :vocab_size].float()
        latest = logits.argmax(1) if temperature == 0 else _draw(logits, temperature, top_p, generator)
        for row, token in zip(active.tolist(), latest.tolist(), strict=True):
            written[row].append(token)
        (going,) = torch.where(latest != eos_id)
        if not len(going):
            break
        if len(going) < len(active):  # or one answer that never ends would keep the whole batch computing
            active, latest = active[going], latest[going]
            for layer in layers:
                layer.keep(going)
    return written


def _draw(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator | None) -> Tensor:
    """One id per row, from the fewest likeliest ones that hold `top_p` of the probability."""
    shifted = logits - logits.amax(1, keepdim=True)  # or a tiny temperature overflows
    weights = (shifted / temperature).exp_()
    weights, ids = weights.sort(dim=1, descending=True) if top_p < 1 else (weights, None)
    cumulative = weights.cumsum(1)
    total = cumulative.gather(1, torch.searchsorted(cumulative, top_p * cumulative[:, -1:]))
    # Not torch.multinomial, which draws a random number for every logit.
    share = 1 - torch.rand(len(logits), 1, device=logits.device, generator=generator)
    chosen = torch.searchsorted(cumulative, share * total)
    return (chosen if ids is None else ids.gather(1, chosen))[:, 0]
