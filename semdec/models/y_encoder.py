"""The Y-Encoder: a solution's tokens in, one unit vector out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.kernels import without_cudnn_attention
from semdec.device.layout import Layout, unpadded
from semdec.models.attention import Attend, Attention, attend_within
from semdec.models.dropout import Dropout, Masks, Part, make_mask_bank, unmasked
from semdec.settings.run import Y_MAX_TOKENS, Y_VOCAB_SIZE, YEncoderConfig


class TransformerBlock(nn.Module):
    """Pre-norm and bidirectional, for packed tokens."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.self_attn = Attention(width, heads)
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, attend: Attend, masks: Masks | None) -> Tensor:
        drop = masks or unmasked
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
        self.hidden_dim, self.embed_dim, self._heads, self._rate = hidden_dim, embed_dim, num_heads, dropout
        self.token_embed = nn.Embedding(vocab_size, hidden_dim, padding_idx=0)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, max_seq_len, hidden_dim))
        self.blocks = nn.ModuleList(TransformerBlock(hidden_dim, num_heads) for _ in range(num_blocks))
        self.norm = nn.LayerNorm(hidden_dim)
        self.proj = nn.Linear(hidden_dim, embed_dim)

    def forward(self, token_ids: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Unit vectors (B, embed_dim) for ids (B, L). `padding_mask` is true at the real tokens."""
        mask_bank = make_mask_bank([self._rate * self.training], len(self.blocks), self.hidden_dim, self.pos_embed)
        dropout = Dropout.drawn(mask_bank, len(token_ids), token_ids.device) if mask_bank else None
        with without_cudnn_attention():
            return self.embed_packed(*unpadded(token_ids, padding_mask), dropout).to(self.pos_embed.dtype)

    def embed_packed(self, ids: Tensor, layout: Layout, dropout: Dropout | None = None) -> Tensor:
        """The same in fp32, for training. Not public."""
        if layout.longest > (limit := self.pos_embed.shape[1]):
            raise ValueError(f"a text has {layout.longest} tokens and the Y-Encoder has {limit} positions: shorten it")
        masks = dropout.masks(Part.Y, layout, self._rate) if dropout else None
        x = (masks or unmasked)(self.token_embed(ids) + F.embedding(layout.positions, self.pos_embed[0]))
        attend = attend_within(layout, layout, x, self._heads)
        for block in self.blocks:
            x = block(x, attend, masks)
        means = layout.sums(self.norm(x)) / layout.lengths.clamp(min=1)[:, None]
        return F.normalize(self.proj(means.to(x.dtype)).float(), dim=-1)
