"""Probes that run a backbone on a few inputs to learn how it behaves, so that no list of architectures is needed."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from semdec.errors import SemdecError
from semdec.frozen.audio_backbone import AudioBackbone
from semdec.frozen.backbone import Backbone, accepts_argument
from semdec.frozen.media_backbone import MediaBackbone
from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.vocabulary import embedding_matrix_of

_SHORT_TEXT_TOKENS = 9
_FP32_TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCE = 3e-2
_MAX_HALF_PRECISION_ERROR = 0.02  # as a fraction of a channel's standard deviation


def find_text_backbone(model: Any, wrap: Callable[[nn.Module], TextBackbone]) -> TextBackbone:
    """Wrap the outermost submodule that turns token ids alone into a vector per token, such as CLIP's text tower.

    A model with remote code is not searched: if it fails, its code is more likely broken than multimodal.
    """
    candidates = [model]
    if type(model).__module__.startswith("transformers."):
        candidates += [module for module in model.modules() if module is not model and _reads_token_ids(module)]
    errors: list[BaseException] = []
    for module in candidates:
        try:
            backbone = wrap(module)
            embedding_matrix_of(backbone.model)
            ids = backbone.dummy_input()
            backbone([ids[:_SHORT_TEXT_TOKENS], ids])
        except SemdecError as error:
            errors.append(error.__cause__ or error)
        except Exception as error:  # each model raises a different error when it lacks pixels or a decoder's ids
            errors.append(error)
        else:
            return backbone
    raise errors[0]


@torch.no_grad()
def depends_on_any(backbone: Backbone, weights: Collection[nn.Parameter]) -> bool:
    """Return whether the features depend on any of these weights, by filling the weights with NaN.

    The weights stay NaN, so that a later use of one cannot go unnoticed.
    """
    if not weights:
        return False
    for weight in weights:
        weight.fill_(torch.nan)
    return not _flat_features(backbone, [backbone.dummy_input()], index=0).isfinite().all()


def is_padding_invariant(backbone: TextBackbone) -> bool:
    """Return whether a text has the same features alone as in a batch with a longer text."""
    long = backbone.dummy_input()
    short = long[:_SHORT_TEXT_TOKENS]
    alone = _flat_features(backbone, [short], index=0)
    padded = _flat_features(backbone, [short, long], index=0)
    return _are_close(alone, padded, in_fp32=backbone.dtype == torch.float32)


def can_pad_clips(backbone: AudioBackbone) -> bool:
    """Return whether a clip has the same features alone as in a padded batch with a longer clip."""
    if not backbone.has_waveform_front_end:
        return False
    backbone = copy.copy(backbone)
    backbone.allows_padding = True
    short, long = backbone.dummy_input(seconds=0.4), backbone.dummy_input(seed=1, seconds=0.5)
    alone = _flat_features(backbone, [short], index=0)
    try:
        padded = _flat_features(backbone, [short, long], index=0)
    except SemdecError:
        return False
    in_fp32 = backbone.device.type == "cpu"  # cuDNN convolves in TF32
    return alone.shape == padded.shape and _are_close(alone, padded, in_fp32)


def gives_repeatable_features(backbone: MediaBackbone) -> bool:
    """Return whether a clip or a picture gives the same features twice: once alone, and once in a batch."""
    inputs = [backbone.dummy_input(seed=1), backbone.dummy_input(seed=2), backbone.dummy_input()]
    alone = _flat_features(backbone, inputs[-1:], index=0)
    batched = _flat_features(backbone, inputs, index=2)
    in_fp32 = backbone.dtype == torch.float32 and backbone.device.type == "cpu"  # cuDNN convolves in TF32
    return _are_close(alone, batched, in_fp32)


def is_accurate_in(dtype: torch.dtype, backbone: Backbone, inputs: list[Any]) -> bool:
    """Return whether autocast to `dtype` changes every channel of these inputs' features by little of its spread."""
    exact = backbone(inputs)
    try:
        with torch.autocast(backbone.device.type, dtype):
            rounded = backbone(inputs)
    except SemdecError:  # remote code may not run under autocast
        return False

    def is_accurate(exact: Tensor, rounded: Tensor) -> bool:
        rms_error = (exact - rounded).square().mean(0).sqrt()
        return bool((rms_error <= _MAX_HALF_PRECISION_ERROR * exact.std(0)).all())

    return is_accurate(exact.a, rounded.a) and is_accurate(exact.b, rounded.b)


def max_learned_positions(backbone: TextBackbone) -> int | None:
    """Return how many tokens the model's position embeddings cover, or None if it has none.

    The probe watches for an embedding lookup with consecutive indices. These need not start at 0: RoBERTa's start at 2.
    Running a text that is too long would also find the limit, but on a GPU that ends the process.
    """
    ids = backbone.dummy_input()
    limits = []

    class WatchEmbeddings(TorchFunctionMode):
        """Records each embedding lookup whose indices are consecutive."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is F.embedding and len(args) > 1:
                indices, weight = args[0].flatten(), args[1]
                if len(indices) == len(ids) and (indices.diff() == 1).all():
                    limits.append(len(weight) - int(indices[0]))
            return function(*args, **(kwargs or {}))

    with WatchEmbeddings():
        backbone([ids])
    return min(limits, default=None)


def _reads_token_ids(module: nn.Module) -> bool:
    return hasattr(module, "config") and accepts_argument(module, "input_ids")


def _flat_features(backbone: Backbone, inputs: list[Any], index: int) -> Tensor:
    """Encode the inputs, and return Data A and Data B of one of them as a single vector."""
    features = backbone(inputs)
    return torch.cat([features.a[index], features.b_by_problem()[index].flatten()])


def _are_close(expected: Tensor, actual: Tensor, in_fp32: bool) -> bool:
    tolerance = _FP32_TOLERANCE if in_fp32 else _LOW_PRECISION_TOLERANCE
    return bool((expected - actual).norm() <= tolerance * expected.norm())
