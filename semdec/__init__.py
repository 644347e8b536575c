"""A small text decoder on a large frozen text encoder. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from semdec.errors import SemdecError

if TYPE_CHECKING:
    from data_prep.api import build
    from semdec.api import evaluate, train
    from semdec.generate import TrainedModel, load
    from semdec.models.decoding import Answer
    from semdec.models.standalone import DecoderNoConditioning, SemanticConditionedDecoder
    from semdec.models.y_encoder import YEncoder

__all__ = [
    "Answer",
    "DecoderNoConditioning",
    "SemanticConditionedDecoder",
    "SemdecError",
    "TrainedModel",
    "YEncoder",
    "build",
    "evaluate",
    "load",
    "train",
]

# Imported on first use, so that `semdec --help` does not wait for torch.
_HOMES = {
    "Answer": "semdec.models.decoding",
    "DecoderNoConditioning": "semdec.models.standalone",
    "SemanticConditionedDecoder": "semdec.models.standalone",
    "TrainedModel": "semdec.generate",
    "YEncoder": "semdec.models.y_encoder",
    "build": "data_prep.api",
    "evaluate": "semdec.api",
    "load": "semdec.generate",
    "train": "semdec.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'semdec' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
