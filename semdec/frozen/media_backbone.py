"""The base class of the backbones that read files through a processor."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.errors import SemdecError, first_line
from semdec.frozen.backbone import FORWARD_LOCK, Backbone, FeatureBatch, accepts_argument
from semdec.settings.run import Pooling

_MIN_POSITIONS_PER_INPUT = 128  # what an input counts as when a batch is sized, however few vectors it gives

ModelInputs = Mapping[str, Tensor]


class _Preprocessed(NamedTuple):
    """One clip or picture, ready for the model."""

    input_index: int
    tensors: ModelInputs
    real_frames: int | None
    """For Whisper, the number of output frames that cover the clip. The rest cover its padding."""


class MediaBackbone(Backbone):
    """A frozen model whose inputs go through a Hugging Face processor.

    Only inputs of equal shape share a batch, so nothing is padded to fit one. Padding would change the features of a
    model such as wav2vec 2.0, which normalizes over all frames whatever the mask says.
    """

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

    def __call__(self, inputs: Iterable[Any], with_b: bool = True) -> FeatureBatch:
        """Encode waveforms or pictures. Each is released once it is preprocessed, so `inputs` may decode lazily."""
        by_shape = defaultdict[tuple, list[_Preprocessed]](list)
        for index, item in enumerate(inputs):
            tensors = self._preprocess(item)
            shapes = tuple(tensor.shape for tensor in tensors.values())
            by_shape[shapes].append(_Preprocessed(index, tensors, self._real_frames(item)))

        a_by_index, b_by_index = {}, {}
        for same_shape in by_shape.values():
            for index, a, b in self._encode_same_shape(same_shape, with_b):
                a_by_index[index] = a
                b_by_index[index] = b
        all_a = [a_by_index[index] for index in sorted(a_by_index)]
        all_b = [b_by_index[index] for index in sorted(b_by_index)]
        return FeatureBatch(torch.stack(all_a), torch.cat(all_b), np.array([len(b) for b in all_b]))

    def has_pooled_output(self) -> bool:
        """Return whether the model has a trained pooler. Loading fills a pooler's missing weights with NaN."""
        pooled = getattr(self._run(self._preprocess(self.dummy_input())), "pooler_output", None)
        return pooled is not None and bool(pooled.isfinite().all())

    def _encode_same_shape(self, queue: list[_Preprocessed], with_b: bool) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Empty the queue in batches, and yield each input's index, Data A and Data B."""
        batch_size = 1  # the first forward pass shows how many positions an input of this shape has
        while batch := queue[:batch_size]:
            del queue[:batch_size]
            output = self._run({name: torch.cat([item.tensors[name] for item in batch]) for name in batch[0].tensors})
            last_hidden = _as_sequences(output.last_hidden_state)
            hidden = last_hidden if self.layer is None else _as_sequences(output.hidden_states[self.layer])
            b_width = hidden.shape[2] if with_b else 0
            for i, item in enumerate(batch):
                if self.pooling:
                    a = _pool(last_hidden[i, : item.real_frames].float(), self.pooling)
                else:
                    a = output.pooler_output[i].flatten().to(torch.float32, copy=True)
                b = hidden[i, : item.real_frames, :b_width].to(torch.float32, copy=True)
                yield item.input_index, a, b
            positions = max(last_hidden.shape[1], hidden.shape[1], _MIN_POSITIONS_PER_INPUT)
            batch_size = max(1, self.max_batch_positions // positions)

    def _real_frames(self, item: Any) -> int | None:
        """Return the number of output frames that cover this input, or None if they all do."""
        return None

    def _preprocess(self, item: Any) -> ModelInputs:
        return self._accepted_by_model(self._run_processor(item))

    def _accepted_by_model(self, tensors: ModelInputs) -> ModelInputs:
        return {name: tensor for name, tensor in tensors.items() if accepts_argument(self.model, name)}

    def _run_processor(self, item: Any) -> ModelInputs:
        with torch.autocast("cpu", enabled=False):  # the processor may compute its spectrogram with torch
            return self._processor(item, return_tensors="pt", **self._processor_options)

    @torch.no_grad()
    def _run(self, inputs: ModelInputs) -> Any:
        on_device = {name: to_device(x, self.device) for name, x in inputs.items()}
        on_device = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in on_device.items()}
        try:
            with FORWARD_LOCK, fast_kernels():
                return self.model(**on_device, **self._forward_options)
        except RuntimeError as error:  # this includes a GPU that runs out of memory
            shape = tuple(next(iter(inputs.values())).shape)
            raise SemdecError(
                f"the encoder fails on an input of {shape}: {first_line(error)}.",
                "Build with --overwrite, and with another --encoder or a lower --max_source_tokens.",
            ) from error

    def _dummy_hidden_states(self) -> tuple[Tensor, ...]:
        return getattr(self._run(self._preprocess(self.dummy_input())), "hidden_states", None) or ()


def _pool(vectors: Tensor, pooling: Pooling) -> Tensor:
    if pooling == "mean":
        return vectors.mean(0)
    return vectors[0 if pooling == "cls" else -1].clone()


def _as_sequences(hidden: Tensor) -> Tensor:
    """Return (batch, length, channels), flattening the (batch, channels, height, width) of a convolutional model."""
    return hidden.flatten(2).mT if hidden.ndim == 4 else hidden
