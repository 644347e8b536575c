"""The backbone for sound."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from semdec.frozen.backbone import accepts_argument, batch_by_length
from semdec.frozen.media_backbone import MediaBackbone, ModelInputs, Preprocessed
from semdec.shards.manifest import MediaInfo

_MIN_FILL = 0.85  # the fraction of a padded batch that must be real sound
_MIN_CLIP_SECONDS = 0.1  # a convolution fails on a clip that is shorter than its kernel
_MAX_WINDOW_SECONDS = 64  # the longest window that `window_seconds` searches for


class AudioBackbone(MediaBackbone):
    """A frozen audio model. Its inputs are mono waveforms at `sampling_rate`."""

    values_per_position = 256

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self.sampling_rate: int = processor.sampling_rate
        self._processor_options["sampling_rate"] = self.sampling_rate
        self.full_window_frames: int = model.config.max_source_positions if self.pads_to_window else 0
        self._window_frames = self.full_window_frames
        self._padded_by: int | None = None

    def follow(self, preprocessing: MediaInfo) -> None:
        self._window_frames = preprocessing.padded_to or self.full_window_frames
        self._padded_by = preprocessing.padded_by

    @property
    def pads_to_window(self) -> bool:
        """Whether the processor pads every clip to a fixed window, and the model gives frames for all of it."""
        return hasattr(self._processor, "n_samples") and hasattr(self.model, "embed_positions")

    @property
    def has_waveform_front_end(self) -> bool:
        """Whether the model is like wav2vec 2.0: convolutions turn the waveform into frames, which take a mask."""
        has_parts = hasattr(self.model, "feature_extractor") and hasattr(self.model.config, "conv_kernel")
        return has_parts and accepts_argument(self.model, "attention_mask")

    @cached_property
    def frame_rate(self) -> float:
        """The vectors of Data B per second of sound, or 0 if every clip gives the same number, as in AST."""
        if self.pads_to_window:
            return self.full_window_frames * self.sampling_rate / self._processor.n_samples
        in_one_second, in_three_seconds = self([self.dummy_input(seconds=1), self.dummy_input(seconds=3)]).lengths
        return float(in_three_seconds - in_one_second) / 2

    @property
    def has_fixed_output_length(self) -> bool:
        """Whether every clip gives the same number of vectors, however long it is."""
        return self.frame_rate == 0

    @cached_property
    def window_seconds(self) -> float:
        """The length at which the processor truncates a clip, as Whisper's and AST's do. Otherwise it is infinite."""
        if self.pads_to_window:
            return self._window_frames / self.frame_rate
        if not self.has_fixed_output_length:
            return math.inf
        if max_samples := getattr(self._processor, "nb_max_samples", None):  # CLAP crops at random, so it is not probed
            return max_samples / self.sampling_rate

        # Search for the shortest start of a long clip that the processor cannot tell from the entire clip.
        waveform = self.dummy_input(seconds=_MAX_WINDOW_SECONDS)
        expected = self._preprocess(waveform).values()

        def matches_entire_clip(samples: int) -> bool:
            return all(map(torch.equal, self._preprocess(waveform[:samples]).values(), expected))

        return bisect_left(range(len(waveform)), True, key=matches_entire_clip) / self.sampling_rate

    def max_seconds(self, max_frames: int) -> float:
        """Return the length of the longest clip that is not truncated and gives at most `max_frames`."""
        if self.has_fixed_output_length:
            return self.window_seconds
        return min(self.window_seconds, max_frames / self.frame_rate)

    def dummy_input(self, seed: int = 0, seconds: float = 1) -> np.ndarray:
        noise = np.random.RandomState(seed).randn(round(seconds * self.sampling_rate))
        return (0.1 * noise).astype(np.float32)

    def _real_frames(self, item: np.ndarray) -> int | None:
        if not self.pads_to_window:
            return None
        return max(1, math.ceil(len(item) * self.frame_rate / self.sampling_rate))

    def _preprocess(self, item: np.ndarray) -> ModelInputs:
        missing_samples = round(_MIN_CLIP_SECONDS * self.sampling_rate) - len(item)
        return super()._preprocess(np.pad(item, (0, max(0, missing_samples))))

    def _options_for(self, item: np.ndarray) -> dict[str, int]:
        """Tell Whisper's processor the length to pad this clip to."""
        if not self.pads_to_window:
            return self._processor_options
        frames = self._window_frames
        if self._padded_by:  # rounding up lets clips of about the same length share a batch
            step = self._padded_by // 2
            real_frames = self._real_frames(item) or 0
            frames = min(frames, math.ceil((real_frames + self._padded_by) / step) * step)
        return self._processor_options | {"max_length": round(frames * self.sampling_rate / self.frame_rate)}

    def _batches(self, items: Sequence[Preprocessed]) -> Iterator[list[int]]:
        if not self.allows_padding:
            return super()._batches(items)
        samples = np.array([item.tensors["input_values"].shape[1] for item in items])
        max_samples = self.max_batch_positions * self.values_per_position
        return (batch.tolist() for batch in batch_by_length(samples, max_samples, _MIN_FILL))

    def _collate(self, batch: list[Preprocessed]) -> tuple[ModelInputs, list[Preprocessed]]:
        if not self.allows_padding or len(batch) == 1:
            return super()._collate(batch)
        waveforms = [item.tensors["input_values"][0] for item in batch]
        masks = [torch.ones(len(waveform), dtype=torch.long) for waveform in waveforms]
        inputs = {"input_values": pad_sequence(waveforms, True), "attention_mask": pad_sequence(masks, True)}
        frames = [self._front_end_frames(len(waveform)) for waveform in waveforms]
        return inputs, [item._replace(real_frames=count) for item, count in zip(batch, frames, strict=True)]

    def _front_end_frames(self, samples: int) -> int:
        length = samples
        for kernel, stride in zip(self.model.config.conv_kernel, self.model.config.conv_stride, strict=True):
            length = (length - kernel) // stride + 1
        return length

    def _adapted_to(self, inputs: ModelInputs) -> AbstractContextManager[None]:
        if self.pads_to_window:
            mel_frames = inputs["input_features"].shape[-1]
            return _with_window(self.model, self.full_window_frames * mel_frames // self._processor.nb_max_frames)
        if self.allows_padding and "attention_mask" in inputs:
            return _run_clip_by_clip(self.model.feature_extractor, inputs["attention_mask"].sum(1).tolist())
        return nullcontext()


@contextmanager
def _with_window(whisper: Any, frames: int) -> Iterator[None]:
    """Make Whisper's encoder take this many frames. It refuses any other number than that of its positions."""
    positions = whisper.embed_positions
    whisper.embed_positions = nn.Embedding.from_pretrained(positions.weight[:frames])
    whisper.config.max_source_positions = frames
    try:
        yield
    finally:
        whisper.embed_positions = positions
        whisper.config.max_source_positions = positions.num_embeddings


@contextmanager
def _run_clip_by_clip(front_end: Any, lengths: list[int]) -> Iterator[None]:
    """Hide a batch's padding from wav2vec 2.0's convolutions, which normalize over time whatever the mask says."""
    convolve = front_end.forward

    def convolve_each(waveforms: Tensor) -> Tensor:
        clips = [convolve(waveforms[row : row + 1, :length])[0].T for row, length in enumerate(lengths)]
        return pad_sequence(clips, batch_first=True).mT

    front_end.forward = convolve_each
    try:
        yield
    finally:
        del front_end.forward
