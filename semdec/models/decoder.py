"""The decoder: target ids and the encoder's features in, hidden states out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.attention import Attend, attend_padded, attend_within, normed, rotated, rotations, sinusoids
from semdec.models.buckets import Bins, Buckets
from semdec.models.copying import CopyHead, Pairs, RetokenizedSource, mixed_nll
from semdec.models.dropout import Dropout, Masks, Part
from semdec.models.head import Candidates, Head, TokenPrior
from semdec.models.layers import LAYERS
from semdec.models.scaling import NO_SCALING, FeatureNorm, ScaledLinear, ScaleFactors
from semdec.settings.run import SPREAD_TOKENS, ModelConfig
from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class Context:
    """What the decoder knows of a batch of problems, at its own width."""

    prefix: Tensor | None
    memory: Tensor
    layout: Layout
    """The memory's."""
    source: Tensor | None = None
    """For a copy head: the id behind each row of the memory."""


class States(NamedTuple):
    hidden: Tensor
    """(N, d_model): the state that predicts the token after each input."""
    pairs: Pairs | None
    """Of those states with the problems' tokens, for a copy head."""


class Decoder(nn.Module):
    """Holds only what trains, and only what its conditioning uses. The frozen table is an argument.

    The classic block has dropout within its layers. The modern one has it on what goes into them and comes out.
    """

    def __init__(
        self, config: ModelConfig, shape: EncoderShape, max_target_tokens: int, scale_factors: ScaleFactors = NO_SCALING
    ) -> None:
        super().__init__()
        self.config, self.d_model, self.dropout_rate = config, config.d_model, config.dropout or 0.0
        if config.uses_a:
            self.standard_a, self.proj_a = FeatureNorm(shape.a.width), nn.Linear(shape.a.width, config.d_model)
        if config.uses_b:
            self.standard_b, self.proj_b = FeatureNorm(shape.b.width), nn.Linear(shape.b.width, config.d_model)
        elif config.spreads_a:
            self.spread_a = nn.Linear(shape.a.width, SPREAD_TOKENS * config.d_model)
        else:
            self.null_memory = nn.Parameter(0.02 * torch.randn(1, 1, config.d_model))
        self.dec_embed_proj = ScaledLinear(shape.table.width, config.d_model, scale_factors.dec_embed_proj)
        self.pos_embed = nn.Embedding(max_target_tokens, config.d_model)
        nn.init.normal_(self.pos_embed.weight, std=0.02)
        layers = nn.ModuleList(LAYERS[config.block](config) for _ in range(config.num_decoder_layers))
        self.decoder = nn.ModuleDict({"layers": layers})  # the names that nn.TransformerDecoder gives them
        if config.head == "untied":
            self.lm_head = nn.Linear(config.d_model, shape.table_rows, bias=False)
        else:
            self.output_proj = ScaledLinear(config.d_model, shape.table.width, scale_factors.output_proj)
        self.prior = TokenPrior(shape.table_rows, config.d_model) if config.has_prior else None
        self.copy_head = CopyHead(config.d_model, config.nhead, bool(config.spans)) if config.copies else None

    @property
    def layers(self) -> Any:
        return self.decoder["layers"]

    def context(
        self,
        a: Tensor | None,
        b: Tensor | None,
        layout: Layout,
        source: Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> Context:
        """Project Data A, and Data B in this layout. One that the conditioning does not use may be None."""
        a = self.standard_a(a).to(self.proj_a.weight.dtype) if self.config.uses_a else None
        prefix = self.proj_a(a) if self.config.uses_a else None
        if self.config.spreads_a:
            return Context(prefix, self.spread_a(a).view(-1, self.d_model), layout.each(SPREAD_TOKENS))
        if not self.config.uses_b:
            return Context(prefix, self.null_memory[0].expand(layout.count, -1), layout.each(1))
        b = self.standard_b(b).to(self.proj_b.weight.dtype)
        masks = self._masks(dropout, Part.MEMORY, layout) if self.config.is_modern else None
        memory = self.proj_b(masks(b) if masks else b)
        if self.config.ordered:  # attention is blind to order, and wav2vec 2.0's frames know only their neighbours
            memory = memory + sinusoids(layout.positions, self.d_model).to(memory.dtype)
        return Context(prefix, memory, layout, source)

    def with_tokens(self, context: Context, retokenized: RetokenizedSource | None, embedding_matrix: Tensor) -> Context:
        """For a copy head the memory has a row for each token that it can copy, which says what token that is.

        It also has the token before, moved by one channel to tell the two apart. That shows where a span begins.
        """
        if not self.copy_head:
            return context
        if retokenized:
            states = retokenized.states(context.memory, context.layout)
            context = Context(context.prefix, states, retokenized.layout, retokenized.ids)
        if not self.copy_head.spans:
            return context
        assert context.source is not None
        rows = normed(self.dec_embed_proj(F.embedding(context.source, embedding_matrix)))
        before = rows.roll((1, 1), (0, 1)).where(context.layout.positions[:, None] > 0, 0)
        return replace(context, memory=normed(context.memory) + rows + before)

    def head(self, embedding_matrix: Tensor, tokens: int, candidates: Candidates | None = None) -> Head:
        """The output head for about this many tokens. Valid until the weights change."""
        if self.config.head == "untied":
            return Head(embedding_matrix, self.lm_head.weight, None, tokens)
        return Head(embedding_matrix, self.output_proj.weight, self.output_proj.gain, tokens, self.prior, candidates)

    def nll(self, states: States, labels: Tensor, layout: Layout, context: Context, head: Head) -> Tensor:
        """(N,): each label's loss. Padding has none."""
        nll = head.nll(states.hidden, labels)
        if self.copy_head and states.pairs:
            log_shares = self.copy_head.in_buckets(states.pairs, states.hidden, context.memory)
            nll = mixed_nll(log_shares, states.pairs, nll, labels)
        return layout.masked(nll)

    def embed(self, ids: Tensor, positions: Tensor, embedding_matrix: Tensor, masks: Masks | None = None) -> Tensor:
        x = self.dec_embed_proj(F.embedding(ids, embedding_matrix))
        return (masks(masks.tokens(x)) if masks else x) + self.pos_embed(positions)

    def rope(self, places: Tensor) -> Tensor | None:
        """What self-attention is `rotated` by, for tokens at these places of their sequences."""
        return rotations(places, self.d_model // self.config.nhead) if self.config.is_modern else None

    def output_norm(self, x: Tensor) -> Tensor:
        """A classic layer ends with a norm of its own."""
        return normed(x) if self.config.is_modern else x

    def states(
        self,
        ids: Tensor,
        layout: Layout,
        context: Context,
        embedding_matrix: Tensor,
        dropout: Dropout | None = None,
        bins: Bins | None = None,
    ) -> States:
        """Run the layers over these packed inputs."""
        if layout.longest > (limit := self.pos_embed.num_embeddings):
            raise ValueError(f"a target has {layout.longest} tokens and the decoder has {limit} positions: shorten it")
        outer = self._masks(dropout, Part.DECODER, layout) if self.config.is_modern else None
        x, places = self.embed(ids, layout.positions, embedding_matrix, outer), layout
        if context.prefix is not None:
            x, places = layout.prefixed(x, context.prefix)
        parts = [] if self.config.is_modern else [(Part.DECODER, places), (Part.MEMORY, context.layout)]
        inner = [self._masks(dropout, *part) for part in parts]
        to_self = attend_within(places, places, x, self.config.nhead, causal=True)
        to_self = rotated(to_self, self.rope(places.positions))
        pairs = self._pairs(ids, layout, context, bins) if self.copy_head else None
        to_memory = self._to_memory(places, context, pairs, x)
        for layer in self.layers:
            x = layer(x, to_self, to_memory, layer.multihead_attn.keys_and_values(context.memory), *inner)
        if context.prefix is not None:
            x, pairs = layout.without_prefixes(x), pairs and pairs.without_prefixes(layout)
        x = self.output_norm(x)
        return States(outer(x) if outer else x, pairs)

    def _pairs(self, ids: Tensor, layout: Layout, context: Context, bins: Bins | None) -> Pairs:
        assert context.source is not None
        if context.prefix is not None:
            ids, layout = layout.prefixed(ids, ids.new_full((layout.count,), -1))
        buckets = Buckets.of(layout, context.layout, bins)
        return Pairs.of(buckets, ids, context.source, context.layout.positions, self.config.has_match_features)

    def _to_memory(self, places: Layout, context: Context, pairs: Pairs | None, like: Tensor) -> Attend:
        """A copy head's marks bias it. Flash attention takes no bias, so then it is padded on a GPU too."""
        if not (self.copy_head and pairs and self.config.has_match_features):
            return attend_within(places, context.layout, like, self.config.nhead)
        dtype = torch.float32 if like.is_cpu else like.dtype
        biases = [
            self.copy_head.attention_bias(match_features, dtype).where(sees[:, None], -torch.inf)
            for match_features, sees in zip(pairs.match_features, pairs.buckets.sees, strict=True)
            if match_features is not None
        ]
        return partial(attend_padded, pairs.buckets, biases)

    def _masks(self, dropout: Dropout | None, part: Part, layout: Layout) -> Masks | None:
        return dropout.masks(part, layout, self.dropout_rate) if dropout else None

    def matrices(self) -> dict[nn.Parameter, int]:
        """The weights that suit Muon, each with the number of matrices that stand one above the other in it.

        Each head's queries, keys and values count as matrices of their own, which are far cheaper to orthogonalize.
        """
        found: dict[Any, int] = {}
        for layer in self.layers:
            found |= {linear.weight: 1 for linear in layer.modules() if isinstance(linear, nn.Linear)}
            for attention in (layer.self_attn, layer.multihead_attn):
                found[attention.in_proj_weight] = 3 * attention.heads
        projections = {"proj_b": 1, "spread_a": SPREAD_TOKENS, "dec_embed_proj": 1, "output_proj": 1}
        return found | {getattr(self, name).weight: count for name, count in projections.items() if hasattr(self, name)}

    def idle_parameters(self) -> int:
        """How many get no gradient, because the memory is one constant."""
        idle = sum(layer.multihead_attn.idle_with_one_key() for layer in self.layers)
        return 0 if self.config.has_memory else idle


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside the block; afterwards the model is as it was."""
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)
