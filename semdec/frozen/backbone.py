"""What every frozen encoder has, whatever it reads: a model, and the layer of it that gives Data B."""

import inspect
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from semdec.device.transfer import Packed
from semdec.errors import SemdecError
from semdec.settings.run import Pooling

CPU_SLOTS, GPU_SLOTS = 2048, 32768  # padded tokens or frames in one pass
ONE_AT_A_TIME = threading.Lock()  # each call hooks a model that threads may share, and its own code may keep state


class Backbone(ABC):
    """Not an `nn.Module`, so no parent can train it, save it or switch on its dropout."""

    def __init__(self, model: Any, backbone: Any, pooling: Pooling | None) -> None:
        """`backbone` is the part of the model that has the hidden states."""
        self.model, self._backbone, self.pooling = model.requires_grad_(False).eval(), backbone, pooling
        self._options = {"use_cache": False} if takes(backbone, "use_cache") else {}
        self.layer: int | None = None

    @abstractmethod
    def __call__(self, source: Any, with_b: bool = True) -> tuple[Tensor, Packed]:
        """Data A (B, A) and packed Data B in fp32, on the encoder's device. Without B, that has a width of 0."""

    @abstractmethod
    def _hidden_states(self) -> tuple[Tensor, ...]:
        """Of a made-up input."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    def take_b_from(self, layer: int) -> int:
        """From transformers' `hidden_states[layer]`. Returns how many layers come after it."""
        if takes(self._backbone, "output_hidden_states") or takes(self._backbone, "kwargs"):
            self._options["output_hidden_states"] = True
        if not (count := len(self._hidden_states())):
            raise SemdecError("the encoder does not give its hidden states.", "Leave out --layer.")
        if not -count <= layer < count:
            raise SemdecError(
                f"--layer is {layer}, and the encoder has {count - 1} layers.",
                f"Pass one from 0, which is the embeddings, to {count - 1}, or from -1 down to {-count}.",
            )
        self.layer = layer % count
        return count - 1 - self.layer

    def drop_later_layers(self) -> None:
        """Stop computing after Data B, which spoils Data A. One more layer stays, since the last state gets a norm."""
        if self.layer is None:
            return
        states = self._hidden_states()
        lists = (m for m in self._backbone.modules() if isinstance(m, nn.ModuleList) and len(m) == len(states) - 1)
        if (layers := next(lists, None)) is None:
            return
        later = list(layers[self.layer + 1 :])
        del layers[self.layer + 1 :]
        with suppress(Exception):  # a model's own code may count on all its layers
            if torch.equal(self._hidden_states()[self.layer], states[self.layer]):
                return
        layers.extend(later)


def takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters
