"""A rank's share of a step, as the models take it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semdec.config import Config
from semdec.data.assignment import Assignment
from semdec.data.int8 import dequantize
from semdec.data.layout import DropoutKeys, Layout, Pattern
from semdec.data.packed import Packed, map_tensors
from semdec.data.shards import Sample


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes."""

    rows: Tensor
    """(B,): its samples' positions in the global batch."""
    weight: float
    """1, or 0 for a filler that only keeps this rank in step with the others."""
    source: Packed
    inputs: Packed
    """The targets without their EOS."""
    labels: Tensor
    """(N,): the targets without their BOS."""
    y: Packed
    a: Tensor | None
    b: Packed | None
    layout: Layout
    dropout: DropoutKeys | None


@dataclass(frozen=True)
class Batch:
    entries: np.ndarray
    """Index entries of the global batch."""
    shares: np.ndarray
    """(ranks, n): each rank's positions in it, in the order of its micro-batches, and then -1."""
    tokens: int
    """Target tokens to predict, on all ranks."""
    micro_batches: list[MicroBatch]
    """This rank's share, on the host."""

    @staticmethod
    def of(entries: np.ndarray, assignment: Assignment, micro_batches: list[MicroBatch]) -> "Batch":
        return Batch(entries, assignment.shares(), int(entries["target"].sum()) - len(entries), micro_batches)

    @property
    def local_tokens(self) -> int:
        return sum(len(micro.labels) for micro in self.micro_batches)


@dataclass(frozen=True)
class Collator:
    config: Config
    pattern: type[Pattern]
    """Which attention kernel the indexes are for."""
    pins: bool
    """Whether the tensors are bound for a GPU."""

    def __call__(
        self, rows: np.ndarray, weight: float, problems: list[Sample], answers: list[Sample], step: int | None = None
    ) -> MicroBatch:
        source, y = Packed.of([sample.source for sample in problems]), Packed.of([sample.y for sample in answers])
        inputs = Packed.of([sample.target[:-1] for sample in answers])
        a, b = None, None
        if problems[0].b is not None:
            a = torch.from_numpy(np.stack([sample.a for sample in problems]))  # type: ignore[misc]
            # Data B is nearly all of the bytes, so it is gathered straight into pinned memory.
            shape = len(source.values), problems[0].b.shape[1]
            b = source.like(torch.empty(shape, dtype=torch.float16, pin_memory=self.pins))
            np.concatenate([_data_b(sample) for sample in problems], out=b.values.numpy())
        labels = Packed.of([sample.target[1:] for sample in answers]).values.long()
        layout = Layout.of(self.config, source.lengths, inputs.lengths, y.lengths, self.pattern)
        keys = DropoutKeys.of(self.config, step, rows, source.lengths, inputs.lengths, y.lengths) if step else None
        micro = MicroBatch(torch.from_numpy(rows), weight, source, inputs, labels, y, a, b, layout, keys)
        return map_tensors(Tensor.pin_memory, micro) if self.pins else micro


def _data_b(sample: Sample) -> np.ndarray:
    assert sample.b is not None
    return sample.b if sample.b_scale is None else dequantize(sample.b, sample.b_scale).numpy()
