"""The Y-Encoder: a solution's tokens in, one unit vector out."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.config import Y_MAX_TOKENS, Y_VOCAB_SIZE, YEncoderConfig
from semdec.models.attention import Attend, Attention, Buckets, Pattern, attend_by
from semdec.models.dropout import Masks
from semdec.packed import Packed, moved, owners_of, positions_of


@dataclass(frozen=True)
class YLayout:
    positions: Tensor
    owners: Tensor
    counts: Tensor
    """(B, 1): what divides each sequence's sum."""
    to_self: Pattern

    @staticmethod
    def of(lengths: np.ndarray, pattern: type[Pattern]) -> "YLayout":
        arrays = positions_of(lengths), owners_of(lengths), lengths.clip(min=1)[:, None].astype(np.float32)
        positions, owners, counts = map(torch.from_numpy, arrays)
        return YLayout(positions, owners, counts, pattern.of(lengths, lengths))


class TransformerBlock(nn.Module):
    """Pre-norm and bidirectional, for packed tokens."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.self_attn = Attention(width, heads, dropout)
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, attend: Attend, masks: Masks | None) -> Tensor:
        drop = masks or self.dropout
        x = x + drop(self.self_attn(self.norm1(x), attend, masks=masks))
        return x + drop(self.linear2(F.gelu(self.linear1(self.norm2(x)))))


class YEncoder(nn.Module):
    """Embeds an answer in the space that the predictor aims at."""

    def __init__(
        self,
        vocab_size: int = Y_VOCAB_SIZE,
        hidden_dim: int = YEncoderConfig.hidden_dim,
        embed_dim: int = YEncoderConfig.embed_dim,
        num_heads: int = YEncoderConfig.num_heads,
        num_blocks: int = YEncoderConfig.num_blocks,
        max_seq_len: int = Y_MAX_TOKENS,
        dropout: float = YEncoderConfig.dropout,
    ) -> None:
        super().__init__()
        self.hidden_dim, self.embed_dim = hidden_dim, embed_dim
        self.token_embed = nn.Embedding(vocab_size, hidden_dim, padding_idx=0)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, max_seq_len, hidden_dim))
        self.embed_dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(TransformerBlock(hidden_dim, num_heads, dropout) for _ in range(num_blocks))
        self.norm = nn.LayerNorm(hidden_dim)
        self.proj = nn.Linear(hidden_dim, embed_dim)

    def forward(self, token_ids: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Unit vectors (B, embed_dim) for ids (B, L). `padding_mask` is true at the real tokens."""
        ids = Packed.from_padded(token_ids, padding_mask)
        layout = moved(YLayout.of(ids.lengths, Buckets), token_ids.device)
        return self.embed_packed(ids, layout).to(self.pos_embed.dtype)

    def embed_packed(self, ids: Packed, layout: YLayout, dropout_keys: Tensor | None = None) -> Tensor:
        """The same in fp32, for training. Not public."""
        if (longest := ids.lengths.max()) > (limit := self.pos_embed.shape[1]):
            raise ValueError(f"a text has {longest} tokens and the Y-Encoder has {limit} positions: shorten it")
        masks = Masks.of(dropout_keys, self.embed_dropout.p, self.training)
        x = (masks or self.embed_dropout)(
            self.token_embed(ids.values) + F.embedding(layout.positions, self.pos_embed[0])
        )
        attend = attend_by(layout.to_self)
        for block in self.blocks:
            x = block(x, attend, masks)
        sums = x.new_zeros(len(ids), x.shape[1], dtype=torch.float32).index_add(0, layout.owners, self.norm(x).float())
        return F.normalize(self.proj((sums / layout.counts).to(x.dtype)).float(), dim=-1)
