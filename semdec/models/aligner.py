"""What InfoNCE aligns: the Y-Encoder's embedding of a solution, and a predictor's guess at it from the problem."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.config import ModelConfig, YEncoderConfig
from semdec.data.batch import MicroBatch
from semdec.data.layout import Pattern, PredictorLayout
from semdec.models.attention import Attention, attend_by
from semdec.models.decoder import Context, prefixed
from semdec.models.y_encoder import YEncoder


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
        self.config, self._uses_b = config, model.uses_b
        self.predictor = Predictor(model.d_model, model.nhead, config.embed_dim)
        self.y_encoder = YEncoder(
            hidden_dim=config.hidden_dim,
            embed_dim=config.embed_dim,
            num_heads=config.num_heads,
            num_blocks=config.num_blocks,
            dropout=config.dropout,
        )

    def forward(self, micro: MicroBatch, context: Context) -> Tensor:
        """Unit vectors (B, 2, E): each sample's predicted embedding, and its true one."""
        layout = micro.layout
        assert layout.predictor is not None
        assert layout.y_encoder is not None
        actual = self.y_encoder.embed_packed(micro.y, layout.y_encoder, micro.dropout.y if micro.dropout else None)
        return torch.stack([self.predict(context, layout.predictor), actual], 1)

    def predict(self, context: Context, layout: PredictorLayout) -> Tensor:
        """The predictor sees what the decoder does, through the decoder's projections."""
        both = prefixed(context.memory.values, context.prefix, layout.with_prefix)
        return self.predictor(both if self._uses_b else context.prefix, len(context.memory), layout.to_features)

    def idle_parameters(self) -> int:
        """With Data A alone there is one key, so the learned query gets no gradient either."""
        return 0 if self._uses_b else self.predictor.attn.idle_with_one_key() + self.predictor.query.numel()
