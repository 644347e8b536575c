"""The source of a recording or a picture: a frozen encoder behind its own processor."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import Packed, to_device
from semdec.errors import SemdecError, summary
from semdec.frozen.backbone import CPU_SLOTS, GPU_SLOTS, ONE_AT_A_TIME, Backbone, takes
from semdec.settings.run import Pooling
from semdec.shards.manifest import MediaKind

_SHORTEST, _LONGEST_WINDOW = 0.1, 64  # seconds. A convolution fails on a clip that is shorter than its kernel

Inputs = Mapping[str, Tensor]


class MediaBackbone(Backbone):
    """Reads one channel of samples at its `rate`, or RGB pictures.

    Only inputs of one shape share a pass, so nothing is padded for its batch. wav2vec 2.0, for one, normalizes over
    all of a clip's frames, whatever the mask says. Data A is the model's pooled output, unless it has a `pooling`.
    """

    def __init__(self, model: Any, processor: Any, kind: MediaKind, pooling: Pooling | None) -> None:
        super().__init__(model, model, pooling)
        self.kind, self.rate = kind, getattr(processor, "sampling_rate", 0)
        self._processor = processor
        self._settings: dict[str, int] = {"sampling_rate": self.rate} if kind == "audio" else {}

    @staticmethod
    def part_of(model: Any, processor: Any, kind: MediaKind) -> "MediaBackbone":
        """The outermost part of a model that needs no other input, such as Whisper's encoder or CLIP's vision tower."""
        names, errors = processor.model_input_names[:1], [TypeError(f"no part of it takes {kind} from its processor")]
        for part in model.modules():
            needs_ids = takes(part, "decoder_input_ids") or takes(part, "input_ids")
            if hasattr(part, "config") and takes(part, *names) and not needs_ids:
                try:
                    (encoder := MediaBackbone(part, processor, kind, "mean"))([encoder.dummy_input()])
                except Exception as error:  # each model has its own way to ask for more
                    errors.append(error.__cause__ or error)  # type: ignore[arg-type]
                else:
                    return encoder
        raise errors[-1]

    @property
    def is_like_whisper(self) -> bool:
        """Whether it pads every clip to a window, and has frames for all of that in the order of time."""
        return hasattr(self._processor, "n_samples") and hasattr(self.model, "embed_positions")

    def pad_to(self, frames: int) -> None:
        """Shorten Whisper's window. The padding costs as much as sound does, and changes the features a little."""
        self._settings["max_length"] = round(frames * self.rate / self.frame_rate)
        self.model.config.max_source_positions = frames
        self.model.embed_positions = nn.Embedding.from_pretrained(self.model.embed_positions.weight[:frames])

    @cached_property
    def frame_rate(self) -> float:
        """Rows of Data B for each second. 0 if their number is fixed, as it is for pictures."""
        if self.is_like_whisper:
            return self.model.config.max_source_positions * self.rate / self._processor.n_samples
        if self.kind == "image":
            return 0
        short, long = self([self.dummy_input(1), self.dummy_input(3)])[1].lengths
        return float(long - short) / 2

    @cached_property
    def window(self) -> float:
        """The seconds after which its processor cuts a clip, as Whisper's and AST's do."""
        if self.is_like_whisper:
            return self._settings.get("max_length", self._processor.n_samples) / self.rate
        if self.kind == "image" or self.frame_rate:
            return math.inf
        if stated := getattr(self._processor, "nb_max_samples", None):  # CLAP's, which cuts at random
            return stated / self.rate
        sound = self.dummy_input(_LONGEST_WINDOW)
        whole = self._prepared(sound)

        def hears_all(samples: int) -> bool:
            return all(map(torch.equal, self._prepared(sound[:samples]).values(), whole.values()))

        return bisect_left(range(len(sound)), True, key=hears_all) / self.rate

    def longest(self, max_frames: int) -> float:
        """The seconds of a clip that has at most this many frames, and is heard to its end."""
        return min(self.window, max_frames / self.frame_rate if self.frame_rate else math.inf)

    def dummy_input(self, seconds: float = 1, seed: int = 0) -> Any:
        """Noise, for trials."""
        rng = np.random.RandomState(seed)
        if self.kind == "audio":
            return (0.1 * rng.randn(round(seconds * self.rate))).astype(np.float32)

        from PIL import Image

        return Image.fromarray(rng.randint(256, size=(12, 12, 3), dtype=np.uint8)).resize((224, 224))

    def __call__(self, source: Iterable[Any], with_b: bool = True) -> tuple[Tensor, Packed]:
        """An item is let go once it is prepared, so the `source` may decode large ones one by one."""
        alike = defaultdict[tuple, list[tuple[int, Inputs, int | None]]](list)
        for at, item in enumerate(source):
            inputs = self._prepared(item)
            frames = max(1, math.ceil(len(item) * self.frame_rate / self.rate)) if self.is_like_whisper else None
            alike[tuple(x.shape for x in inputs.values())].append((at, inputs, frames))
        found, slots = dict[int, tuple[Tensor, Tensor]](), CPU_SLOTS if self.device.type == "cpu" else GPU_SLOTS
        for waiting in alike.values():
            count = 1  # the first pass tells how many frames such an input has
            while group := waiting[:count]:
                del waiting[:count]
                output = self._run({name: torch.cat([own[name] for _, own, _ in group]) for name in group[0][1]})
                last = _as_rows(output.last_hidden_state)
                states = last if self.layer is None else _as_rows(output.hidden_states[self.layer])
                for row, (at, _, frames) in enumerate(group):
                    b = states[row, :frames, : None if with_b else 0].to(torch.float32, copy=True)
                    found[at] = self._data_a(output, row, last[row, :frames].float()), b
                count = max(1, slots // max(last.shape[1], states.shape[1], 128))
        all_a, all_b = zip(*(found[at] for at in range(len(found))), strict=True)
        return torch.stack(all_a), Packed(torch.cat(all_b), np.array(list(map(len, all_b))))

    def has_pooled_output(self) -> bool:
        """One whose weights are missing is NaN."""
        pooled = getattr(self._run(self._prepared(self.dummy_input())), "pooler_output", None)
        return pooled is not None and bool(pooled.isfinite().all())

    def _data_a(self, output: Any, row: int, last: Tensor) -> Tensor:
        if not self.pooling:
            return output.pooler_output[row].flatten().to(torch.float32, copy=True)
        return last.mean(0) if self.pooling == "mean" else last[0 if self.pooling == "cls" else -1].clone()

    def _prepared(self, item: Any) -> Inputs:
        if self.kind == "audio":
            item = np.pad(item, (0, max(0, round(_SHORTEST * self.rate) - len(item))))
        with torch.autocast("cpu", enabled=False):  # a spectrogram may be made by torch
            inputs = self._processor(item, return_tensors="pt", **self._settings)
        return {name: x for name, x in inputs.items() if takes(self.model, name)}

    @torch.no_grad()
    def _run(self, inputs: Inputs) -> Any:
        moved = {name: to_device(x, self.device) for name, x in inputs.items()}
        moved = {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in moved.items()}
        try:
            with ONE_AT_A_TIME, fast_kernels():
                return self.model(**moved, **self._options)
        except RuntimeError as error:  # which running out of a GPU's memory is too
            raise SemdecError(
                f"the encoder fails on an input of {tuple(next(iter(inputs.values())).shape)}: {summary(error)}.",
                "Build with --overwrite, and with another --encoder or a lower --max_source_tokens.",
            ) from error

    def _hidden_states(self) -> tuple[Tensor, ...]:
        return getattr(self._run(self._prepared(self.dummy_input())), "hidden_states", None) or ()


def _as_rows(states: Tensor) -> Tensor:
    """(B, L, H), also from the (B, H, height, width) of a convolutional model."""
    return states.flatten(2).mT if states.ndim == 4 else states
