"""Everything that trains in one job: the decoder and, for InfoNCE, the predictor and the Y-Encoder."""

import torch
from torch import Tensor

from semdec.config import Config
from semdec.data.batch import MicroBatch
from semdec.data.layout import PredictorLayout
from semdec.data.manifest import EncoderShape
from semdec.models.decoder import Context, Decoder, prefixed
from semdec.models.head import Head
from semdec.models.predictor import Predictor
from semdec.models.y_encoder import YEncoder


class JointModel(Decoder):
    def __init__(self, config: Config, shape: EncoderShape, max_target_tokens: int) -> None:
        super().__init__(config.model, shape, max_target_tokens)
        self.aligns = config.aligns
        if self.aligns:
            y = config.y_encoder
            self.predictor = Predictor(config.model.d_model, config.model.nhead, y.embed_dim)
            self.y_encoder = YEncoder(
                hidden_dim=y.hidden_dim,
                embed_dim=y.embed_dim,
                num_heads=y.num_heads,
                num_blocks=y.num_blocks,
                dropout=y.dropout,
            )

    def forward(self, micro: MicroBatch, head: Head | None, embed: bool) -> tuple[Tensor | None, Tensor | None]:
        """With a `head`, each target token's loss (N,). With `embed`, the predicted and true embeddings (B, 2, E)."""
        context, layout = self.context_of(micro), micro.layout
        nll = self.nll(micro.inputs, micro.labels, context, head, layout.decoder, micro.dropout) if head else None
        if not embed:
            return nll, None
        assert layout.predictor is not None
        assert layout.y_encoder is not None
        actual = self.y_encoder.embed_packed(micro.y, layout.y_encoder, micro.dropout.y if micro.dropout else None)
        return nll, torch.stack([self.predict(context, layout.predictor), actual], 1)

    def context_of(self, micro: MicroBatch) -> Context:
        return self.context(micro.a, micro.b, len(micro.inputs), micro.source.values)

    def trained_parameters(self) -> int:
        idle = self.predictor.attn.idle_with_one_key() + self.d_model if self.aligns and not self.config.uses_b else 0
        return super().trained_parameters() - idle

    def predict(self, context: Context, layout: PredictorLayout) -> Tensor:
        """The predictor sees this arm's inputs, through the projections that it shares with the decoder."""
        both = prefixed(context.memory.values, context.prefix, layout.with_prefix)
        return self.predictor(both if self.config.uses_b else context.prefix, len(context.memory), layout.to_features)
