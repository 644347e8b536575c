"""What InfoNCE aligns: the Y-Encoder's embedding of a solution, and a predictor's guess at it from the problem."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.attention import Attention, attend_within
from semdec.models.decoder import Context
from semdec.models.y_encoder import YEncoder
from semdec.settings.run import ModelConfig, YEncoderConfig


class Predictor(nn.Module):
    def __init__(self, width: int, heads: int, embed_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.attn = Attention(width, heads)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, embed_dim))

    def forward(self, features: Tensor, layout: Layout) -> Tensor:
        """Unit vectors (B, embed_dim) in fp32, from each problem's packed, projected features."""
        attend = attend_within(layout.each(1), layout, features, self.attn.heads)
        pooled = self.attn(self.query.expand(layout.count, -1), attend, self.attn.keys_and_values(features))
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

    def predict(self, context: Context) -> Tensor:
        """The predictor sees what the decoder does, through the decoder's projections."""
        if context.prefix is None:
            return self.predictor(context.memory, context.layout)
        if not self._has_memory:
            return self.predictor(context.prefix, context.layout)
        return self.predictor(*context.layout.prefixed(context.memory, context.prefix))

    def idle_parameters(self) -> int:
        """With the prefix alone there is one key, so the learned query gets no gradient either."""
        return 0 if self._has_memory else self.predictor.attn.idle_with_one_key() + self.predictor.query.numel()
