"""The Y-Encoder, which embeds the tokens of a solution as one unit vector."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.kernels import without_cudnn_attention
from semdec.device.layout import Layout, pack_padded
from semdec.models.attention import Attend, Attention, make_attend
from semdec.models.dropout import Dropout, DropoutScope, Masks, make_mask_bank, no_dropout
from semdec.settings.run import Y_MAX_TOKENS, Y_VOCAB_SIZE, YEncoderConfig


class TransformerBlock(nn.Module):
    """A pre-norm, bidirectional Transformer block that works on packed tokens."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.self_attn = Attention(width, heads)
        self.linear1 = nn.Linear(width, 4 * width)
        self.linear2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, attend: Attend, masks: Masks | None) -> Tensor:
        dropout = masks or no_dropout
        x = x + dropout(self.self_attn(self.norm1(x), attend, masks=masks))
        return x + dropout(self.linear2(F.gelu(self.linear1(self.norm2(x)))))


class YEncoder(nn.Module):
    """A Transformer encoder with mean pooling. The predictor is trained to match its embedding of a solution."""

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
        self.hidden_dim = hidden_dim
        self.embed_dim = embed_dim
        self._num_heads = num_heads
        self._dropout_rate = dropout
        self.token_embed = nn.Embedding(vocab_size, hidden_dim, padding_idx=0)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, max_seq_len, hidden_dim))
        self.blocks = nn.ModuleList(TransformerBlock(hidden_dim, num_heads) for _ in range(num_blocks))
        self.norm = nn.LayerNorm(hidden_dim)
        self.proj = nn.Linear(hidden_dim, embed_dim)

    def forward(self, token_ids: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Embed a padded batch of ids (B, L) as unit vectors (B, embed_dim). `padding_mask` is true at real tokens."""
        dropout = None
        if self.training and self._dropout_rate:
            mask_bank = make_mask_bank([self._dropout_rate], len(self.blocks), self.hidden_dim, like=self.pos_embed)
            dropout = Dropout.from_torch_rng(mask_bank, len(token_ids), token_ids.device)
        ids, layout = pack_padded(token_ids, padding_mask)
        with without_cudnn_attention():
            return self.embed_packed(ids, layout, dropout).to(self.pos_embed.dtype)

    def embed_packed(self, ids: Tensor, layout: Layout, dropout: Dropout | None = None) -> Tensor:
        """Embed packed sequences as unit vectors (B, embed_dim) in fp32. This method is not part of the public API.

        An empty sequence pools to zeros, so all empty ones get the same embedding, which the projection's bias learns.
        """
        max_positions = self.pos_embed.shape[1]
        if layout.max_length > max_positions:
            raise ValueError(
                f"a text has {layout.max_length} tokens and the Y-Encoder has {max_positions} positions: shorten it"
            )
        lengths = layout.lengths[:, None]
        if not layout.num_tokens:
            # Attention needs a token, and every parameter needs a gradient. The pooling leaves this token out.
            ids = ids.new_zeros(1)
            layout = Layout.exact(np.arange(layout.num_sequences) == 0, ids.device)
        masks = dropout.masks(DropoutScope.Y_ENCODER, layout, self._dropout_rate) if dropout else None
        x = self.token_embed(ids) + F.embedding(layout.positions, self.pos_embed[0])
        if masks:
            x = masks(x)
        attend = make_attend(layout, layout, x, self._num_heads)
        for block in self.blocks:
            x = block(x, attend, masks)
        means = torch.where(lengths > 0, layout.sums(self.norm(x)), 0) / lengths.clamp(min=1)
        return F.normalize(self.proj(means.to(x.dtype)).float(), dim=-1)
