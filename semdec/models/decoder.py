"""The decoder, which turns target token ids and the encoder's features into hidden states.

Sequences are packed (see `Layout`). Shapes use B for the number of samples and N for the number of target tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.device.transfer import to_device
from semdec.models.attention import (
    Attend,
    Attention,
    attend_padded,
    make_attend,
    norm,
    rope_cos_sin,
    sinusoidal_embedding,
    with_rope,
)
from semdec.models.buckets import Bins, Buckets
from semdec.models.copying import CopyBatch, CopyHead, RetokenizedSource, mixed_nll
from semdec.models.ctc import CtcHead, Frames, pool_frames
from semdec.models.dropout import Dropout, DropoutScope, Masks
from semdec.models.head import Candidates, Head
from semdec.models.layers import LAYERS
from semdec.models.scaling import NO_SCALING, FeatureNorm, ScaledLinear, ScaleFactors
from semdec.models.token_prior import TokenPrior
from semdec.settings.run import SPREAD_TOKENS, ModelConfig
from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class Context:
    """A `Context` is what the decoder is conditioned on: a batch of problems, projected to the decoder's width."""

    prefix: Tensor | None
    """The projected Data A, (B, d_model), which is inserted in front of each target as one extra token."""
    memory: Tensor
    """The packed vectors that cross-attention reads, each of width d_model. They are usually projected Data B."""
    layout: Layout
    """The layout of `memory`."""
    source_ids: Tensor | None = None
    """The token id of each vector in `memory`. Only a copy head needs the ids."""
    frames: Frames | None = None
    """What a CTC head spells the texts from, if the model has one."""
    original: tuple[Tensor, Tensor] | None = None
    """The memory that `select` has repeated parts of, and the index in it of each vector of `memory`."""

    def select(self, problems: np.ndarray) -> "Context":
        """Return the decoder's context for the problems at these indices, which may repeat. It has no `frames`."""
        tokens, layout = self.layout.select(problems)
        prefix = None if self.prefix is None else self.prefix[to_device(problems, self.prefix.device)]
        source_ids = None if self.source_ids is None else self.source_ids[tokens]
        return Context(prefix, self.memory[tokens], layout, source_ids, original=(self.memory, tokens))

    def keys_and_values(self, attention: Attention) -> tuple[Tensor, ...]:
        """Project the memory for a layer's cross-attention. A vector that is repeated is projected only once."""
        if not self.original or len(self.original[0]) >= len(self.memory):
            return attention.keys_and_values(self.memory)
        memory, indices = self.original
        return tuple(x.index_select(0, indices) for x in attention.keys_and_values(memory))


class States(NamedTuple):
    """The result of the decoder's layers, from which the output head computes logits or losses."""

    hidden: Tensor
    """The hidden state of each input token, which predicts the next token, (N, d_model)."""
    copy_batch: CopyBatch | None
    """The pairing of these tokens with their problems' tokens, if the model has a copy head."""


class Decoder(nn.Module):
    """A Transformer decoder that is conditioned on a frozen encoder's features.

    It holds only trainable parameters, and only those that its conditioning uses. The frozen embedding matrix is passed
    to each method that needs it. With the classic block, dropout is applied inside the layers. With the modern block,
    it is applied to the inputs and the output of the stack of layers.
    """

    def __init__(
        self, config: ModelConfig, shape: EncoderShape, max_target_tokens: int, scale_factors: ScaleFactors = NO_SCALING
    ) -> None:
        super().__init__()
        self.config = config
        self.d_model = config.d_model
        self.dropout_rate = config.dropout or 0.0
        vocab_size = shape.table_rows
        embedding_dim = shape.table.width

        # The attribute names below are the keys of stored checkpoints.
        if config.uses_a:
            self.standard_a = FeatureNorm(shape.a.width)
            self.proj_a = nn.Linear(shape.a.width, config.d_model)
        if config.uses_b:
            self.standard_b = FeatureNorm(shape.b.width)
            self.proj_b = nn.Linear(shape.b.width, config.d_model)
        elif config.spreads_a:  # the memory is a few vectors that are projected from Data A
            self.spread_a = nn.Linear(shape.a.width, SPREAD_TOKENS * config.d_model)
        else:  # the memory is one learned vector, whatever the problem
            self.null_memory = nn.Parameter(0.02 * torch.randn(1, 1, config.d_model))

        self.dec_embed_proj = ScaledLinear(embedding_dim, config.d_model, scale_factors.dec_embed_proj)
        self.pos_embed = nn.Embedding(max_target_tokens, config.d_model)
        nn.init.normal_(self.pos_embed.weight, std=0.02)

        layers = nn.ModuleList(LAYERS[config.block](config) for _ in range(config.num_decoder_layers))
        self.decoder = nn.ModuleDict({"layers": layers})  # gives the layers the same keys as in nn.TransformerDecoder

        if config.head == "untied":
            self.lm_head = nn.Linear(config.d_model, vocab_size, bias=False)
        else:
            self.output_proj = ScaledLinear(config.d_model, embedding_dim, scale_factors.output_proj)
        self.prior = TokenPrior(vocab_size, config.d_model) if config.has_prior else None
        self.copy_head = (
            CopyHead(config.d_model, config.nhead, config.has_match_features) if config.has_copy_head else None
        )
        self.ctc_head = CtcHead(config.d_model, config.ctc_outputs) if config.ctc_outputs else None

    @property
    def layers(self) -> Any:
        return self.decoder["layers"]

    @property
    def max_positions(self) -> int:
        """The maximum number of input tokens in a target."""
        return self.pos_embed.num_embeddings

    def context(
        self,
        a: Tensor | None,
        b: Tensor | None,
        layout: Layout,
        source_ids: Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> Context:
        """Project Data A, and Data B as packed in `layout`. Either may be None if the model does not use it."""
        prefix = None
        if self.config.uses_a:
            a = self.standard_a(a).to(self.proj_a.weight.dtype)
            prefix = self.proj_a(a)
        if self.config.spreads_a:
            memory = self.spread_a(a).view(-1, self.d_model)
            return Context(prefix, memory, layout.with_uniform_length(SPREAD_TOKENS))
        if not self.config.uses_b:
            memory = self.null_memory[0].expand(layout.num_sequences, -1)
            return Context(prefix, memory, layout.with_uniform_length(1))

        assert b is not None
        b, layout = pool_frames(b, layout, self.config.ctc_stride or 1)
        b = self.standard_b(b).to(self.proj_b.weight.dtype)
        masks = self._dropout_masks(dropout, DropoutScope.MEMORY, layout) if self.config.is_modern else None
        memory = self.proj_b(masks(b) if masks else b)
        frames = self.ctc_head.encode(memory, layout) if self.ctc_head else None
        if self.config.ordered:  # attention ignores order, and wav2vec 2.0's frames encode only relative positions
            memory = memory + sinusoidal_embedding(layout.positions, self.d_model).to(memory.dtype)
        return Context(prefix, memory, layout, source_ids, frames)

    def prepare_for_copying(
        self, context: Context, retokenized: RetokenizedSource | None, embedding_matrix: Tensor
    ) -> Context:
        """Prepare the memory for a copy head, so that it has one vector for each token that can be copied.

        If the head uses match features, each vector also gets the embeddings of its token and of the previous token.
        The previous token shows where a span begins. Without a copy head, the context is returned unchanged.
        """
        if not self.copy_head:
            return context
        if retokenized:
            memory = retokenized.align_features(context.memory, context.layout)
            context = Context(context.prefix, memory, retokenized.layout, retokenized.ids)
        if not self.copy_head.has_match_features:
            return context

        assert context.source_ids is not None
        embeddings = norm(self.dec_embed_proj(F.embedding(context.source_ids, embedding_matrix)))
        # Rolling the channels as well as the tokens keeps the two embeddings distinguishable in their sum.
        previous_embeddings = embeddings.roll(shifts=(1, 1), dims=(0, 1))
        previous_embeddings = torch.where(context.layout.positions[:, None] > 0, previous_embeddings, 0)
        return replace(context, memory=norm(context.memory) + embeddings + previous_embeddings)

    def states(
        self,
        ids: Tensor,
        layout: Layout,
        context: Context,
        embedding_matrix: Tensor,
        dropout: Dropout | None = None,
        bins: Bins | None = None,
    ) -> States:
        """Run the layers over the packed target tokens `ids` (N,), whose layout is `layout`."""
        if layout.max_length > self.max_positions:
            raise ValueError(
                f"a target has {layout.max_length} tokens "
                f"and the decoder has {self.max_positions} positions: shorten it"
            )
        masks = self._dropout_masks(dropout, DropoutScope.DECODER, layout) if self.config.is_modern else None
        x = self.embed(ids, layout.positions, embedding_matrix, masks)
        query_layout = layout
        if context.prefix is not None:
            x, query_layout = layout.add_prefixes(x, context.prefix)

        layer_dropout = self._layer_dropout(dropout, query_layout, context.layout)
        self_attention = make_attend(query_layout, query_layout, x, self.config.nhead, causal=True)
        self_attention = with_rope(self_attention, self.rope(query_layout.positions))
        copy_batch = self._make_copy_batch(ids, layout, context, bins) if self.copy_head else None
        cross_attention = self._make_cross_attention(query_layout, context, copy_batch, x)
        for layer in self.layers:
            memory_kv = context.keys_and_values(layer.multihead_attn)
            x = layer(x, self_attention, cross_attention, memory_kv, **layer_dropout)

        if context.prefix is not None:
            x = layout.remove_prefixes(x)
            if copy_batch:
                copy_batch = copy_batch.remove_prefixes(layout)
        x = self.output_norm(x)
        return States(masks(x) if masks else x, copy_batch)

    def head(self, embedding_matrix: Tensor, tokens: int, candidates: Candidates | None = None) -> Head:
        """Build the output head, optimized for about this many `tokens`. It is valid until the weights change."""
        if self.config.head == "untied":
            return Head(embedding_matrix, self.lm_head.weight, scale=None, num_tokens=tokens)
        return Head(
            embedding_matrix,
            self.output_proj.weight,
            scale=self.output_proj.gain,
            num_tokens=tokens,
            prior=self.prior,
            candidates=candidates,
        )

    def nll(self, states: States, labels: Tensor, layout: Layout, context: Context, head: Head) -> Tensor:
        """Return the negative log-likelihood of each label, (N,). It is 0 at padding tokens."""
        return layout.zero_padding(self.with_copying(head.nll(states.hidden, labels), states, labels, context))

    def with_copying(self, vocab_nll: Tensor, states: States, labels: Tensor, context: Context) -> Tensor:
        """Turn each label's loss under the vocabulary's softmax into the model's, which a copy head may lower."""
        if not (self.copy_head and states.copy_batch):
            return vocab_nll
        pointer_log_probs = self.copy_head.pointer_log_probs_by_bucket(states.copy_batch, states.hidden, context.memory)
        return mixed_nll(pointer_log_probs, states.copy_batch, vocab_nll, labels)

    def embed(self, ids: Tensor, positions: Tensor, embedding_matrix: Tensor, masks: Masks | None = None) -> Tensor:
        """Return the input of the first layer: each token's projected embedding plus its position embedding."""
        x = self.dec_embed_proj(F.embedding(ids, embedding_matrix))
        if masks:
            x = masks(masks.drop_tokens(x))
        return x + self.pos_embed(positions)

    def rope(self, positions: Tensor) -> Tensor | None:
        """Return the rotary position embedding for these positions, or None for the classic block, which has none."""
        return rope_cos_sin(positions, self.d_model // self.config.nhead) if self.config.is_modern else None

    def output_norm(self, x: Tensor) -> Tensor:
        """Normalize the output of the last layer. A classic layer is post-norm, so its output needs nothing more."""
        return norm(x) if self.config.is_modern else x

    def _make_copy_batch(self, ids: Tensor, layout: Layout, context: Context, bins: Bins | None) -> CopyBatch:
        assert context.source_ids is not None
        if context.prefix is not None:
            prefix_ids = ids.new_full((layout.num_sequences,), -1)  # an id that matches no source token
            ids, layout = layout.add_prefixes(ids, prefix_ids)
        return CopyBatch.build(
            Buckets.from_layouts(layout, context.layout, bins),
            target_ids=ids,
            source_ids=context.source_ids,
            source_positions=context.layout.positions,
            has_match_features=self.config.has_match_features,
        )

    def _make_cross_attention(
        self, query_layout: Layout, context: Context, copy_batch: CopyBatch | None, x: Tensor
    ) -> Attend:
        """Return the function with which the tokens x attend to the memory.

        A copy head's match features bias the attention scores. Flash attention takes no bias, so in that case the
        sequences are padded even on a GPU.
        """
        if not (self.copy_head and copy_batch and self.config.has_match_features):
            return make_attend(query_layout, context.layout, x, self.config.nhead)
        dtype = torch.float32 if x.is_cpu else x.dtype  # `Padding.pad` converts to fp32 on a CPU
        biases = []
        for match_features, mask in zip(copy_batch.match_features, copy_batch.buckets.attention_masks, strict=True):
            assert match_features is not None
            biases.append(torch.where(mask[:, None], self.copy_head.attention_bias(match_features, dtype), -torch.inf))
        return partial(attend_padded, copy_batch.buckets, biases)

    def _layer_dropout(
        self, dropout: Dropout | None, query_layout: Layout, memory_layout: Layout
    ) -> dict[str, Masks | None]:
        """Return the keyword arguments that give a layer its dropout masks. A modern layer takes none."""
        if self.config.is_modern:
            return {}
        return {
            "masks": self._dropout_masks(dropout, DropoutScope.DECODER, query_layout),
            "memory_masks": self._dropout_masks(dropout, DropoutScope.MEMORY, memory_layout),
        }

    def _dropout_masks(self, dropout: Dropout | None, scope: DropoutScope, layout: Layout) -> Masks | None:
        return dropout.masks(scope, layout, self.dropout_rate) if dropout else None

    def muon_matrix_counts(self) -> dict[nn.Parameter, int]:
        """Map each weight that Muon should train to the number of separate matrices that are stacked in it.

        Each attention head's query, key and value projections count as separate matrices, which are far cheaper to
        orthogonalize than the whole weight.
        """
        counts: dict[Any, int] = {}
        for layer in self.layers:
            counts |= {module.weight: 1 for module in layer.modules() if isinstance(module, nn.Linear)}
            for attention in (layer.self_attn, layer.multihead_attn):
                counts[attention.in_proj_weight] = 3 * attention.heads
        for block in self.ctc_head.blocks if self.ctc_head else ():
            counts |= {module.weight: 1 for module in block.modules() if isinstance(module, nn.Linear)}
        for name, count in {"proj_b": 1, "spread_a": SPREAD_TOKENS, "dec_embed_proj": 1, "output_proj": 1}.items():
            if hasattr(self, name):
                counts[getattr(self, name).weight] = count
        return counts

    def count_unused_parameters(self) -> int:
        """Count the parameters that get no gradient. If the memory is a single vector, its keys have no effect."""
        if self.config.has_memory:
            return 0
        return sum(layer.multihead_attn.count_query_key_parameters() for layer in self.layers)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode and disable gradients inside the block. Restore the model's mode afterwards."""
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)
