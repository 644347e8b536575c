"""Everything that trains in one job, which is the decoder and for InfoNCE the aligner, and what it takes in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from semdec.config import Config
from semdec.models.aligner import Aligner, PredictorLayout
from semdec.models.attention import Pattern
from semdec.models.decoder import Context, Decoder, DecoderLayout
from semdec.models.dropout import DropoutKeys
from semdec.models.gains import NO_GAINS, Gains
from semdec.models.head import Head
from semdec.models.y_encoder import YLayout
from semdec.packed import Packed
from semdec.shards.manifest import EncoderShape

Ids = Sequence[np.ndarray]


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes."""

    source: Packed
    inputs: Packed
    """The targets without their EOS."""
    labels: Tensor
    """(N,): the targets without their BOS."""
    decoder_layout: DecoderLayout
    a: Tensor | None = None
    b: Packed | None = None
    y: Packed | None = None
    """With the two layouts below, only for an aligner."""
    y_layout: YLayout | None = None
    predictor_layout: PredictorLayout | None = None
    dropout: DropoutKeys | None = None

    @staticmethod
    def of(config: Config, pattern: type[Pattern], sources: Ids, targets: Ids, ys: Ids = ()) -> "MicroBatch":
        """On the host, and as yet without features or dropout. `pattern` is the attention kernel's."""
        source, inputs = Packed.of(sources), Packed.of([ids[:-1] for ids in targets])
        labels = Packed.of([ids[1:] for ids in targets]).values.long()
        memory = config.model.memory_lengths(source.lengths)
        micro = MicroBatch(source, inputs, labels, DecoderLayout.of(config.model, inputs.lengths, memory, pattern))
        if not (ys and config.aligns):
            return micro
        y, predictor_layout = Packed.of(ys), PredictorLayout.of(config.model, source.lengths, pattern)
        return replace(micro, y=y, y_layout=YLayout.of(y.lengths, pattern), predictor_layout=predictor_layout)


@dataclass(frozen=True)
class ParameterGroup:
    parameters: dict[str, nn.Parameter]
    """By their stored names."""
    lr_multiplier: float = 1.0
    matrices: dict[str, int] = field(default_factory=dict)
    """Only in Muon's group: how many matrices stand one above the other in each parameter."""


class Outputs(NamedTuple):
    token_losses: dict[str, Tensor]
    """By name, a value (N,) for each target token. A step minimizes their means."""
    pairs: Tensor | None
    """If there is an aligner, unit vectors (B, 2, E): each sample's predicted embedding, and its true one."""


class JointModel(nn.Module):
    def __init__(self, config: Config, shape: EncoderShape, max_target_tokens: int, gains: Gains = NO_GAINS) -> None:
        super().__init__()
        self._uses_muon = config.train.optimizer == "muon"
        self.decoder = Decoder(config.model, shape, max_target_tokens, gains)
        self.aligner = Aligner(config.model, config.y_encoder) if config.aligns else None

    def forward(self, micro: MicroBatch, head: Head) -> Outputs:
        context = self.context(micro)
        token_losses = {"ce": self._nll(micro, context, head)}
        return Outputs(token_losses, self._pairs(micro, context) if self.aligner else None)

    def nll(self, micro: MicroBatch, head: Head) -> Tensor:
        """Only the cross-entropy (N,)."""
        return self._nll(micro, self.context(micro), head)

    def embeddings(self, micro: MicroBatch) -> Tensor:
        """Only the pairs."""
        return self._pairs(micro, self.context(micro))

    def _nll(self, micro: MicroBatch, context: Context, head: Head) -> Tensor:
        hidden = self.decoder.hidden(micro.inputs, context, head.table, micro.decoder_layout, micro.dropout)
        return self.decoder.nll(hidden, micro.labels, context, head, micro.decoder_layout)

    def _pairs(self, micro: MicroBatch, context: Context) -> Tensor:
        assert self.aligner
        assert micro.y
        assert micro.y_layout
        assert micro.predictor_layout
        keys = micro.dropout.y if micro.dropout else None
        actual = self.aligner.y_encoder.embed_packed(micro.y, micro.y_layout, keys)
        return torch.stack([self.aligner.predict(context, micro.predictor_layout), actual], 1)

    def context(self, micro: MicroBatch) -> Context:
        return self.decoder.context(micro.a, micro.b, len(micro.inputs), micro.source.values, micro.dropout)

    def weights(self) -> dict[str, nn.Parameter]:
        """All parameters, by the names that checkpoints and model folders have for them."""
        return {_stored_name(name): parameter for name, parameter in self.named_parameters()}

    def constants(self) -> dict[str, Tensor]:
        """What is stored beside them, and does not train."""
        return {"prior.counts": self.decoder.prior.counts} if self.decoder.prior else {}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take these tensors as the parameters and constants. There must be one for each, of its shape."""
        names = {_stored_name(name): name for name in self.state_dict()}
        self.load_state_dict({names.get(name, name): weight for name, weight in weights.items()}, assign=True)

    def parameter_groups(self) -> list[ParameterGroup]:
        """The Y-Encoder has a learning rate of its own, and Muon's matrices a group of their own."""
        rest, groups = self.weights(), []
        if self._uses_muon:
            suited = self.decoder.matrices()
            matrices = {name: suited[parameter] for name, parameter in rest.items() if parameter in suited}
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
