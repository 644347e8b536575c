"""The base class of the backbones that read files through a processor."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.errors import SemdecError, first_line
from semdec.frozen.backbone import FORWARD_LOCK, Backbone, FeatureBatch, accepts_argument, hidden_state
from semdec.settings.run import Pooling
from semdec.shards.manifest import MediaInfo

_MIN_POSITIONS_PER_INPUT = 128  # what an input counts as when a batch is sized, however few vectors it gives

ModelInputs = Mapping[str, Tensor]


class Preprocessed(NamedTuple):
    """One clip or picture, ready for the model."""

    tensors: ModelInputs
    real_frames: int | None
    """The number of output frames that cover a padded clip, or None if they all do. The rest cover its padding."""


class MediaBackbone(Backbone):
    """A frozen model whose inputs go through a Hugging Face processor.

    An input's features depend on that input alone. So by default, only inputs of equal shape share a batch.
    """

    values_per_position: ClassVar[int]
    """About how many of the processor's numbers become one frame or patch. Batches are sized by it."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, trunk=model, pooling="mean")
        self._processor = processor
        self._processor_options: dict[str, int] = {}

    @classmethod
    def find_in(cls, model: Any, processor: Any) -> Self:
        """Wrap the outermost submodule that runs on the processor's output alone, such as CLIP's vision tower."""
        input_name = processor.model_input_names[0]
        last_error: BaseException = TypeError(f"no part of it takes {input_name} from its processor")
        for module in model.modules():
            needs_token_ids = accepts_argument(module, "decoder_input_ids") or accepts_argument(module, "input_ids")
            if needs_token_ids or not hasattr(module, "config") or not accepts_argument(module, input_name):
                continue
            try:
                backbone = cls(module, processor)
                backbone([backbone.dummy_input()])
            except Exception as error:  # each model raises a different error when it lacks an input
                last_error = error.__cause__ or error
            else:
                return backbone
        raise last_error

    @abstractmethod
    def dummy_input(self, seed: int = 0) -> Any:
        """Return random noise, with which to probe the model."""

    @abstractmethod
    def follow(self, preprocessing: MediaInfo) -> None:
        """Prepare inputs from here on as a shard set records."""

    def __call__(self, inputs: Iterable[Any], with_b: bool = True) -> FeatureBatch:
        """Encode waveforms or pictures."""
        return self.encode([self.preprocess(item) for item in inputs], with_b)

    def preprocess(self, item: Any) -> Preprocessed:
        """Run the processor on a waveform or a picture. Any thread may call this while another encodes."""
        return Preprocessed(self._preprocess(item), self._real_frames(item))

    def encode(self, items: Sequence[Preprocessed], with_b: bool = True) -> FeatureBatch:
        features = {}
        for indices in self._batches(items):
            inputs, batch = self._collate([items[index] for index in indices])
            output = self._run(inputs)
            for row, (index, item) in enumerate(zip(indices, batch, strict=True)):
                features[index] = self._data_a(output, row, item), self._data_b(output, row, item, with_b)
        all_a, all_b = zip(*(features[index] for index in range(len(items))), strict=True)
        return FeatureBatch(torch.stack(all_a), torch.cat(all_b), np.array([len(b) for b in all_b]))

    def has_pooled_output(self) -> bool:
        """Return whether the model has a trained pooler. Loading fills a pooler's missing weights with NaN."""
        pooled = getattr(self._run(self._preprocess(self.dummy_input())), "pooler_output", None)
        return pooled is not None and bool(pooled.isfinite().all())

    def _batches(self, items: Sequence[Preprocessed]) -> Iterator[list[int]]:
        """Yield the indices of the items of each forward pass."""
        by_shape = defaultdict[tuple, list[int]](list)
        for index, item in enumerate(items):
            by_shape[tuple(tensor.shape for tensor in item.tensors.values())].append(index)
        for shapes, indices in by_shape.items():
            positions = max(shape.numel() for shape in shapes) // self.values_per_position
            size = max(1, self.max_batch_positions // max(positions, _MIN_POSITIONS_PER_INPUT))
            yield from (indices[start : start + size] for start in range(0, len(indices), size))

    def _collate(self, batch: list[Preprocessed]) -> tuple[ModelInputs, list[Preprocessed]]:
        """Return the inputs of a forward pass, and its items with the `real_frames` that they have in it."""
        return {name: torch.cat([item.tensors[name] for item in batch]) for name in batch[0].tensors}, batch

    def _data_a(self, output: Any, row: int, item: Preprocessed) -> Tensor:
        if not self.pooling:
            return output.pooler_output[row].flatten().to(torch.float32, copy=True)
        vectors = as_vectors(hidden_state(output, self.pooled_layer)[row])[: item.real_frames]
        return _pool(vectors.float(), self.pooling)

    def _data_b(self, output: Any, row: int, item: Preprocessed, with_b: bool) -> Tensor:
        layers = [self._b_vectors(hidden_state(output, layer)[row].float(), item) for layer in self.layers]
        return torch.cat(layers, 1) if with_b else layers[0].new_empty(len(layers[0]), 0)

    def _b_vectors(self, hidden: Tensor, item: Preprocessed) -> Tensor:
        """Turn one input's hidden state into the vectors (length, width) that Data B has for that layer."""
        return as_vectors(hidden)[: item.real_frames]

    def _adapted_to(self, inputs: ModelInputs) -> AbstractContextManager[None]:
        """Return a context in which the model is changed to take these inputs. Only one thread is ever inside."""
        return nullcontext()

    def _options_for(self, item: Any) -> dict[str, int]:
        """Return the processor's options for this input."""
        return self._processor_options

    def _real_frames(self, item: Any) -> int | None:
        """Return the number of output frames that cover this input, or None if they all do."""
        return None

    def _preprocess(self, item: Any) -> ModelInputs:
        return self._accepted_by_model(self._run_processor(item))

    def _accepted_by_model(self, tensors: ModelInputs) -> ModelInputs:
        return {name: tensor for name, tensor in tensors.items() if accepts_argument(self.model, name)}

    def _run_processor(self, item: Any) -> ModelInputs:
        with torch.autocast("cpu", enabled=False):  # the processor may compute its spectrogram with torch
            return self._processor(item, return_tensors="pt", **self._options_for(item))

    @torch.no_grad()
    def _run(self, inputs: ModelInputs) -> Any:
        on_device = {name: to_device(x, self.device) for name, x in inputs.items()}
        on_device = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in on_device.items()}
        try:
            with FORWARD_LOCK, fast_kernels(), self._adapted_to(inputs):
                return self.model(**on_device, **self._forward_options)
        except RuntimeError as error:  # this includes a GPU that runs out of memory
            shape = tuple(next(iter(inputs.values())).shape)
            raise SemdecError(
                f"the encoder fails on an input of {shape}: {first_line(error)}.",
                "Build with --overwrite, and with another --encoder or a lower --max_source_tokens.",
            ) from error

    def _dummy_output(self) -> Any:
        return self._run(self._preprocess(self.dummy_input()))


def _pool(vectors: Tensor, pooling: Pooling) -> Tensor:
    if pooling == "mean":
        return vectors.mean(0)
    return vectors[0 if pooling == "cls" else -1].clone()


def as_vectors(hidden: Tensor) -> Tensor:
    """Return one input's hidden state as (length, channels). A convolutional model's is (channels, height, width)."""
    return hidden.flatten(1).T if hidden.ndim == 3 else hidden
