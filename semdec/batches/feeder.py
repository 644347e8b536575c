"""From the host to the device. A GPU holds one micro-batch and the copy of the next, so `micro_tokens` bounds that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.capacity import Capacity
from semdec.batches.parcel import Parcel, table_bytes
from semdec.device.packed import Packed
from semdec.frozen.hub import load_encoder
from semdec.frozen.source import FrozenEncoder
from semdec.settings.run import ModelConfig
from semdec.shards.manifest import Manifest


class Feeder:
    def __init__(self, device: torch.device, encoder: FrozenEncoder | None) -> None:
        """`encoder` computes the features that the shards do not hold."""
        self.device, self.encoder = device, encoder
        self._fixed: Parcel | None = None
        if device.type == "cuda":
            self._copies, self._taken = torch.cuda.Stream(device), torch.cuda.Event()
            self._staged = torch.empty(0, dtype=torch.uint8, device=device)

    @staticmethod
    def of(
        data: str, manifest: Manifest, model: ModelConfig, trust_remote_code: bool, device: torch.device
    ) -> "Feeder":
        """For this model on these shards. It loads the encoder only if the model needs it."""
        if manifest.features != "none" or model.conditioning == "none":
            return Feeder(device, None)
        return Feeder(device, load_encoder(manifest.encoder, data, trust_remote_code, device, model.uses_a))

    def feed(self, parcels: Sequence[Parcel], capacity: Capacity | None = None) -> Iterator[Parcel]:
        """Each of these on the device. With a `capacity`, each is the same object, and takes the place of the last.

        One that comes twice is encoded once: its features wait on the host.
        """
        last = {id(parcel): at for at, parcel in enumerate(parcels)}
        waiting: dict[int, tuple[Tensor, ...]] = {}
        for at, parcel in enumerate(parcels):
            features = waiting.pop(id(parcel), ()) or self._encoded(parcel)
            if features and last[id(parcel)] > at:
                waiting[id(parcel)] = tuple(x.to("cpu", non_blocking=True) for x in features)
            yield self._in_place(parcel, features, capacity) if capacity else self._anew(parcel, features)

    def _encoded(self, parcel: Parcel) -> tuple[Tensor, ...]:
        if not self.encoder:
            return ()
        assert isinstance(parcel.sizes, np.ndarray)
        a, b = self.encoder(Packed(parcel.source(), parcel.sizes[:, 0]))
        return a, b.values

    def _anew(self, parcel: Parcel, features: tuple[Tensor, ...]) -> Parcel:
        buffer = parcel.buffer
        if self.device != buffer.device:
            self._copy(parcel.buffer, buffer := torch.empty_like(buffer, device=self.device))
        return replace(parcel, buffer=buffer, features=tuple(x.to(self.device, non_blocking=True) for x in features))

    def _in_place(self, parcel: Parcel, features: tuple[Tensor, ...], capacity: Capacity) -> Parcel:
        if not self._fixed:
            buffer = torch.zeros(table_bytes(capacity.samples) + capacity.bytes, dtype=torch.uint8, device=self.device)
            counts = capacity.samples, capacity.rows[0]
            room = tuple(x.new_zeros(count, x.shape[1]) for x, count in zip(features, counts, strict=False))
            self._fixed = Parcel(buffer, parcel.contents, capacity, room)
        self._copy(parcel.buffer, self._fixed.buffer[: len(parcel.buffer)])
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
