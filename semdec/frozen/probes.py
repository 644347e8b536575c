"""Trying an encoder on a few made-up inputs, to learn what no list of architectures could say."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from semdec.device.transfer import Packed
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone, takes
from semdec.frozen.media import MediaBackbone
from semdec.frozen.text import TextBackbone
from semdec.frozen.vocabulary import embedding_matrix_of

_IDS = np.array([5, 11, 7, 13, 6, 12, 9, 4, 10, 8, 14, 3])
_MOST_ROUNDING = 0.02


def text_part(model: Any, as_encoder: Callable[[nn.Module], TextBackbone]) -> TextBackbone:
    """The outermost part of a model that turns ids alone into a vector for each token, such as CLIP's text tower.

    A model with code of its own is taken whole, because that code may only be broken.
    """
    is_stock, errors = type(model).__module__.startswith("transformers."), []
    for part in [model, *(m for m in model.modules() if is_stock and m is not model and _reads_ids(m))]:
        try:
            encoder = as_encoder(part)
            embedding_matrix_of(encoder.model)
            encoder(Packed.of([_IDS[:9], _IDS]))
        except Exception as error:  # each model has its own way to ask for pixels, or for a decoder's ids
            errors.append(error.__cause__ or error if isinstance(error, SemdecError) else error)
        else:
            return encoder
    raise errors[0]


@torch.no_grad()
def needs_any(encoder: TextBackbone | MediaBackbone, weights: Collection[nn.Parameter]) -> bool:
    """Whether its features depend on these weights. They are left as NaN, so no later use of one can pass."""
    for weight in weights:
        weight.fill_(torch.nan)
    dummy_input = [encoder.dummy_input()] if isinstance(encoder, MediaBackbone) else Packed.of([_IDS])
    return bool(weights) and not _features(encoder, dummy_input).isfinite().all()


def ignores_padding(encoder: TextBackbone) -> bool:
    """Whether a text has the same features alone as beside a longer one."""
    return _is_unmoved(encoder, Packed.of([_IDS[:9]]), Packed.of([_IDS[:9], _IDS]))


def ignores_batch(encoder: MediaBackbone) -> bool:
    """Whether an input has the same features alone as in a pass with another."""
    own = encoder.dummy_input()
    return _is_unmoved(encoder, [own], [encoder.dummy_input(seed=1), encoder.dummy_input(seed=2), own], at=2)


def _is_unmoved(encoder: Backbone, alone: Any, among: Any, at: int = 0) -> bool:
    first, second = _features(encoder, alone), _features(encoder, among, at)
    is_exact = encoder.dtype == torch.float32 and (encoder.device.type == "cpu" or isinstance(alone, Packed))
    return bool((first - second).norm() <= (1e-4 if is_exact else 3e-2) * first.norm())  # cuDNN convolves in TF32


def holds_in_fp16(encoder: Backbone, sources: Any) -> bool:
    """Whether its products in fp16 move no channel of these problems' features by much of that channel's spread."""
    a, b = encoder(sources)
    try:
        with torch.autocast(encoder.device.type, torch.float16):
            a16, b16 = encoder(sources)
    except SemdecError:  # its own code may not run so
        return False
    pairs = (a, a16), (b.values, b16.values)
    return all(bool(((x - y).square().mean(0).sqrt() <= _MOST_ROUNDING * x.std(0)).all()) for x, y in pairs)


def learned_positions(encoder: TextBackbone) -> int | None:
    """How many tokens its table of positions has room for, if it has one. RoBERTa's, for one, starts at row 2.

    Running a text that is too long would tell too, but on a GPU that ends the process.
    """
    limits = []

    class Lookups(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is F.embedding and len(args) > 1:
                rows = args[0].flatten()
                if len(rows) == len(_IDS) and (rows.diff() == 1).all():
                    limits.append(len(args[1]) - int(rows[0]))
            return function(*args, **(kwargs or {}))

    with Lookups():
        encoder(Packed.of([_IDS]))
    return min(limits, default=None)


def _reads_ids(module: nn.Module) -> bool:
    return hasattr(module, "config") and takes(module, "input_ids")


def _features(encoder: Backbone, source: Any, at: int = 0) -> Tensor:
    """One problem's Data A and Data B, end to end."""
    a, b = encoder(source)
    return torch.cat([a[at], b.values.split(b.lengths.tolist())[at].flatten()])
