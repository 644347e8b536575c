"""What makes up for the scale of an encoder's outputs, so that one learning rate suits every encoder.

Each channel of Data A and Data B is standardized, and the table has fixed gains. A checkpoint's weights expect both.
A model folder has them folded into its weights, whose projections are then plain linear layers.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_READERS = {"proj_a": "standard_a", "spread_a": "standard_a", "proj_b": "standard_b"}


class FeatureNorm(nn.Module):
    """Works in fp32, because bf16 would round away all that varies around a large centre."""

    centre: Tensor
    scale: Tensor
    length: Tensor
    """Of the training vectors if they have one length, and otherwise 0."""

    def __init__(self, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.full((width,), scale))
        self.register_buffer("length", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre).div_(self.scale)


def with_feature_norms(weights: Mapping[str, Tensor], a_gain: float = 1.0, b_gain: float = 1.0) -> dict[str, Tensor]:
    """For weights from before format 3, which had no centre and one gain for all channels."""
    found = dict(weights)
    for side, gain in (("a", a_gain), ("b", b_gain)):
        if (weight := weights.get(f"proj_{side}.weight")) is not None:
            found = FeatureNorm(weight.shape[1], 1 / gain).state_dict(prefix=f"standard_{side}.") | found
    return found


@dataclass(frozen=True)
class ScaleFactors:
    """Each has the name of the decoder's projection that applies it, and is a power of two."""

    dec_embed_proj: float = 1.0
    output_proj: float = 1.0

    def fold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the weights of a model with these gains and its standards, those of the same function with neither."""
        found = self._scaled(weights, power=1)
        for name in _READERS.keys() & {name.removesuffix(".weight") for name in weights}:
            weight = found[f"{name}.weight"] = weights[f"{name}.weight"] / weights[f"{_READERS[name]}.scale"]
            found[f"{name}.bias"] = (weights[f"{name}.bias"] - _at_centre(weight, weights, name)).float()
        return found

    def unfold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = self._scaled(weights, power=-1)
        for name in _READERS.keys() & {name.removesuffix(".weight") for name in weights}:
            weight = weights[f"{name}.weight"]
            found[f"{name}.weight"] = weight * weights[f"{_READERS[name]}.scale"]
            found[f"{name}.bias"] = (weights[f"{name}.bias"] + _at_centre(weight, weights, name)).float()
        return found

    def _scaled(self, weights: Mapping[str, Tensor], power: int) -> dict[str, Tensor]:
        factors = {f"{name}.weight": gain**power for name, gain in asdict(self).items()}
        return {name: weight * factors[name] if name in factors else weight for name, weight in weights.items()}


NO_SCALING = ScaleFactors()


def _at_centre(weight: Tensor, weights: Mapping[str, Tensor], reader: str) -> Tensor:
    return weight.double() @ weights[f"{_READERS[reader]}.centre"].double()


class ScaledLinear(nn.Linear):
    """Multiplies its input by a gain. Other initial weights would not also scale the effect of Adam's steps."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.gain == 1 else self.weight * self.gain  # which is smaller than a batch of inputs
        return F.linear(x.to(weight.dtype), weight)
