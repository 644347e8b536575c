"""What InfoNCE aligns: the Y-Encoder's embedding of a solution, and a predictor's guess at it from the problem."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.config import ModelConfig, YEncoderConfig
from semdec.models.attention import Attention, Pattern, attend_by
from semdec.models.decoder import Context, prefix_order, prefixed
from semdec.models.y_encoder import YEncoder


@dataclass(frozen=True)
class PredictorLayout:
    with_prefix: Tensor | None
    """As the decoder's, where the predictor sees both the prefix and the memory."""
    to_features: Pattern

    @staticmethod
    def of(model: ModelConfig, source: np.ndarray, pattern: type[Pattern]) -> "PredictorLayout":
        memory, sees_both = model.memory_lengths(source), model.uses_a and model.has_memory
        to_features = pattern.of(np.ones_like(source), memory + sees_both)
        return PredictorLayout(prefix_order(memory) if sees_both else None, to_features)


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


class Aligner(nn.Module):
    def __init__(self, model: ModelConfig, config: YEncoderConfig) -> None:
        super().__init__()
        self.config, self._has_memory = config, model.has_memory
        self.predictor = Predictor(model.d_model, model.nhead, config.embed_dim)
        self.y_encoder = YEncoder(
            hidden_dim=config.hidden_dim,
            embed_dim=config.embed_dim,
            num_heads=config.num_heads,
            num_blocks=config.num_blocks,
            dropout=config.dropout,
        )

    def predict(self, context: Context, layout: PredictorLayout) -> Tensor:
        """The predictor sees what the decoder does, through the decoder's projections."""
        both = prefixed(context.memory.values, context.prefix, layout.with_prefix)
        return self.predictor(both if self._has_memory else context.prefix, len(context.memory), layout.to_features)

    def idle_parameters(self) -> int:
        """With the prefix alone there is one key, so the learned query gets no gradient either."""
        return 0 if self._has_memory else self.predictor.attn.idle_with_one_key() + self.predictor.query.numel()
