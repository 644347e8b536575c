"""The base class of the frozen pretrained models that compute Data A and Data B."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from semdec.errors import SemdecError
from semdec.settings.run import Pooling

FORWARD_LOCK = threading.Lock()
"""Threads take turns to run a backbone, because each call hooks the model, and remote code may keep state."""

_CPU_BATCH_POSITIONS = 2048
_GPU_BATCH_POSITIONS = 32768


class FeatureBatch(NamedTuple):
    """The features of N problems, in fp32."""

    a: Tensor
    """Data A, of shape (N, width)."""
    b: Tensor
    """Data B of all problems, concatenated to (sum of lengths, width). The width is 0 if Data B is not needed."""
    lengths: np.ndarray
    """The number of vectors in each problem's Data B."""

    def b_by_problem(self) -> tuple[Tensor, ...]:
        return self.b.split(self.lengths.tolist())


class Backbone(ABC):
    """A frozen Hugging Face model, with the choice of the layer that gives Data B and the pooling that gives Data A.

    It is not an `nn.Module`, so a module that holds one cannot train it, save it or switch on its dropout.
    """

    def __init__(self, model: Any, trunk: Any, pooling: Pooling | None) -> None:
        """`trunk` is the submodule of `model` that returns hidden states. It is often the model itself."""
        self.model = model.requires_grad_(False).eval()
        self.pooling = pooling
        """How Data A is pooled from the last hidden state, or None if the model returns Data A itself."""
        self.layer: int | None = None
        """The index of the hidden state that is Data B, or None for the model's output."""
        self._trunk = trunk
        self._forward_options = {"use_cache": False} if accepts_argument(trunk, "use_cache") else {}

    @abstractmethod
    def __call__(self, inputs: Iterable[Any], with_b: bool = True) -> FeatureBatch:
        """Compute the features of inputs that are on the host. The features stay on the model's device."""

    @abstractmethod
    def dummy_input(self) -> Any:
        """Return an arbitrary input with which to probe the model."""

    @abstractmethod
    def _dummy_hidden_states(self) -> tuple[Tensor, ...]:
        """Return all hidden states for a dummy input, or none if the model does not report them."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def max_batch_positions(self) -> int:
        """The most tokens, frames or patches in one forward pass, padding included."""
        return _CPU_BATCH_POSITIONS if self.device.type == "cpu" else _GPU_BATCH_POSITIONS

    def select_layer(self, layer: int) -> None:
        """Take Data B from `hidden_states[layer]`, where 0 is the embeddings and a negative index counts back."""
        if accepts_argument(self._trunk, "output_hidden_states") or accepts_argument(self._trunk, "kwargs"):
            self._forward_options["output_hidden_states"] = True
        count = len(self._dummy_hidden_states())
        if not count:
            raise SemdecError("the encoder does not give its hidden states.", "Leave out --layer.")
        if not -count <= layer < count:
            raise SemdecError(
                f"--layer is {layer}, and the encoder has {count - 1} layers.",
                f"Pass one from 0, which is the embeddings, to {count - 1}, or from -1 down to {-count}.",
            )
        self.layer = layer % count

    def apply_layer_flag(self, layer: int | None) -> None:
        """Apply a build's `--layer`, taking the last layer to mean the model's output.

        Whether the last of `hidden_states` includes the final norm depends on the release of transformers.
        """
        if layer is None:
            return
        self.select_layer(layer)
        if self.layer == len(self._dummy_hidden_states()) - 1:
            self.layer = None

    def drop_layers_above_data_b(self) -> None:
        """Delete the layers that Data B does not need, if the model still runs without them. Data A becomes invalid.

        One extra layer is kept, because a model applies its final norm to its last hidden state.
        """
        if self.layer is None:
            return
        states = self._dummy_hidden_states()
        module_lists = (module for module in self._trunk.modules() if isinstance(module, nn.ModuleList))
        layers = next((modules for modules in module_lists if len(modules) == len(states) - 1), None)
        if layers is None:
            return
        dropped = list(layers[self.layer + 1 :])
        del layers[self.layer + 1 :]
        with suppress(Exception):  # a model's code may rely on having all of its layers
            if torch.equal(self._dummy_hidden_states()[self.layer], states[self.layer]):
                return
        layers.extend(dropped)


def accepts_argument(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters
