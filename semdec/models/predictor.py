"""The predictor: guesses the Y-Encoder's embedding of the solution from the problem alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.data.layout import Pattern
from semdec.models.attention import Attention, attend_by


class Predictor(nn.Module):
    def __init__(self, width: int, heads: int, embed_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.attn = Attention(width, heads, dropout=0.0)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, embed_dim))

    def forward(self, features: Tensor, problems: int, pattern: Pattern) -> Tensor:
        """Unit vectors (B, embed_dim) in fp32, from each problem's packed, projected features."""
        pooled = self.attn(self.query.expand(problems, -1), attend_by(pattern), self.attn.keys_and_values(features))
        return F.normalize(self.mlp(pooled).float(), dim=-1)
