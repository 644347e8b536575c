"""This module compensates for the scale of an encoder's outputs, so that one learning rate suits every encoder.

Each channel of Data A and Data B is standardized by a `FeatureNorm`, and the projections to and from the frozen
embedding matrix are multiplied by fixed `ScaleFactors`. A checkpoint's weights expect both to be applied. A model
folder has both folded into its weights, so its projections are plain linear layers.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.shards.channels import MAX_NORMALIZED_VALUE, is_faint

_NORM_BEFORE_PROJECTION = {"proj_a": "standard_a", "spread_a": "standard_a", "proj_b": "standard_b"}
"""The state-dict name of each linear layer that reads features, and that of the `FeatureNorm` on its input."""


class FeatureNorm(nn.Module):
    """A `FeatureNorm` standardizes each channel of its input with a fixed centre and scale.

    It computes in fp32, because bf16 would round away small variations around a large centre.

    A channel that is far smaller than the rest is also clipped. It may be mere noise, whose size on another machine
    could be a million times what it was in training.
    """

    centre: Tensor
    scale: Tensor
    length: Tensor
    """The L2 norm of the training vectors if they all have the same norm, and otherwise 0."""
    bound: Tensor | None
    """The largest magnitude that each channel's output may have, or None if no channel is clipped."""

    def __init__(self, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.full((width,), scale))
        self.register_buffer("length", torch.zeros(()))
        self.register_buffer("bound", None, persistent=False)
        self.register_load_state_dict_post_hook(FeatureNorm._set_bound_after_load)

    def _set_bound_after_load(self, _incompatible_keys: object) -> None:
        is_clipped = torch.from_numpy(is_faint(self.scale.float().numpy(force=True))).to(self.scale.device)
        self.bound = torch.where(is_clipped, MAX_NORMALIZED_VALUE, torch.inf) if is_clipped.any() else None

    def forward(self, x: Tensor) -> Tensor:
        standardized = (x - self.centre).div_(self.scale)
        return standardized if self.bound is None else standardized.clamp(-self.bound, self.bound)


def is_feature_norm(name: str) -> bool:
    """Return whether a state-dict name belongs to a `FeatureNorm`."""
    return name.startswith("standard_")


def add_missing_feature_norms(
    weights: Mapping[str, Tensor], a_gain: float = 1.0, b_gain: float = 1.0
) -> dict[str, Tensor]:
    """Add any missing feature norms to `weights`. An added norm only multiplies all channels by the given gain."""
    result = dict(weights)
    for projection, gain in (("proj_a", a_gain), ("proj_b", b_gain)):
        if f"{projection}.weight" in weights:
            norm = FeatureNorm(width=weights[f"{projection}.weight"].shape[1], scale=1 / gain)
            result = norm.state_dict(prefix=f"{_NORM_BEFORE_PROJECTION[projection]}.") | result
    return result


@dataclass(frozen=True)
class ScaleFactors:
    """`ScaleFactors` holds the fixed gains of two of the decoder's projections, each under that projection's name.

    Each gain is a power of two, so folding it into a weight causes no rounding.
    """

    dec_embed_proj: float = 1.0
    output_proj: float = 1.0

    def fold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Fold these gains and the feature norms into the weights, which then compute the same function without them.

        The norms' tensors stay in the result, so that `unfold` can reverse this.
        """
        folded = self._apply_gains(weights, exponent=1)
        for projection, norm in _NORM_BEFORE_PROJECTION.items():
            if f"{projection}.weight" in weights:
                # W ((x - centre) / scale) + b = (W / scale) x + (b - (W / scale) centre)
                folded_weight = weights[f"{projection}.weight"] / weights[f"{norm}.scale"]
                shift = folded_weight.double() @ weights[f"{norm}.centre"].double()
                folded[f"{projection}.weight"] = folded_weight
                folded[f"{projection}.bias"] = (weights[f"{projection}.bias"] - shift).float()
        return folded

    def unfold(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Reverse `fold`: return the weights for a model that applies these gains and the feature norms itself."""
        unfolded = self._apply_gains(weights, exponent=-1)
        for projection, norm in _NORM_BEFORE_PROJECTION.items():
            if f"{projection}.weight" in weights:
                folded_weight = weights[f"{projection}.weight"]
                shift = folded_weight.double() @ weights[f"{norm}.centre"].double()
                unfolded[f"{projection}.weight"] = folded_weight * weights[f"{norm}.scale"]
                unfolded[f"{projection}.bias"] = (weights[f"{projection}.bias"] + shift).float()
        return unfolded

    def _apply_gains(self, weights: Mapping[str, Tensor], exponent: int) -> dict[str, Tensor]:
        factors = {f"{projection}.weight": gain**exponent for projection, gain in asdict(self).items()}
        return {name: weight * factors[name] if name in factors else weight for name, weight in weights.items()}


NO_SCALING = ScaleFactors()


class ScaledLinear(nn.Linear):
    """A `ScaledLinear` is a linear layer without bias whose input is multiplied by a fixed gain.

    Scaling the initial weights instead is not equivalent, because that would not scale the effect of Adam's updates.
    """

    def __init__(self, in_features: int, out_features: int, gain: float) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        # The gain is applied to the weight, which has fewer elements than a batch of inputs.
        weight = self.weight if self.gain == 1 else self.weight * self.gain
        return F.linear(x.to(weight.dtype), weight)
