"""semdec trains a small text decoder on a large frozen encoder. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from semdec.errors import SemdecError
from semdec.version import __version__ as __version__

if TYPE_CHECKING:
    from semdec.api import build, compare, evaluate, train
    from semdec.inference.answers import Answer
    from semdec.inference.model import TrainedModel, load
    from semdec.inference.standalone import DecoderNoConditioning, SemanticConditionedDecoder
    from semdec.models.y_encoder import YEncoder

__all__ = [
    "Answer",
    "DecoderNoConditioning",
    "SemanticConditionedDecoder",
    "SemdecError",
    "TrainedModel",
    "YEncoder",
    "build",
    "compare",
    "evaluate",
    "load",
    "train",
]

# Each name is imported from its module on first use, so that `semdec --help` does not wait for torch.
_MODULE_BY_NAME = {
    "Answer": "semdec.inference.answers",
    "DecoderNoConditioning": "semdec.inference.standalone",
    "SemanticConditionedDecoder": "semdec.inference.standalone",
    "TrainedModel": "semdec.inference.model",
    "YEncoder": "semdec.models.y_encoder",
    "build": "semdec.api",
    "compare": "semdec.api",
    "evaluate": "semdec.api",
    "load": "semdec.inference.model",
    "train": "semdec.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'semdec' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
