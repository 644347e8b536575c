"""The predictor: guesses the Y-Encoder's embedding of the solution from the problem alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.data.packed import Packed
from semdec.models.attention import Attention, PackedAttention


class Predictor(nn.Module):
    def __init__(self, width: int, heads: int, embed_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.attn = Attention(width, heads, dropout=0.0)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, embed_dim))

    def forward(self, features: Packed) -> Tensor:
        """Unit vectors (B, embed_dim) in fp32, from each problem's projected features."""
        queries = Packed.singles(self.query.expand(len(features), -1))
        memory = self.attn.keys_and_values(features.values)
        pooled = self.attn(queries.values, PackedAttention(queries, features), memory)
        return F.normalize(self.mlp(pooled).float(), dim=-1)
