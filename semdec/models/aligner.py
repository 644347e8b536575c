"""The two models that InfoNCE aligns.

The Y-Encoder embeds a solution, and the predictor predicts that embedding from the problem.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.attention import Attention, make_attend
from semdec.models.decoder import Context
from semdec.models.y_encoder import YEncoder
from semdec.settings.run import ModelConfig, YEncoderConfig


class Predictor(nn.Module):
    """A `Predictor` pools a problem's features by attention with one learned query, and passes the result to an MLP."""

    def __init__(self, width: int, heads: int, embed_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.attn = Attention(width, heads)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, embed_dim))

    def forward(self, features: Tensor, layout: Layout) -> Tensor:
        """Map the packed features of B problems to unit vectors (B, embed_dim) in fp32."""
        attend = make_attend(layout.with_uniform_length(1), layout, features, self.attn.heads)
        pooled = self.attn(self.query.expand(layout.num_sequences, -1), attend, self.attn.keys_and_values(features))
        return F.normalize(self.mlp(pooled).float(), dim=-1)


class Aligner(nn.Module):
    """An `Aligner` holds the predictor and the Y-Encoder."""

    def __init__(self, model_config: ModelConfig, config: YEncoderConfig) -> None:
        super().__init__()
        self.config = config
        self._has_memory = model_config.has_memory
        self.predictor = Predictor(model_config.d_model, model_config.nhead, config.embed_dim)
        self.y_encoder = YEncoder(
            hidden_dim=config.hidden_dim,
            embed_dim=config.embed_dim,
            num_heads=config.num_heads,
            num_blocks=config.num_blocks,
            dropout=config.dropout,
        )

    def predict(self, context: Context) -> Tensor:
        """Predict the embedding of each problem's solution, from the same prefix and memory that the decoder sees."""
        if context.prefix is None:
            return self.predictor(context.memory, context.layout)
        if not self._has_memory:  # the layout then has one vector for each problem, just like the prefix
            return self.predictor(context.prefix, context.layout)
        features, layout = context.layout.add_prefixes(context.memory, context.prefix)
        return self.predictor(features, layout)

    def count_unused_parameters(self) -> int:
        """Count the parameters that get no gradient. If the prefix is the only key, the query has no effect."""
        if self._has_memory:
            return 0
        return self.predictor.attn.count_query_key_parameters() + self.predictor.query.numel()
