"""Choosing the layers of a backbone that a new shard set stores as Data B."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone
from semdec.settings.layers import layer_numbers
from semdec.shards.manifest import StoredLayers
from semdec.shards.samples import FEATURE_DTYPE

_MAX_DEFAULT_WIDTH = 3 * 768
"""The default layers together are at most this wide, so a large encoder's features take no more room than one layer."""
_MAX_DEFAULT_MAGNITUDE = float(np.finfo(FEATURE_DTYPE).max) / 2
"""An inner layer has no final norm. It is no default if the probe's values come this near to overflowing fp16."""


class ChosenLayers(NamedTuple):
    """The values of `EncoderInfo.layer` and `EncoderInfo.layers`."""

    layer: int | None = None
    layers: StoredLayers | None = None


def select_named_layers(backbone: Backbone, choice: int | str) -> ChosenLayers:
    """Make the backbone give the layers that `--layer` names."""
    states = backbone.dummy_hidden_states()
    if not states and choice == -1:
        return ChosenLayers()
    if not states:
        raise SemdecError("the encoder does not give its hidden states.", "Leave out --layer.")
    numbers = layer_numbers(choice, len(states) - 1, "--layer")
    if len({states[number].shape for number in numbers}) > 1:
        raise SemdecError(
            f"the layers of --layer {choice} differ in shape, so they cannot be stored side by side.",
            "Build a set for each layer.",
        )
    return _select(backbone, numbers, states)


def select_default_layers(backbone: Backbone, max_count: int, probe_inputs: list[Any]) -> ChosenLayers:
    """Make the backbone give up to `max_count` evenly spaced layers that end with its last."""
    states = backbone.dummy_hidden_states() if max_count > 1 else []
    if (
        len(states) < 2 or len({state.shape for state in states}) > 1
    ):  # it reports none, or it is a pyramid of stages such as ResNet
        return ChosenLayers()
    depth, width = len(states) - 1, states[-1].shape[-1]
    count = min(max_count, depth, _MAX_DEFAULT_WIDTH // width)
    if count < 2:
        return ChosenLayers()
    numbers = [depth - depth // count * steps for steps in reversed(range(count))]

    _select(backbone, numbers, states)
    features = backbone(probe_inputs).b.chunk(count, dim=1)
    fits = [bool(layer.abs().max() <= _MAX_DEFAULT_MAGNITUDE) for layer in features]
    return _select(backbone, [n for n, is_safe in zip(numbers, fits, strict=True) if is_safe or n == depth], states)


def select_early_layer(backbone: Backbone) -> ChosenLayers:
    """Make the backbone give the layer at a third of its depth, or its last if its layers differ in shape."""
    states = backbone.dummy_hidden_states()
    if len(states) < 2 or len({state.shape for state in states}) > 1:
        return ChosenLayers()
    return _select(backbone, [math.ceil((len(states) - 1) / 3)], states)


def _select(backbone: Backbone, numbers: list[int], states: list[Tensor]) -> ChosenLayers:
    depth = len(states) - 1
    backbone.select_layers([None if number == depth else number for number in numbers])
    if len(numbers) > 1:
        return ChosenLayers(layers=StoredLayers(numbers, depth))
    return ChosenLayers(layer=backbone.layers[0])
