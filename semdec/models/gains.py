"""Fixed gains that make up for the scale of an encoder's outputs, so that one learning rate suits every encoder.

Only a training job and its checkpoints have them. Everywhere else they are folded into the weights, and the
projections are plain linear layers. They are powers of two, so folding is exact.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class Gains:
    """Each has the name of the decoder's projection that applies it."""

    proj_a: float = 1.0
    proj_b: float = 1.0
    dec_embed_proj: float = 1.0
    output_proj: float = 1.0
    spread_a: float = 1.0

    @staticmethod
    def of(shape: EncoderShape, head_gain: float) -> "Gains":
        return Gains(shape.a.gain, shape.b.gain, shape.table.gain, head_gain, shape.a.gain)

    def fold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the weights of a model with these gains, those of the same function with none."""
        return self._scaled(weights, power=1)

    def unfold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._scaled(weights, power=-1)

    def _scaled(self, weights: Mapping[str, Tensor], power: int) -> dict[str, Tensor]:
        factors = {f"{name}.weight": gain**power for name, gain in asdict(self).items()}
        return {name: weight * factors[name] if name in factors else weight for name, weight in weights.items()}


NO_GAINS = Gains()


class ScaledLinear(nn.Linear):
    """Multiplies its input by a gain. Other initial weights would not also scale the effect of Adam's steps."""

    def __init__(self, inputs: int, outputs: int, gain: float, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.gain == 1 else self.weight * self.gain  # which is smaller than a batch of inputs
        return F.linear(x.to(weight.dtype), weight, self.bias)
