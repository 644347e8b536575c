"""The decoder as a self-contained module: it takes an encoder and padded batches, and returns full logits."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.kernels import without_cudnn_attention
from semdec.device.layout import unpadded
from semdec.frozen.text import TextBackbone, measure_features, shape_of
from semdec.frozen.vocabulary import TokenIds, embedding_matrix_of, special_ids
from semdec.inference.generator import Request, SequenceGenerator
from semdec.models.decoder import Context, Decoder, evaluating
from semdec.models.dropout import Dropout, make_mask_bank
from semdec.models.scaling import ScaleFactors, with_feature_norms
from semdec.settings.commands import Decoding
from semdec.settings.run import MAX_TARGET_TOKENS, Conditioning, ModelConfig


class _Standalone(Decoder):
    _conditioning: ClassVar[Conditioning]

    def __init__(
        self,
        encoder: nn.Module,
        tokenizer: Any,
        d_model: int = ModelConfig.d_model,
        nhead: int = ModelConfig.nhead,
        num_decoder_layers: int = ModelConfig.num_decoder_layers,
        dim_feedforward: int = ModelConfig.dim_feedforward,
        dropout: float | None = ModelConfig.dropout,
    ) -> None:
        config = ModelConfig(d_model, nhead, num_decoder_layers, dim_feedforward, dropout, self._conditioning)
        frozen = TextBackbone(encoder)
        shape = shape_of(
            *measure_features(frozen, tokenizer.vocab_size), embedding_matrix_of(frozen.model), tokenizer.vocab_size
        )
        super().__init__(config, shape, MAX_TARGET_TOKENS)
        # It starts on the scale that a run does, and has plain weights alone.
        self.standard_a = self.standard_b = nn.Identity()  # type: ignore[assignment]
        weights = with_feature_norms(self.state_dict(), shape.a.gain, shape.b.gain)
        self.load_state_dict(ScaleFactors(shape.table.gain, shape.head_gain).fold(weights), strict=False)
        if self._conditioning == "none":  # never used or trained: they give both classes the same names
            self.proj_a = nn.Linear(shape.a.width, d_model).requires_grad_(False)
            self.proj_b = nn.Linear(shape.b.width, d_model).requires_grad_(False)
        self._frozen, self.tokenizer = frozen, tokenizer
        self.vocab_size, self.hidden_size = tokenizer.vocab_size, shape.table.width
        self.bos_id, self.eos_id = special_ids(tokenizer, shape.table_rows)
        self.pad_id = tokenizer.pad_token_id
        self.register_load_state_dict_pre_hook(_take_a_runs_weights)

    @property
    def encoder(self) -> nn.Module:
        """It follows `.to()`, and is no part of `parameters()`, `state_dict()` or `train()`."""
        return self._frozen.model

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Data A (B, A) and Data B (B, L, H)."""
        return self._frozen.padded(input_ids, attention_mask)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Logits (B, T, V) for `decoder_input_ids` (B, T), which start with BOS and are padded on the right."""
        embedding_matrix, context = self._table(), self._context(input_ids, attention_mask)
        config, ids = self.config, decoder_input_ids
        width = max(config.d_model, config.dim_feedforward)
        mask_bank = make_mask_bank(
            [self.dropout_rate * self.training], config.num_decoder_layers, width, embedding_matrix
        )
        dropout = Dropout.drawn(mask_bank, len(ids), ids.device) if mask_bank else None
        with without_cudnn_attention():
            hidden = self.states(*unpadded(ids), context, embedding_matrix, dropout).hidden
        return F.linear(self.output_proj(hidden), embedding_matrix).unflatten(0, ids.shape)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, max_new_tokens: int = 256, temperature: float = 1.0
    ) -> Tensor:
        """Ids (B, 1 + n) that start with BOS. After its EOS a row holds the pad id, or EOS if there is none."""
        # `vocab_size` leaves out added tokens, which EOS may be one of.
        size = len(self.tokenizer) if hasattr(self.tokenizer, "__len__") else self.vocab_size
        rows: list[tuple[int, ...]] = [()] * len(input_ids)
        if max_new_tokens > 0:
            ids, decoding = TokenIds(self.bos_id, self.eos_id, size), Decoding(max_new_tokens, temperature)
            keys = torch.randint(2**62, (len(input_ids), 1), device="cpu").numpy()
            with evaluating(self):
                context = self._context(input_ids, attention_mask)
                head = self.head(self._table(), len(rows) * max_new_tokens)
                rows = [
                    answer.ids
                    for (answer,) in SequenceGenerator(self, head, ids).write(Request(context, decoding, keys))
                ]
        longest, pad = max(map(len, rows)), self.eos_id if self.pad_id is None else self.pad_id
        return input_ids.new_tensor([[self.bos_id, *row] + [pad] * (longest - len(row)) for row in rows])

    def _table(self) -> Tensor:
        return embedding_matrix_of(self.encoder).to(self.output_proj.weight.dtype)

    def _context(self, input_ids: Tensor, attention_mask: Tensor) -> Context:
        if self._conditioning == "none":
            return self.context(None, None, unpadded(input_ids)[1])
        a, b = self.encode(input_ids, attention_mask)
        return self.context(a, *unpadded(b, attention_mask))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.encoder._apply(fn)
        return super()._apply(fn, recurse)


class SemanticConditionedDecoder(_Standalone):
    """Writes an answer with the problem's Data A as a prefix token and its Data B as memory."""

    _conditioning = "both"


class DecoderNoConditioning(_Standalone):
    """The ablation: the same decoder with no prefix and a learned constant as memory. It never sees the problem."""

    _conditioning = "none"


def _take_a_runs_weights(module: _Standalone, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """They may have other parts beside the decoder, and have as many positions as the run's longest target."""
    others = tuple(f"{prefix}{part}." for part in ("encoder", "predictor", "y_encoder", "standard_a", "standard_b"))
    for name in [name for name in weights if name.startswith(others)]:
        del weights[name]
    for name, idle in module.named_parameters():
        if module.config.conditioning == "none" and name.startswith(("proj_a.", "proj_b.")):
            weights.setdefault(prefix + name, idle)
    own, theirs = module.pos_embed, weights.get(f"{prefix}pos_embed.weight")
    if theirs is not None and len(theirs) != own.num_embeddings and theirs.shape[1:] == own.weight.shape[1:]:
        own.num_embeddings, own.weight.data, own.weight.grad = len(theirs), own.weight.new_empty(theirs.shape), None
