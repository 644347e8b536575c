"""Everything that trains in one job: the decoder and, for InfoNCE, the aligner."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from semdec.config import Config
from semdec.data.batch import MicroBatch
from semdec.data.manifest import EncoderShape
from semdec.models.aligner import Aligner
from semdec.models.decoder import Context, Decoder
from semdec.models.gains import NO_GAINS, Gains
from semdec.models.head import Head


@dataclass(frozen=True)
class ParameterGroup:
    parameters: dict[str, nn.Parameter]
    """By their stored names."""
    lr_multiplier: float = 1.0


class Outputs(NamedTuple):
    token_losses: dict[str, Tensor]
    """By name, a value (N,) for each target token. A step minimizes their means."""
    pairs: Tensor | None
    """The aligner's embeddings (B, 2, E), if there is one."""


class JointModel(nn.Module):
    def __init__(self, config: Config, shape: EncoderShape, max_target_tokens: int, gains: Gains = NO_GAINS) -> None:
        super().__init__()
        self.decoder = Decoder(config.model, shape, max_target_tokens, gains)
        self.aligner = Aligner(config.model, config.y_encoder) if config.aligns else None

    def forward(self, micro: MicroBatch, head: Head) -> Outputs:
        context, layout = self.context(micro), micro.layout.decoder
        hidden = self.decoder.hidden(micro.inputs, context, head.table, layout, micro.dropout)
        token_losses = {"ce": self.decoder.nll(hidden, micro.labels, context, head, layout)}
        return Outputs(token_losses, self.aligner(micro, context) if self.aligner else None)

    def nll(self, micro: MicroBatch, head: Head) -> Tensor:
        """Only the cross-entropy (N,), for validation."""
        context, layout = self.context(micro), micro.layout.decoder
        hidden = self.decoder.hidden(micro.inputs, context, head.table, layout)
        return self.decoder.nll(hidden, micro.labels, context, head, layout)

    def embeddings(self, micro: MicroBatch) -> Tensor:
        """Only the pairs."""
        assert self.aligner
        return self.aligner(micro, self.context(micro))

    def context(self, micro: MicroBatch) -> Context:
        return self.decoder.context(micro.a, micro.b, len(micro.inputs), micro.source.values)

    def weights(self) -> dict[str, nn.Parameter]:
        """All parameters, by the names that checkpoints and model folders have for them."""
        return {_stored_name(name): parameter for name, parameter in self.named_parameters()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take these tensors as the parameters. There must be one for each, of its shape."""
        names = {_stored_name(name): name for name, _ in self.named_parameters()}
        self.load_state_dict({names.get(name, name): weight for name, weight in weights.items()}, assign=True)

    def parameter_groups(self) -> list[ParameterGroup]:
        """The Y-Encoder has a learning rate of its own, and all else has the run's."""
        if not self.aligner:
            return [ParameterGroup(self.weights())]
        own = dict(self.aligner.y_encoder.named_parameters("y_encoder"))
        others = {name: parameter for name, parameter in self.weights().items() if name not in own}
        return [ParameterGroup(others), ParameterGroup(own, self.aligner.config.lr_multiplier)]

    def trained_parameters(self) -> int:
        """How many parameters get a gradient with this conditioning."""
        idle = self.decoder.idle_parameters() + (self.aligner.idle_parameters() if self.aligner else 0)
        return sum(parameter.numel() for parameter in self.parameters()) - idle


def _stored_name(name: str) -> str:
    """A parameter is stored under the name that it has within its part."""
    return name.removeprefix("decoder.") if name.startswith("decoder.") else name.removeprefix("aligner.")
