"""All that trains in one job, which is the decoder and for InfoNCE the aligner, with their losses for each token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.aligner import Aligner
from semdec.models.buckets import Bins
from semdec.models.copying import RetokenizedSource
from semdec.models.decoder import Context, Decoder
from semdec.models.dropout import Dropout, MaskBank, make_mask_bank
from semdec.models.head import Head
from semdec.models.scaling import NO_SCALING, ScaleFactors
from semdec.settings.run import ModelConfig, YEncoderConfig
from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes: packed ids and features, and their layouts."""

    sources: Layout
    source: Tensor
    a: Tensor | None
    b: Tensor | None
    retokenized: RetokenizedSource | None
    targets: Layout
    inputs: Tensor
    """The targets without their EOS,"""
    labels: Tensor
    """and without their BOS."""
    ys: Layout | None = None
    y: Tensor | None = None
    """Only for an aligner."""
    dropout: Dropout | None = None
    bins: Bins | None = None
    """Only for a copy head at fixed sizes."""


@dataclass(frozen=True)
class ParameterGroup:
    parameters: dict[str, nn.Parameter]
    """By their stored names."""
    lr_multiplier: float = 1.0
    matrices: dict[str, int] = field(default_factory=dict)
    """Only in Muon's group: how many matrices stand one above the other in each parameter."""


class Outputs(NamedTuple):
    token_losses: dict[str, Tensor]
    """By name, a value (N,) for each target token. It is 0 for padding. A step minimizes their means."""
    pairs: Tensor | None
    """If there is an aligner, unit vectors (B, 2, E): each sample's predicted embedding, and its true one."""


class JointModel(nn.Module):
    def __init__(
        self,
        model: ModelConfig,
        y: YEncoderConfig | None,
        shape: EncoderShape,
        max_target_tokens: int,
        scale_factors: ScaleFactors = NO_SCALING,
    ) -> None:
        super().__init__()
        self.decoder, self._b_width = Decoder(model, shape, max_target_tokens, scale_factors), shape.b.width
        self.aligner = Aligner(model, y) if y else None

    def mask_bank(self, like: Tensor) -> MaskBank:
        """For all of its dropout."""
        model, rate = self.decoder.config, self.decoder.dropout_rate
        rates, layers = {rate, rate / 2 * model.is_modern}, model.num_decoder_layers
        width = max(model.d_model, model.dim_feedforward, self._b_width)
        if y := self.aligner and self.aligner.config:
            rates, layers, width = rates | {y.dropout}, max(layers, y.num_blocks), max(width, y.hidden_dim)
        return make_mask_bank(rates, layers, width, like)

    def forward(self, micro: MicroBatch, head: Head) -> Outputs:
        context = self._projected(micro)
        token_losses = {
            "ce": self._nll(micro, self.decoder.with_tokens(context, micro.retokenized, head.embedding_matrix), head)
        }
        return Outputs(token_losses, self._pairs(micro, context) if self.aligner else None)

    def nll(self, micro: MicroBatch, head: Head) -> Tensor:
        """Only the cross-entropy (N,)."""
        return self._nll(micro, self.context(micro, head.embedding_matrix), head)

    def embeddings(self, micro: MicroBatch) -> Tensor:
        """Only the pairs."""
        return self._pairs(micro, self._projected(micro))

    def _nll(self, micro: MicroBatch, context: Context, head: Head) -> Tensor:
        states = self.decoder.states(
            micro.inputs, micro.targets, context, head.embedding_matrix, micro.dropout, micro.bins
        )
        return self.decoder.nll(states, micro.labels, micro.targets, context, head)

    def _pairs(self, micro: MicroBatch, context: Context) -> Tensor:
        assert self.aligner is not None
        assert micro.ys is not None
        assert micro.y is not None
        actual = self.aligner.y_encoder.embed_packed(micro.y, micro.ys, micro.dropout)
        return torch.stack([self.aligner.predict(context), actual], 1)

    def context(self, micro: MicroBatch, embedding_matrix: Tensor) -> Context:
        """What the decoder writes from."""
        return self.decoder.with_tokens(self._projected(micro), micro.retokenized, embedding_matrix)

    def _projected(self, micro: MicroBatch) -> Context:
        return self.decoder.context(micro.a, micro.b, micro.sources, micro.source, micro.dropout)

    def weights(self) -> dict[str, nn.Parameter]:
        """All parameters, by the names that checkpoints and model folders have for them."""
        return {_stored_name(name): parameter for name, parameter in self.named_parameters()}

    def constants(self) -> dict[str, Tensor]:
        """What is stored beside them, and does not train."""
        buffers = dict(self.decoder.named_buffers())
        return {name: buffers[name] for name in self.decoder.state_dict() if name in buffers}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take these tensors as the parameters and constants. There must be one for each, of its shape."""
        names = {_stored_name(name): name for name in self.state_dict()}
        self.load_state_dict({names.get(name, name): weight for name, weight in weights.items()}, assign=True)

    def parameter_groups(self, optimizer: str) -> list[ParameterGroup]:
        """The Y-Encoder has a learning rate of its own, and Muon's matrices a group of their own."""
        rest, groups = self.weights(), []
        if optimizer == "muon":
            suited = self.decoder.matrices()
            matrices = {name: suited[parameter] for name, parameter in rest.items() if parameter in suited}
            by_shape = sorted(matrices, key=lambda name: (len(rest[name]) // matrices[name], rest[name].shape[1]))
            matrices = {name: matrices[name] for name in by_shape}  # so that Muon finds like ones side by side
            groups.append(ParameterGroup({name: rest.pop(name) for name in matrices}, matrices=matrices))
        if self.aligner:
            own = {name: rest.pop(name) for name, _ in self.aligner.y_encoder.named_parameters("y_encoder")}
            groups.append(ParameterGroup(own, self.aligner.config.lr_multiplier))
        return [ParameterGroup(rest), *groups]

    def trained_parameters(self) -> int:
        """How many parameters get a gradient with this conditioning."""
        idle = self.decoder.idle_parameters() + (self.aligner.idle_parameters() if self.aligner else 0)
        return sum(parameter.numel() for parameter in self.parameters()) - idle


def _stored_name(name: str) -> str:
    """A parameter is stored under the name that it has within its part."""
    return name.removeprefix("decoder.") if name.startswith("decoder.") else name.removeprefix("aligner.")
