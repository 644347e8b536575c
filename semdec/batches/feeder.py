"""From the host to the device, one micro-batch ahead. So `micro_tokens` bounds the data that a GPU holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from semdec.config import Config
from semdec.frozen.hub import load_encoder
from semdec.frozen.source import FrozenEncoder
from semdec.models.joint import MicroBatch
from semdec.packed import Packed, map_tensors, moved
from semdec.shards.manifest import Manifest


class Feeder:
    def __init__(self, device: torch.device, encoder: FrozenEncoder | None) -> None:
        """`encoder` computes the features that the shards do not hold."""
        self.device, self.encoder = device, encoder
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staged: tuple[MicroBatch, MicroBatch] | None = None

    @staticmethod
    def of(data: str, manifest: Manifest, config: Config, trust_remote_code: bool, device: torch.device) -> "Feeder":
        """For this model on these shards. It loads the encoder only if the model needs it."""
        if manifest.features != "none" or config.model.conditioning == "none":
            return Feeder(device, None)
        return Feeder(device, load_encoder(manifest.encoder, data, trust_remote_code, device, config.model.uses_a))

    def stage(self, micro: MicroBatch) -> MicroBatch:
        """Start to copy the micro-batch that will be fed next, beside whatever the device computes."""
        if not self._staged or self._staged[0] is not micro:
            self._staged = micro, self._uploaded(micro) if self._copies else moved(micro, self.device)
        return self._staged[1]

    def feed(self, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        """Each of these on the device. One that comes twice is encoded once: its features wait on the host."""
        last = {id(micro): at for at, micro in enumerate(micro_batches)}
        waiting: dict[int, tuple[Tensor, Packed]] = {}
        for at, micro in enumerate(micro_batches):
            ready, self._staged = self.stage(micro), None
            if self._copies:  # the compute's stream waits, and the host does not
                torch.cuda.current_stream(self.device).wait_stream(self._copies)
            if at + 1 < len(micro_batches):
                self.stage(micro_batches[at + 1])
            if self.encoder:
                features = waiting.pop(id(micro), None)
                a, b = moved(features, self.device) if features else self.encoder(micro.source)
                if last[id(micro)] > at:
                    waiting[id(micro)] = map_tensors(lambda x: x.to("cpu", non_blocking=True), (a, b))
                ready = replace(ready, a=a, b=b)
            yield ready

    def _uploaded(self, micro: MicroBatch) -> MicroBatch:
        compute = torch.cuda.current_stream(self.device)

        def upload(tensor: Tensor) -> Tensor:
            tensor = tensor.to(self.device, non_blocking=True)
            tensor.record_stream(compute)  # or its memory could be reused while the micro-batch still reads it
            return tensor

        with torch.cuda.stream(self._copies):
            return map_tensors(upload, micro)
