"""Writing token by token, with a KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.data.packed import Packed
from semdec.models.decoder import Context, Decoder, DecoderLayer
from semdec.models.head import TiedHead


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

    def _to_self(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        self.keys[:, :, self.length], self.values[:, :, self.length] = k, v
        self.length += 1
        seen = slice(self.length)
        return F.scaled_dot_product_attention(q[:, :, None], self.keys[:, :, seen], self.values[:, :, seen])[:, :, 0]

    def _to_memory(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return F.scaled_dot_product_attention(q[:, :, None], k, v, self.memory_mask)[:, :, 0]


def sample(
    decoder: Decoder,
    context: Context,
    head: TiedHead,
    *,
    bos_id: int,
    eos_id: int,
    vocab_size: int,
    max_new_tokens: int,
    temperature: float,
    generator: torch.Generator | None = None,
) -> list[list[int]]:
    """Each row's new ids, up to its own EOS, `max_new_tokens` or the decoder's last position. 0 degrees is greedy.

    Ids from `vocab_size` up are rows of the table that the tokenizer does not know, and are never drawn.
    """
    steps, device = min(max_new_tokens, decoder.pos_embed.num_embeddings), head.table.device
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
        logits = head.logits(hidden[active])[:, :vocab_size].float()
        chosen = logits.argmax(1) if temperature == 0 else _draw(logits, temperature, generator)
        latest[active] = chosen
        for row, token in zip(active.tolist(), chosen.tolist(), strict=True):
            written[row].append(token)
        active = active[chosen != eos_id]
        if not len(active):
            break
    return written


def _draw(logits: Tensor, temperature: float, generator: torch.Generator | None) -> Tensor:
    """One id per row. `torch.multinomial` would draw a random number for every logit."""
    shifted = logits - logits.amax(1, keepdim=True)  # or a tiny temperature overflows
    cumulative = (shifted / temperature).exp_().cumsum(1)
    share = 1 - torch.rand(len(logits), 1, device=logits.device, generator=generator)
    return torch.searchsorted(cumulative, share * cumulative[:, -1:])[:, 0]
