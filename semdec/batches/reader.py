"""From the index entries of a whole batch to this rank's micro-batches, on the host. No sample is parsed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from semdec.batches.assignment import assign_batch, micro_batches
from semdec.batches.packed_batch import COLUMNS, Contents, PackedBatch, header_bytes_for
from semdec.batches.static_shapes import StaticShapes, first_fit, lengths_of
from semdec.cluster.world import World
from semdec.device.transfer import starts_of
from semdec.models.flops import Flops
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.samples import ARRAYS
from semdec.shards.split import Split

_MEASURED_PLACES, _NEIGHBOURS = 8192, 32  # neighbours in the index cost no further read
_SPARE_SAMPLES = 61
_OF_THE_PROBLEM = [ARRAYS.index(name) for name in ("a", "b", "b_scale", "source", "spelling")]


@dataclass(frozen=True)
class Batch:
    step: int
    """0 outside training."""
    entries: np.ndarray
    """Index entries of the global batch."""
    tokens: int
    """Target tokens to predict, on all ranks."""
    shares: np.ndarray
    """(ranks, n): each rank's positions in the global batch, and then -1."""
    packed_batches: list[PackedBatch]
    """This rank's micro-batches, on the host."""
    rows: list[np.ndarray]
    """For each of those, its samples' positions in the global batch."""
    static_shapes: StaticShapes | None
    """The reader's, if all of it is within that."""


@dataclass(frozen=True)
class BatchReader:
    split: Split
    model: ModelConfig
    y: YEncoderConfig | None
    train: TrainConfig
    world: World
    static_shapes: StaticShapes | None = None
    """Without one, `micro_tokens` alone bounds a micro-batch."""

    def with_static_shapes(self, spaced: Callable[[int], np.ndarray]) -> "BatchReader":
        """One with the `measure_static_shapes`. It is collective."""
        return replace(
            self, static_shapes=StaticShapes(**self.world.on_main(lambda: vars(self.measure_static_shapes(spaced))))
        )

    def measure_static_shapes(self, spaced: Callable[[int], np.ndarray]) -> StaticShapes:
        """The fixed sizes for this many ranks, and for samples like those whose numbers are `spaced`."""

        def shares(entries: np.ndarray) -> list[np.ndarray]:
            return [entries[share[share >= 0]] for share in self._assigned(entries)]

        numbers = (spaced(_MEASURED_PLACES)[:, None] + np.arange(_NEIGHBOURS)) % len(self.split)
        entries = self._as_used(self.split.entries(numbers.ravel()))
        return StaticShapes.of(entries, self.train.batch_size, self.train.micro_tokens, shares, self.model.copies)

    def read(self, entries: np.ndarray, problems: np.ndarray | None = None, step: int = 0) -> Batch:
        """With the entries of other `problems`, the answers are paired with those."""
        paired, static_shapes = self._as_used(entries), self.static_shapes
        if problems is not None:
            paired[["source", "spelling"]] = self._as_used(problems)[["source", "spelling"]]
        shares = self._assigned(paired)
        mine = shares[self.world.rank, shares[self.world.rank] >= 0]
        parts, fits = micro_batches(paired[mine], self.train.micro_tokens, static_shapes)
        binned = [self._in_bins(paired[mine], slots) for slots in parts]
        packed_batches = [self._parcel(entries, problems, paired, mine[slots], slots, bins) for slots, bins in binned]
        if static_shapes and (room := static_shapes.share - shares.shape[1]):
            shares, fits = np.hstack([shares, np.full((len(shares), max(0, room)), -1)]), fits and room > 0
        tokens = int(entries["target"].sum()) - len(entries)
        return Batch(
            step,
            paired,
            tokens,
            shares,
            packed_batches,
            [mine[slots] for slots, _ in binned],
            static_shapes if fits else None,
        )

    def within_static_shapes(self, batch: Batch) -> Batch:
        """For a trial: the same, with a sample that fits the capacity in place of any that is past it."""
        if batch.static_shapes or not (static_shapes := self.static_shapes):
            return batch
        spares = self._as_used(self.split.entries(self.split.spaced(_SPARE_SAMPLES)))
        spare = max(spares[:, None], key=static_shapes.holds)["number"]
        fits = [static_shapes.holds(one) for one in batch.entries[:, None]]
        return self.read(self.split.entries(np.where(fits, batch.entries["number"], spare)))

    def _in_bins(self, share: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A micro-batch's slots in the order of their bins, and those bins."""
        if not (self.static_shapes and self.static_shapes.bins):
            return slots, np.zeros_like(slots)
        bins = first_fit(lengths_of(share[slots]), self.static_shapes.longest)
        order = np.argsort(bins, kind="stable")
        return slots[order], bins[order]

    def _as_used(self, entries: np.ndarray) -> np.ndarray:
        used = entries.copy()
        used["y"] *= bool(self.y)
        used["spelling"] *= self._contents.spelling
        return used

    def _assigned(self, entries: np.ndarray) -> np.ndarray:
        flops = Flops(self.model, self.y, self.train, self.split.manifest.encoder.shape)
        return assign_batch(entries, flops, self.world.size)

    @cached_property
    def _contents(self) -> Contents:
        model, manifest = self.model, self.split.manifest
        a_width = manifest.encoder.shape.a.width * (model.uses_a and manifest.features != "none")
        b_width = manifest.encoder.shape.b.width * (model.uses_b and manifest.features == "ab")
        floats = torch.float32 if manifest.encoder.dtype else torch.float16
        spelling = manifest.encoder.retokenizes and model.copies
        return Contents(a_width, b_width, self.split.b_dtypes, floats, bool(self.y), spelling)

    def _parcel(
        self,
        entries: np.ndarray,
        problems: np.ndarray | None,
        paired: np.ndarray,
        rows: np.ndarray,
        slots: np.ndarray,
        bins: np.ndarray,
    ) -> PackedBatch:
        wanted = entries[rows] if problems is None else np.concatenate([entries[rows], problems[rows]])
        sizes, count = wanted["size"].astype(np.int64), self.static_shapes.samples if self.static_shapes else len(rows)
        pins = self.world.device.type == "cuda"
        buffer = torch.empty(header_bytes_for(count) + int(sizes.sum()), dtype=torch.uint8, pin_memory=pins)
        arrays = self.split.read_into(wanted, buffer.numpy(), header_bytes_for(count) + starts_of(sizes))
        if problems is not None:
            arrays[: len(rows), _OF_THE_PROBLEM] = arrays[len(rows) :, _OF_THE_PROBLEM]
        lengths = lengths_of(paired[rows])
        table = buffer.numpy()[: header_bytes_for(count)].view(np.int64).reshape(count, len(COLUMNS))
        table[: len(rows)] = np.column_stack([arrays[: len(rows)], lengths, rows, slots, bins])
        table[len(rows) :] = *arrays[0], 0, 0, 0, 0, 0, -1, 0
        return PackedBatch(buffer, self._contents, lengths)
