"""From the host to the device. A GPU holds one micro-batch and the copy of the next, so `micro_tokens` bounds that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.packed_batch import PackedBatch, header_bytes_for
from semdec.batches.static_shapes import StaticShapes
from semdec.device.transfer import Packed
from semdec.frozen.hub import load_encoder
from semdec.frozen.text import TextBackbone
from semdec.settings.run import ModelConfig
from semdec.shards.manifest import Manifest


class Prefetcher:
    def __init__(self, device: torch.device, encoder: TextBackbone | None) -> None:
        """`encoder` computes the features that the shards do not hold."""
        self.device, self.encoder = device, encoder
        self._fixed: PackedBatch | None = None
        if device.type == "cuda":
            self._copies, self._taken = torch.cuda.Stream(device), torch.cuda.Event()
            self._staged = torch.empty(0, dtype=torch.uint8, device=device)

    @staticmethod
    def of(
        data: str, manifest: Manifest, model: ModelConfig, trust_remote_code: bool, device: torch.device
    ) -> "Prefetcher":
        """For this model on these shards. It loads the encoder only if the model needs it."""
        if manifest.features != "none" or model.conditioning == "none":
            return Prefetcher(device, None)
        return Prefetcher(device, load_encoder(manifest.encoder, data, trust_remote_code, device, model.uses_a))

    def feed(
        self, packed_batches: Sequence[PackedBatch], static_shapes: StaticShapes | None = None
    ) -> Iterator[PackedBatch]:
        """Each of these on the device. With `static_shapes`, each is the same object, and replaces the last.

        One that comes twice is encoded once: its features wait on the host.
        """
        last = {id(packed): at for at, packed in enumerate(packed_batches)}
        waiting: dict[int, tuple[Tensor, ...]] = {}
        for at, packed in enumerate(packed_batches):
            features = waiting.pop(id(packed), ()) or self._encoded(packed)
            if features and last[id(packed)] > at:
                waiting[id(packed)] = tuple(x.to("cpu", non_blocking=True) for x in features)
            yield self._in_place(packed, features, static_shapes) if static_shapes else self._anew(packed, features)

    def _encoded(self, packed: PackedBatch) -> tuple[Tensor, ...]:
        if not self.encoder:
            return ()
        assert isinstance(packed.sizes, np.ndarray)
        a, b = self.encoder(Packed(packed.source(), packed.sizes[:, 0]))
        return a, b.values

    def _anew(self, packed: PackedBatch, features: tuple[Tensor, ...]) -> PackedBatch:
        buffer = packed.buffer
        if self.device != buffer.device:
            self._copy(packed.buffer, buffer := torch.empty_like(buffer, device=self.device))
        return replace(packed, buffer=buffer, features=tuple(x.to(self.device, non_blocking=True) for x in features))

    def _in_place(self, packed: PackedBatch, features: tuple[Tensor, ...], static_shapes: StaticShapes) -> PackedBatch:
        if not self._fixed:
            buffer = torch.zeros(
                header_bytes_for(static_shapes.samples) + static_shapes.bytes, dtype=torch.uint8, device=self.device
            )
            counts = static_shapes.samples, static_shapes.rows[0]
            room = tuple(x.new_zeros(count, x.shape[1]) for x, count in zip(features, counts, strict=False))
            self._fixed = PackedBatch(buffer, packed.contents, static_shapes, room)
        self._copy(packed.buffer, self._fixed.buffer[: len(packed.buffer)])
        for there, x in zip(self._fixed.features, features, strict=True):
            there.zero_()[: len(x)].copy_(x, non_blocking=True)
        return self._fixed

    def _copy(self, host: Tensor, there: Tensor) -> None:
        """A GPU's goes through a second buffer on a stream of its own, so that it runs beside the pass before."""
        if self.device.type != "cuda":
            there.copy_(host)
            return
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copies):
            self._copies.wait_event(self._taken)
            if len(self._staged) < len(host):
                self._staged = self._staged.new_empty(len(host) * 5 // 4)
            staged = self._staged[: len(host)].copy_(host, non_blocking=True)
        compute.wait_stream(self._copies)
        there.copy_(staged)
        self._taken.record(compute)
