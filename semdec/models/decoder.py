"""The decoder: target ids and the encoder's features in, hidden states out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.config import SPREAD_TOKENS, ModelConfig
from semdec.models.attention import Buckets, Pattern, attend_by, normed, rotated, rotations
from semdec.models.dropout import DropoutKeys, Masks
from semdec.models.gains import NO_GAINS, Gains, ScaledLinear
from semdec.models.head import Candidates, CopyHead, CorrectedHead, Head, TiedHead, TokenPrior, UntiedHead
from semdec.models.layers import LAYERS
from semdec.packed import Packed, positions_of, starts_of
from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class DecoderLayout:
    """The indexes for one micro-batch. They follow from its lengths, so a reading thread can make them."""

    positions: Tensor
    places: Tensor
    """The same with the prefixes counted."""
    with_prefix: Tensor | None
    """Orders the target's rows, followed by the prefixes, so that each sequence starts with its prefix."""
    without_prefix: Tensor | None
    to_self: Pattern
    to_memory: Pattern
    to_copy: Buckets | None

    @staticmethod
    def of(model: ModelConfig, inputs: np.ndarray, memory: np.ndarray, pattern: type[Pattern]) -> "DecoderLayout":
        tokens = inputs + model.uses_a
        places = positions_of(tokens)
        return DecoderLayout(
            positions=torch.from_numpy(positions_of(inputs)),
            places=torch.from_numpy(places),
            with_prefix=prefix_order(inputs) if model.uses_a else None,
            without_prefix=torch.from_numpy(np.flatnonzero(places)) if model.uses_a else None,
            to_self=pattern.of(tokens, tokens, causal=True),
            to_memory=pattern.of(tokens, memory),
            to_copy=Buckets.of(inputs, memory) if model.copies else None,
        )


@dataclass(frozen=True)
class Context:
    """What the decoder knows of a batch of problems, at its own width."""

    prefix: Tensor | None
    memory: Packed
    source: Tensor | None = None
    """For a copy head: the id behind each row of the memory."""


class Decoder(nn.Module):
    """Holds only what trains, and only what its conditioning uses. The frozen table is an argument.

    The classic block has dropout within its layers. The modern one has it on what goes into them and comes out.
    """

    def __init__(
        self, config: ModelConfig, shape: EncoderShape, max_target_tokens: int, gains: Gains = NO_GAINS
    ) -> None:
        super().__init__()
        self.config, self.d_model = config, config.d_model
        if config.uses_a:
            self.proj_a = ScaledLinear(shape.a.width, config.d_model, gains.proj_a)
        if config.uses_b:
            self.proj_b = ScaledLinear(shape.b.width, config.d_model, gains.proj_b)
        elif config.spreads_a:
            self.spread_a = ScaledLinear(shape.a.width, SPREAD_TOKENS * config.d_model, gains.spread_a)
        else:
            self.null_memory = nn.Parameter(0.02 * torch.randn(1, 1, config.d_model))
        self.dec_embed_proj = ScaledLinear(shape.table.width, config.d_model, gains.dec_embed_proj, bias=False)
        self.pos_embed = nn.Embedding(max_target_tokens, config.d_model)
        nn.init.normal_(self.pos_embed.weight, std=0.02)
        layers = nn.ModuleList(LAYERS[config.block](config) for _ in range(config.num_decoder_layers))
        self.decoder = nn.ModuleDict({"layers": layers})  # the names that nn.TransformerDecoder gives them
        if config.head == "untied":
            self.lm_head = nn.Linear(config.d_model, shape.table_rows, bias=False)
        else:
            self.output_proj = ScaledLinear(config.d_model, shape.table.width, gains.output_proj, bias=False)
        self.prior = TokenPrior(shape.table_rows, config.d_model) if config.has_prior else None
        self.copy_head = CopyHead(config.d_model) if config.copies else None

    @property
    def layers(self) -> Any:
        return self.decoder["layers"]

    def context(
        self,
        a: Tensor | None,
        b: Packed | None,
        batch_size: int,
        source: Tensor | None = None,
        dropout: DropoutKeys | None = None,
    ) -> Context:
        """Project Data A and Data B. One that the conditioning does not use may be None."""
        prefix = self.proj_a(a) if self.config.uses_a else None
        if self.config.spreads_a:
            return Context(prefix, Packed.from_padded(self.spread_a(a).unflatten(1, (SPREAD_TOKENS, -1))))
        if not self.config.uses_b:
            return Context(prefix, Packed.singles(self.null_memory[0].expand(batch_size, -1)))
        assert b is not None
        masks = self._masks(dropout.memory) if dropout and self.config.is_modern else None
        return Context(prefix, b.like(self.proj_b(masks(b.values) if masks else b.values)), source)

    def head(self, table: Tensor, tokens: int, compiled: bool = False, candidates: Candidates | None = None) -> Head:
        """The output head for about this many tokens. Valid until the weights change."""
        if self.config.head == "untied":
            return UntiedHead(table, self.lm_head.weight)
        if self.prior:
            return CorrectedHead(table, self.output_proj.weight, self.output_proj.gain, self.prior, candidates)
        return TiedHead(table, self.output_proj.weight, tokens, compiled, candidates, self.output_proj.gain)

    def nll(self, hidden: Tensor, labels: Tensor, context: Context, head: Head, layout: DecoderLayout) -> Tensor:
        """(N,): each label's loss, from the result of `hidden`."""
        nll = head.nll(hidden, labels)
        if not self.copy_head:
            return nll
        assert context.source is not None
        assert layout.to_copy is not None
        return self.copy_head.nll(nll, hidden, labels, context.memory.values, context.source, layout.to_copy)

    def embed(self, ids: Tensor, positions: Tensor, table: Tensor, masks: Masks | None = None) -> Tensor:
        x = self.dec_embed_proj(F.embedding(ids, table))
        return (masks(masks.tokens(x)) if masks else x) + self.pos_embed(positions)

    def turns(self, places: Tensor) -> Tensor | None:
        """What self-attention is `rotated` by, for tokens at these places of their sequences."""
        return rotations(places, self.d_model // self.config.nhead) if self.config.is_modern else None

    def last_norm(self, x: Tensor) -> Tensor:
        """A classic layer ends with a norm of its own."""
        return normed(x) if self.config.is_modern else x

    def hidden(
        self, inputs: Packed, context: Context, table: Tensor, layout: DecoderLayout, dropout: DropoutKeys | None = None
    ) -> Tensor:
        """(N, d_model): the state that predicts the token after each input."""
        if (longest := inputs.lengths.max()) > (limit := self.pos_embed.num_embeddings):
            raise ValueError(f"a target has {longest} tokens and the decoder has {limit} positions: shorten it")
        masks = [self._masks(keys) for keys in (dropout.decoder, dropout.memory)] if dropout else [None]
        outer, inner = (masks[0], []) if self.config.is_modern else (None, masks)
        x = prefixed(self.embed(inputs.values, layout.positions, table, outer), context.prefix, layout.with_prefix)
        to_self = rotated(attend_by(layout.to_self), self.turns(layout.places))
        to_memory = attend_by(layout.to_memory)
        for layer in self.layers:
            memory = layer.multihead_attn.keys_and_values(context.memory.values)
            x = layer(x, to_self, to_memory, memory, *filter(None, inner))
        x = self.last_norm(x if layout.without_prefix is None else x.index_select(0, layout.without_prefix))
        return outer(x) if outer else x

    def _masks(self, keys: Tensor) -> Masks | None:
        return Masks.of(keys, self.config.dropout, self.training)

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


def prefix_order(lengths: np.ndarray) -> Tensor:
    """The `order` that `prefixed` takes, for sequences of these lengths."""
    rows = lengths.sum()
    return torch.from_numpy(np.insert(np.arange(rows), starts_of(lengths), rows + np.arange(len(lengths))))


def prefixed(rows: Tensor, prefixes: Tensor | None, order: Tensor | None) -> Tensor:
    """Packed rows with each sequence's prefix in front of it, if there are prefixes."""
    return rows if prefixes is None or order is None else torch.cat([rows, prefixes]).index_select(0, order)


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
