"""The backbone for sound."""

import math
from bisect import bisect_left
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from semdec.frozen.media_backbone import MediaBackbone, ModelInputs

_MIN_CLIP_SECONDS = 0.1  # a convolution fails on a clip that is shorter than its kernel
_MAX_WINDOW_SECONDS = 64  # the longest window that `window_seconds` searches for


class AudioBackbone(MediaBackbone):
    """A frozen audio model. Its inputs are mono waveforms at `sampling_rate`."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self.sampling_rate: int = processor.sampling_rate
        self._processor_options["sampling_rate"] = self.sampling_rate

    @property
    def pads_to_window(self) -> bool:
        """Whether the processor pads every clip to a fixed window, and the model gives frames for all of it."""
        return hasattr(self._processor, "n_samples") and hasattr(self.model, "embed_positions")

    def shorten_input_window(self, frames: int) -> None:
        """Make Whisper pad clips to fewer frames. That saves time, and changes the features a little."""
        self._processor_options["max_length"] = round(frames * self.sampling_rate / self.frame_rate)
        self.model.config.max_source_positions = frames
        self.model.embed_positions = nn.Embedding.from_pretrained(self.model.embed_positions.weight[:frames])

    @cached_property
    def frame_rate(self) -> float:
        """The vectors of Data B per second of sound, or 0 if every clip gives the same number, as in AST."""
        if self.pads_to_window:
            return self.model.config.max_source_positions * self.sampling_rate / self._processor.n_samples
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
            return self._processor_options.get("max_length", self._processor.n_samples) / self.sampling_rate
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
