"""Moving packed batches from the host to the device.

A GPU holds only the current micro-batch and the copy of the next one, so `micro_tokens` bounds their memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.lengths import unstack_lengths
from semdec.batches.packed_batch import PackedBatch, header_bytes
from semdec.batches.static_shapes import StaticShapes
from semdec.encoders.base import Encoder, EncoderRecord, NeededOutputs, PreparedProblem
from semdec.encoders.kinds import open_encoder
from semdec.frozen.tokens import Tokenizers
from semdec.settings.run import ModelConfig
from semdec.shards.manifest import Manifest


class Prefetcher:
    """Copies each micro-batch to the device while the one before it is computed. It also runs a live encoder."""

    def __init__(self, device: torch.device, encoder: Encoder | None) -> None:
        """Pass an `encoder` if the shards hold no features."""
        self.device = device
        self.encoder = encoder
        self._static_batch: PackedBatch | None = None
        if device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)
            self._staging = torch.empty(0, dtype=torch.uint8, device=device)
            self._staging_is_free = torch.cuda.Event()

    @staticmethod
    def of(
        data: str, manifest: Manifest, model: ModelConfig, trust_remote_code: bool, device: torch.device
    ) -> "Prefetcher":
        """Make the prefetcher for this model and shard set, loading the encoder only if it is needed."""
        if manifest.features != "none" or model.conditioning == "none":
            return Prefetcher(device, None)
        tokenizers = Tokenizers.of_shards(data, manifest)
        record = EncoderRecord(manifest.encoder, manifest.text, tokenizers, data, trust_remote_code)
        encoder = open_encoder(record, NeededOutputs(data_a=model.uses_a), device)
        encoder.load()
        return Prefetcher(device, encoder)

    def feed(self, batches: Sequence[PackedBatch], static_shapes: StaticShapes | None = None) -> Iterator[PackedBatch]:
        """Yield each batch on the device.

        With `static_shapes`, every batch is copied into the same tensors, as a CUDA graph requires. A batch that
        occurs twice in the sequence is encoded only once, and its features wait on the host.
        """
        last_use = {id(batch): index for index, batch in enumerate(batches)}
        cached_features: dict[int, tuple[Tensor, ...]] = {}
        for index, batch in enumerate(batches):
            features = cached_features.pop(id(batch), ()) or self._encode(batch)
            if features and last_use[id(batch)] > index:
                cached_features[id(batch)] = tuple(x.to("cpu", non_blocking=True) for x in features)
            if static_shapes:
                yield self._copy_to_static_batch(batch, features, static_shapes)
            else:
                yield self._copy_to_new_batch(batch, features)

    def _encode(self, batch: PackedBatch) -> tuple[Tensor, ...]:
        """Return Data A and Data B from the live encoder, or nothing if there is none."""
        if not self.encoder:
            return ()
        assert isinstance(batch.sizes, np.ndarray)
        source_ends = unstack_lengths(batch.sizes).source.cumsum()
        sources = np.split(batch.source_ids().numpy(), source_ends[:-1])
        features = self.encoder.encode([PreparedProblem(content=token_ids) for token_ids in sources])
        return features.a, features.b

    def _copy_to_new_batch(self, batch: PackedBatch, features: tuple[Tensor, ...]) -> PackedBatch:
        buffer = batch.buffer
        if self.device != buffer.device:
            buffer = torch.empty_like(buffer, device=self.device)
            self._copy(batch.buffer, buffer)
        return replace(batch, buffer=buffer, features=tuple(x.to(self.device, non_blocking=True) for x in features))

    def _copy_to_static_batch(
        self, batch: PackedBatch, features: tuple[Tensor, ...], shapes: StaticShapes
    ) -> PackedBatch:
        if not self._static_batch:
            self._static_batch = self._allocate_static_batch(batch, features, shapes)
        self._copy(batch.buffer, self._static_batch.buffer[: len(batch.buffer)])
        for destination, values in zip(self._static_batch.features, features, strict=True):
            destination.zero_()[: len(values)].copy_(values, non_blocking=True)
        return self._static_batch

    def _allocate_static_batch(
        self, batch: PackedBatch, features: tuple[Tensor, ...], shapes: StaticShapes
    ) -> PackedBatch:
        buffer = torch.zeros(header_bytes(shapes.samples) + shapes.bytes, dtype=torch.uint8, device=self.device)
        if features:
            a, b = features
            features = a.new_zeros(shapes.samples, a.shape[1]), b.new_zeros(shapes.tokens.source, b.shape[1])
        return PackedBatch(buffer, batch.config, shapes, features)

    def _copy(self, host: Tensor, destination: Tensor) -> None:
        """Copy bytes to the device. On a GPU they go through a staging buffer on a side stream, to overlap compute."""
        if self.device.type != "cuda":
            destination.copy_(host)
            return
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copy_stream):
            self._copy_stream.wait_event(self._staging_is_free)
            if len(self._staging) < len(host):
                self._staging = self._staging.new_empty(len(host) * 5 // 4)
            staged = self._staging[: len(host)].copy_(host, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        destination.copy_(staged)
        self._staging_is_free.record(compute_stream)
