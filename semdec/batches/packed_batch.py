"""A micro-batch travels to the device as a single byte buffer, which is unpacked there into tensors.

The buffer starts with a header that has one record for each sample. The samples follow, byte for byte as they are
stored in their tars. So the host parses nothing, and makes one copy to the device for each micro-batch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semdec.batches.lengths import Lengths, unstack_lengths
from semdec.batches.static_shapes import StaticShapes
from semdec.device.layout import Layout, windows
from semdec.models.buckets import Bins
from semdec.models.copying import RetokenizedSource
from semdec.models.dropout import Dropout, MaskBank
from semdec.models.joint import MicroBatch
from semdec.shards.arrays import ARRAYS, RETOKENIZED_COLUMNS
from semdec.shards.int8 import dequantize

_HEADER_COLUMNS = (
    *(f"{spec.name}_offset" for spec in ARRAYS),  # the byte offset of each array in the buffer, or 0 if it is absent
    *(f"{kind}_length" for kind in Lengths._fields),
    "batch_index",  # the sample's index in the global batch
    "slot",  # the sample's index among all of this rank's samples in the step
    "bin",  # see `StaticShapes.bins`
)
_HEADER_RECORD = np.dtype([(name, np.int64) for name in _HEADER_COLUMNS])
_HEADER_RECORD_BYTES = _HEADER_RECORD.itemsize


@dataclass(frozen=True)
class UnpackConfig:
    """An `UnpackConfig` says which of the samples' optional arrays the model needs, and how they are stored."""

    a_width: int
    """The width of Data A, or 0 if it is not stored or not needed."""
    b_width: int
    """The stored width of Data B."""
    b_channels: tuple[tuple[int, int], ...]
    """The start and the width of each range of Data B's channels that the model reads, if any."""
    float_dtype: torch.dtype
    has_int8_b: bool
    """Whether any shard set stores Data B as int8."""
    has_float_b: bool
    """Whether any shard set stores Data B as floats. A mixture can have both kinds."""
    needs_y: bool
    needs_retokenized: bool


@dataclass(frozen=True)
class PackedBatch:
    """A `PackedBatch` is a micro-batch in the form of one byte buffer, on the host or on a device."""

    buffer: Tensor
    """The header followed by the samples, as uint8."""
    config: UnpackConfig
    sizes: np.ndarray | StaticShapes
    """The static shapes to pad to, or else the samples' lengths array (N, 4), to unpack them without padding."""
    features: tuple[Tensor, ...] = ()
    """Data A and Data B, if the encoder runs during training. Otherwise this is empty, and they are in the buffer."""

    def unpack(self, mask_bank: MaskBank | None = None, seed_and_step: Tensor | None = None) -> MicroBatch:
        """Gather the model's inputs from the buffer. Dropout is enabled if both arguments are given.

        This never waits for the device, and `torch.compile` can trace it as one graph.
        """
        source_layout = self._layout("source")
        label_layout = self._layout("labels")
        y_layout = self._layout("y") if self.config.needs_y else None
        a, b = self.features or (self._data_a(), self._data_b(source_layout))

        dropout = None
        if mask_bank and seed_and_step is not None:
            dropout = Dropout(mask_bank, seed_and_step, self.header_column("batch_index"))
        bins = None
        if isinstance(self.sizes, StaticShapes) and self.sizes.bins:
            bins = Bins(self.header_column("bin"), self.sizes.bins)

        return MicroBatch(
            source_layout=source_layout,
            source_ids=self._gather_ints("source", source_layout),
            a=a,
            b=b,
            retokenized=self._retokenized_source() if self.config.needs_retokenized else None,
            target_layout=label_layout,
            inputs=self._gather_ints("target", label_layout),
            labels=self._gather_ints("target", label_layout, start=1),
            y_layout=y_layout,
            y_ids=self._gather_ints("y", y_layout) if y_layout else None,
            dropout=dropout,
            bins=bins,
        )

    def source_ids(self) -> Tensor:
        """Gather only the packed source ids from the buffer."""
        return self._gather_ints("source", self._layout("source"))

    def labels(self) -> list[np.ndarray]:
        """Return each sample's target ids without its BOS. The batch must be on the host."""
        layout = self._layout("labels")
        return np.split(self._gather_ints("target", layout, start=1).numpy(), layout.offsets[1:-1].tolist())

    def header_column(self, name: str) -> Tensor:
        """Return a view of one column of the header, with an int64 for each sample."""
        samples = self.sizes.samples if isinstance(self.sizes, StaticShapes) else len(self.sizes)
        header = self.buffer[: header_bytes(samples)].view(torch.int64)
        return header[_HEADER_COLUMNS.index(name) :: len(_HEADER_COLUMNS)]

    def _layout(self, kind: str) -> Layout:
        """Return the layout of one kind of sequence. `kind` is the name of a field of `Lengths`."""
        lengths = self.header_column(f"{kind}_length")
        if isinstance(self.sizes, StaticShapes):
            return Layout.from_lengths(lengths, getattr(self.sizes.tokens, kind), getattr(self.sizes.max_lengths, kind))
        host_lengths = getattr(unstack_lengths(self.sizes), kind)
        return Layout.from_lengths(lengths, int(host_lengths.sum()), int(host_lengths.max()), host_lengths)

    def _token_offsets(self, array_name: str, layout: Layout) -> Tensor:
        """Return, for each token of the layout, the byte offset of the named array in that token's sample."""
        return self.header_column(f"{array_name}_offset")[layout.sequence_indices]

    def _gather_ints(self, array_name: str, layout: Layout, start: int = 0, stride: int = 1) -> Tensor:
        """Concatenate `array[start::stride]` of every sample's int32 array, cut to the lengths in the layout."""
        array_starts = self._token_offsets(array_name, layout) // torch.int32.itemsize
        return self.buffer.view(torch.int32)[array_starts + stride * layout.positions + start].long()

    def _gather_floats(self, byte_offsets: Tensor, width: int) -> Tensor:
        """Return the vector of `width` floats that starts at each of N byte offsets, as (N, width)."""
        dtype = self.config.float_dtype
        return windows(self.buffer.view(dtype), byte_offsets // dtype.itemsize, width)

    def _retokenized_source(self) -> RetokenizedSource:
        layout = self._layout("retokenized")
        stride = len(RETOKENIZED_COLUMNS)
        ids, starts, stops = (self._gather_ints("spelling", layout, column, stride) for column in range(stride))
        return RetokenizedSource(layout, ids, starts, stops)

    def _data_a(self) -> Tensor | None:
        width = self.config.a_width
        return self._gather_floats(self.header_column("a_offset"), width) if width else None

    def _data_b(self, layout: Layout) -> Tensor | None:
        parts = [self._b_channels(layout, start, width) for start, width in self.config.b_channels]
        return torch.cat(parts, 1) if len(parts) > 1 else next(iter(parts), None)

    def _b_channels(self, layout: Layout, start: int, width: int) -> Tensor:
        """Gather `width` channels of Data B, from channel `start` on."""
        float_bytes = self.config.float_dtype.itemsize
        b_offsets = self._token_offsets("b", layout)
        values_before = layout.positions * self.config.b_width + start
        float_offsets = b_offsets + values_before * float_bytes
        if not self.config.has_int8_b:
            return self._gather_floats(float_offsets, width)

        quantized = windows(self.buffer.view(torch.int8), b_offsets + values_before, width)
        scale_offsets = self._token_offsets("b_scale", layout)
        centres = self._gather_floats(scale_offsets + start * float_bytes, width)
        steps = self._gather_floats(scale_offsets + (self.config.b_width + start) * float_bytes, width)
        dequantized = dequantize(quantized, centres, steps)
        if not self.config.has_float_b:
            return dequantized

        # With both kinds of sample, read every token both ways and select. The tokens of int8 samples read their
        # floats from offset 0, because their float offsets could lie past the end of the buffer.
        is_int8 = scale_offsets > 0
        return torch.where(is_int8[:, None], dequantized, self._gather_floats(float_offsets * ~is_int8, width))


def header_bytes(samples: int) -> int:
    """Return the size of a header that has records for this many samples."""
    return samples * _HEADER_RECORD_BYTES


def write_header(
    header_buffer: np.ndarray,
    *,
    problem_offsets: np.ndarray,
    answer_offsets: np.ndarray,
    lengths: np.ndarray,
    batch_indices: np.ndarray,
    slots: np.ndarray,
    bins: np.ndarray,
) -> None:
    """Write the header of a packed batch into a uint8 buffer. Each keyword argument has an item for each sample.

    The two sets of offsets come from `Split.read_into`. They are the same, unless the answers are paired with the
    problems of other samples. If the buffer has room for more records, these become padding, with lengths of 0.
    """
    header_buffer.fill(0)
    header = header_buffer.view(_HEADER_RECORD)
    records = header[: len(slots)]
    for spec in ARRAYS:
        offsets = problem_offsets if spec.belongs_to_problem else answer_offsets
        records[f"{spec.name}_offset"] = offsets[spec.name]
    for kind, kind_lengths in unstack_lengths(lengths)._asdict().items():
        records[f"{kind}_length"] = kind_lengths
    records["batch_index"] = batch_indices
    records["slot"] = slots
    records["bin"] = bins

    padding = header[len(slots) :]
    if len(padding):
        padding["slot"] = -1
        # Padding points at the first sample's arrays, so that whatever is gathered for it is finite.
        for spec in ARRAYS:
            column = f"{spec.name}_offset"
            padding[column] = records[column][0]
