"""The base class of the frozen pretrained models that compute Data A and Data B."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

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
    """A frozen Hugging Face model, with the choice of the layers that give Data B and the pooling that gives Data A.

    It is not an `nn.Module`, so a module that holds one cannot train it, save it or switch on its dropout.
    """

    def __init__(self, model: Any, trunk: Any, pooling: Pooling | None) -> None:
        """`trunk` is the submodule of `model` that returns hidden states. It is often the model itself."""
        self.model = model.requires_grad_(False).eval()
        self.pooling = pooling
        """How Data A is pooled from the last hidden state, or None if the model returns Data A itself."""
        self.layers: list[int | None] = [None]
        """The indices of the hidden states that Data B has side by side. None stands for the model's output."""
        self.pooled_layer: int | None = None
        """The hidden state that Data A is pooled from. Only a `MediaBackbone` can have another than the output."""
        self.allows_padding = False
        """Whether inputs of different lengths may share a batch, because padding leaves their features unchanged."""
        self._trunk = trunk
        self._forward_options = {"use_cache": False} if accepts_argument(trunk, "use_cache") else {}

    @abstractmethod
    def __call__(self, inputs: Iterable[Any], with_b: bool = True) -> FeatureBatch:
        """Compute the features of inputs that are on the host. The features stay on the model's device."""

    @abstractmethod
    def dummy_input(self) -> Any:
        """Return an arbitrary input with which to probe the model."""

    @abstractmethod
    def _dummy_output(self) -> Any:
        """Return the trunk's output for a dummy input."""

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

    def select_layers(self, layers: list[int | None], pooled_layer: int | None = None) -> None:
        """Take Data B from these hidden states, where 0 is the embeddings."""
        self.layers, self.pooled_layer = layers, pooled_layer
        self._report_hidden_states(layers != [None] or pooled_layer is not None)

    def dummy_hidden_states(self) -> list[Tensor]:
        """Return all hidden states for a dummy input, or none if the model does not report them.

        The last is the model's output. Whether the reported one has the final norm depends on transformers' release.
        """
        self._report_hidden_states(True)
        output = self._dummy_output()
        self.select_layers(self.layers, self.pooled_layer)
        states = getattr(output, "hidden_states", None)
        return [*states[:-1], output.last_hidden_state] if states else []

    def drop_unneeded_layers(self, needs_data_a: bool) -> None:
        """Delete the layers above the deepest that the features need, if the model still runs without them.

        One extra layer is kept, because a model applies its final norm to its last hidden state.
        """
        needed = [*self.layers, self.pooled_layer] if needs_data_a else self.layers
        if None in needed:
            return
        deepest = max(layer for layer in needed if layer is not None)
        states = self.dummy_hidden_states()
        module_lists = (module for module in self._trunk.modules() if isinstance(module, nn.ModuleList))
        layers = next((modules for modules in module_lists if len(modules) == len(states) - 1), None)
        if layers is None:
            return
        dropped = list(layers[deepest + 1 :])
        del layers[deepest + 1 :]
        with suppress(Exception):  # a model's code may rely on having all of its layers
            if torch.equal(self.dummy_hidden_states()[deepest], states[deepest]):
                return
        layers.extend(dropped)

    def _report_hidden_states(self, is_on: bool) -> None:
        self._forward_options.pop("output_hidden_states", None)
        if is_on and any(accepts_argument(self._trunk, name) for name in ("output_hidden_states", "kwargs")):
            self._forward_options["output_hidden_states"] = True


def hidden_state(output: Any, layer: int | None) -> Tensor:
    return output.last_hidden_state if layer is None else output.hidden_states[layer]


def accepts_argument(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


def batch_by_length(lengths: np.ndarray, max_positions: int, min_fill: float) -> Iterator[np.ndarray]:
    """Yield batches of sequence indices, longest first.

    Once padded, a batch has at most `max_positions`, and at least the fraction `min_fill` of them are real tokens.
    """
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        longest = lengths[remaining[0]]
        candidates = remaining[: max(1, max_positions // longest)]
        batch_sizes = np.arange(1, len(candidates) + 1)
        is_full_enough = np.cumsum(lengths[candidates]) >= min_fill * longest * batch_sizes
        yield candidates[is_full_enough]
        remaining = remaining[is_full_enough.sum() :]
