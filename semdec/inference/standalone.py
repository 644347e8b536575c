"""The decoder as a self-contained PyTorch module, which wraps an encoder, takes padded batches and returns logits."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.kernels import without_cudnn_attention
from semdec.device.layout import pack_padded
from semdec.frozen.feature_specs import encoder_shape, measure_text_features
from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.vocabulary import TokenIds, embedding_matrix_of, special_ids
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.models.decoder import Context, Decoder, eval_mode
from semdec.models.dropout import Dropout, make_mask_bank
from semdec.models.scaling import ScaleFactors, add_missing_feature_norms
from semdec.settings.decoding import Decoding
from semdec.settings.run import MAX_TARGET_TOKENS, Conditioning, ModelConfig

_OTHER_PARTS_OF_A_RUN = "encoder", "predictor", "y_encoder", "standard_a", "standard_b"


class _Standalone(Decoder):
    """The shared implementation of the two public decoders, which differ only in their conditioning."""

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
        backbone = TextBackbone(encoder)
        a, b = measure_text_features(backbone, tokenizer.vocab_size)
        shape = encoder_shape(a, b, embedding_matrix_of(backbone.model), tokenizer.vocab_size)
        super().__init__(config, shape, MAX_TARGET_TOKENS)

        # The scales that a run applies to its inputs are folded into the initial weights, leaving plain linear layers.
        self.standard_a = self.standard_b = nn.Identity()  # type: ignore[assignment]
        weights = add_missing_feature_norms(self.state_dict(), shape.a.gain, shape.b.gain)
        self.load_state_dict(ScaleFactors(shape.table.gain, shape.head_gain).fold(weights), strict=False)
        if self._conditioning == "none":  # these are never used, but give both classes the same parameter names
            self.proj_a = nn.Linear(shape.a.width, d_model).requires_grad_(False)
            self.proj_b = nn.Linear(shape.b.width, d_model).requires_grad_(False)

        self._backbone = backbone
        self.tokenizer = tokenizer
        self.vocab_size = tokenizer.vocab_size
        self.hidden_size = shape.table.width
        self.bos_id, self.eos_id = special_ids(tokenizer, shape.table_rows)
        self.pad_id = tokenizer.pad_token_id
        self.register_load_state_dict_pre_hook(_adapt_weights_of_a_run)

    @property
    def encoder(self) -> nn.Module:
        """The frozen encoder. It follows `.to()`, and is left out of `parameters()`, `state_dict()` and `train()`."""
        return self._backbone.model

    def encode(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return Data A (batch, width) and Data B (batch, length, width)."""
        return self._backbone.encode_padded(input_ids, attention_mask)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return logits (batch, length, vocabulary). `decoder_input_ids` start with BOS, and are right-padded."""
        embedding_matrix = self._embedding_matrix()
        context = self._context(input_ids, attention_mask)
        rate = self.dropout_rate if self.training else 0
        width = max(self.config.d_model, self.config.dim_feedforward)
        mask_bank = make_mask_bank([rate], self.config.num_decoder_layers, width, embedding_matrix)
        dropout = (
            Dropout.from_torch_rng(mask_bank, len(decoder_input_ids), decoder_input_ids.device) if mask_bank else None
        )
        with without_cudnn_attention():
            hidden = self.states(*pack_padded(decoder_input_ids), context, embedding_matrix, dropout).hidden
        return F.linear(self.output_proj(hidden), embedding_matrix).unflatten(0, decoder_input_ids.shape)

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, max_new_tokens: int = 256, temperature: float = 1.0
    ) -> Tensor:
        """Return generated ids (batch, length) that start with BOS. They are padded with the pad id, or else EOS."""
        answers: list[tuple[int, ...]] = [()] * len(input_ids)
        if max_new_tokens > 0:
            # `vocab_size` leaves out added tokens, and EOS may be one of those.
            num_tokens = len(self.tokenizer) if hasattr(self.tokenizer, "__len__") else self.vocab_size
            decoding = Decoding(max_new_tokens, temperature)
            seeds = torch.randint(2**62, (len(input_ids), 1), device="cpu").numpy()
            with eval_mode(self):
                request = GenerationRequest(self._context(input_ids, attention_mask), decoding, seeds)
                head = self.head(self._embedding_matrix(), len(answers) * max_new_tokens)
                generator = SequenceGenerator(self, head, TokenIds(self.bos_id, self.eos_id, num_tokens))
                answers = [hypothesis.ids for (hypothesis,) in generator.generate(request)]
        longest = max(map(len, answers))
        pad_id = self.eos_id if self.pad_id is None else self.pad_id
        return input_ids.new_tensor([[self.bos_id, *ids] + [pad_id] * (longest - len(ids)) for ids in answers])

    def _embedding_matrix(self) -> Tensor:
        return embedding_matrix_of(self.encoder).to(self.output_proj.weight.dtype)

    def _context(self, input_ids: Tensor, attention_mask: Tensor) -> Context:
        if self._conditioning == "none":
            _, layout = pack_padded(input_ids)
            return self.context(None, None, layout)
        a, b = self.encode(input_ids, attention_mask)
        return self.context(a, *pack_padded(b, attention_mask))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to()`, `.cuda()` and `.half()` all go through this method, and torch has no public hook for them.
        self.encoder._apply(fn)
        return super()._apply(fn, recurse)


class SemanticConditionedDecoder(_Standalone):
    """A decoder that takes the problem's Data A as a prefix token, and attends to its Data B."""

    _conditioning = "both"


class DecoderNoConditioning(_Standalone):
    """The ablation: the same decoder with no prefix and a learned constant as memory. It never sees the problem."""

    _conditioning = "none"


def _adapt_weights_of_a_run(module: _Standalone, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` accept a run's weights, which have other parts and another number of positions."""
    other_parts = tuple(f"{prefix}{part}." for part in _OTHER_PARTS_OF_A_RUN)
    for name in [name for name in weights if name.startswith(other_parts)]:
        del weights[name]
    if module.config.conditioning == "none":
        for name, parameter in module.named_parameters():
            if name.startswith(("proj_a.", "proj_b.")):
                weights.setdefault(prefix + name, parameter)

    positions = module.pos_embed
    loaded = weights.get(f"{prefix}pos_embed.weight")
    if (
        loaded is not None
        and len(loaded) != positions.num_embeddings
        and loaded.shape[1:] == positions.weight.shape[1:]
    ):
        positions.num_embeddings = len(loaded)
        positions.weight.data = positions.weight.new_empty(loaded.shape)
        positions.weight.grad = None
