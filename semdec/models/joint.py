"""Everything that trains in one job: the decoder and, for InfoNCE, the aligner."""

from collections.abc import Mapping
from dataclasses import dataclass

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


class JointModel(nn.Module):
    def __init__(self, config: Config, shape: EncoderShape, max_target_tokens: int, gains: Gains = NO_GAINS) -> None:
        super().__init__()
        self.decoder = Decoder(config.model, shape, max_target_tokens, gains)
        self.aligner = Aligner(config.model, config.y_encoder) if config.aligns else None

    def forward(self, micro: MicroBatch, head: Head) -> tuple[Tensor, Tensor | None]:
        """Each target token's loss (N,) and, if there is an aligner, its pairs of embeddings (B, 2, E)."""
        context = self.context(micro)
        nll = self.decoder.nll(micro.inputs, micro.labels, context, head, micro.layout.decoder, micro.dropout)
        return nll, self.aligner(micro, context) if self.aligner else None

    def nll(self, micro: MicroBatch, head: Head) -> Tensor:
        """The first of those alone, without dropout."""
        return self.decoder.nll(micro.inputs, micro.labels, self.context(micro), head, micro.layout.decoder)

    def embeddings(self, micro: MicroBatch) -> Tensor:
        """The second alone."""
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
