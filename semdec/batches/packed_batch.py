"""A micro-batch as it travels: one buffer with a table and its samples' bytes, which the device unpacks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semdec.batches.static_shapes import StaticShapes
from semdec.device.layout import Layout, windows
from semdec.models.buckets import Bins
from semdec.models.copying import RetokenizedSource
from semdec.models.dropout import Dropout, MaskBank
from semdec.models.joint import MicroBatch
from semdec.shards.int8 import dequantize
from semdec.shards.samples import ARRAYS

LENGTHS = "source_length", "target_length", "y_length", "spelling_length"
COLUMNS = *ARRAYS, *LENGTHS, "place", "slot", "bin"
"""Of the table, in int64: the byte at which each of a sample's arrays starts, its lengths, with the target's one
short, its position in the global batch and in its rank's share, and its bin. A spare row has lengths of 0."""


@dataclass(frozen=True)
class Contents:
    """What a run takes from its samples. A width is 0 for features that are not stored or not used."""

    a_width: int
    b_width: int
    b_dtypes: frozenset[str]
    floats: torch.dtype
    y: bool
    spelling: bool


@dataclass(frozen=True)
class PackedBatch:
    buffer: Tensor
    """Bytes: the table, and then the samples as they lie in their tars."""
    contents: Contents
    sizes: np.ndarray | StaticShapes
    """The table's (B, 4) lengths, to unpack it at its exact sizes. Or else the fixed ones."""
    features: tuple[Tensor, ...] = ()
    """Data A and Data B from a live encoder."""

    def unpack(self, mask_bank: MaskBank | None = None, seed_and_step: Tensor | None = None) -> MicroBatch:
        """With these two, it has dropout."""
        sources, targets = self._layout("source"), self._layout("target")
        ys = self._layout("y") if self.contents.y else None
        a, b = self.features or (self._data_a(), self._data_b(sources))
        bins = self.sizes.bins if isinstance(self.sizes, StaticShapes) else 0
        return MicroBatch(
            *(sources, self._ids("source", sources), a, b, self._spelling() if self.contents.spelling else None),
            *(targets, self._ids("target", targets), self._ids("target", targets, skip=1)),
            *(ys, self._ids("y", ys) if ys else None),
            dropout=Dropout(mask_bank, seed_and_step, self.column("place"))
            if mask_bank and seed_and_step is not None
            else None,
            bins=Bins(self.column("bin"), bins) if bins else None,
        )

    def source(self) -> Tensor:
        return self._ids("source", self._layout("source"))

    def column(self, name: str) -> Tensor:
        count = self.sizes.samples if isinstance(self.sizes, StaticShapes) else len(self.sizes)
        return self.buffer[: header_bytes_for(count)].view(torch.int64)[COLUMNS.index(name) :: len(COLUMNS)]

    def _layout(self, ids: str) -> Layout:
        lengths, kind = self.column(f"{ids}_length"), LENGTHS.index(f"{ids}_length")
        if isinstance(self.sizes, StaticShapes):
            return Layout.of(lengths, self.sizes.rows[kind], self.sizes.longest[kind])
        on_host = self.sizes[:, kind]
        return Layout.of(lengths, int(on_host.sum()), int(on_host.max()), on_host)

    def _ids(self, name: str, layout: Layout, skip: int = 0, columns: int = 1) -> Tensor:
        starts = self.column(name)[layout.owners] // 4
        return self.buffer.view(torch.int32)[starts + columns * layout.positions + skip].long()

    def _spelling(self) -> RetokenizedSource:
        layout = self._layout("spelling")
        return RetokenizedSource(layout, *(self._ids("spelling", layout, column, columns=3) for column in range(3)))

    def _data_a(self) -> Tensor | None:
        return self._floats(self.column("a"), self.contents.a_width) if self.contents.a_width else None

    def _data_b(self, layout: Layout) -> Tensor | None:
        if not (width := self.contents.b_width):
            return None
        starts, before, each = self.column("b")[layout.owners], layout.positions * width, self.contents.floats.itemsize
        if "int8" not in self.contents.b_dtypes:
            return self._floats(starts + each * before, width)
        scales = self.column("b_scale")[layout.owners]
        b = windows(self.buffer.view(torch.int8), starts + before, width)
        b = dequantize(b, self._floats(scales, width), self._floats(scales + each * width, width))
        if len(self.contents.b_dtypes) == 1:
            return b
        return b.where(scales[:, None] > 0, self._floats((starts + each * before) * (scales == 0), width))

    def _floats(self, starts: Tensor, width: int) -> Tensor:
        return windows(self.buffer.view(self.contents.floats), starts // self.contents.floats.itemsize, width)


def header_bytes_for(samples: int) -> int:
    return 8 * len(COLUMNS) * samples
