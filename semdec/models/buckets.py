"""Packed queries and keys as a few padded batches, for the kernels that take no packed sequences."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout
from semdec.device.transfer import to_device

Group = tuple[Tensor | slice, int]
"""The sequences of one bucket, and the length that they are padded to."""


class Bins(NamedTuple):
    """At fixed sizes, consecutive samples share a row of the padded batch, which has room for the longest alone."""

    of_samples: Tensor
    """(B,): each one's row."""
    total: int


@dataclass(frozen=True)
class Padding:
    """Where N packed rows lie among the slots of the buckets.

    Each real row has one slot. So both ways are a gather, and so are their gradients, which need no atomic sums.
    """

    slots: list[Tensor]
    """For each bucket (n, L), the row behind each slot,"""
    filled: list[Tensor]
    """and whether the slot is that row's own."""
    places: Tensor
    """(N,): each row's slot, counted through all buckets,"""
    real: Tensor | None
    """and whether it has one. None if all have."""

    @staticmethod
    def of(layout: Layout, groups: list[Group]) -> "Padding":
        slots, filled, firsts, taken = [], [], torch.zeros_like(layout.lengths), 0
        for sequences, longest in groups:
            rows, is_real = layout.slots(sequences, longest)
            slots.append(rows)
            filled.append(is_real & (layout.lengths[sequences, None] > 0))
            firsts[sequences] = taken + longest * torch.arange(len(rows), device=rows.device)
            taken += rows.numel()
        real = layout.real if layout.on_host is None else None
        return Padding(slots, filled, firsts[layout.owners] + layout.positions, real)

    def pad(self, x: Tensor) -> list[Tensor]:
        """From (N, ...), one (n, L, ...) for each bucket. What is computed from an unfilled slot gets no gradient."""
        x = x.float() if x.is_cpu and x.dtype == torch.bfloat16 else x  # a CPU attends four times slower in bf16
        padded = _Gather.apply(x, _joined(self.slots), self.places, self.real)
        parts = padded.split([rows.numel() for rows in self.slots])
        return [part.unflatten(0, rows.shape) for part, rows in zip(parts, self.slots, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        """The inverse of `pad`."""
        return _Gather.apply(_joined(buckets), self.places, _joined(self.slots), _joined(self.filled))

    def without_prefixes(self, layout: Layout) -> "Padding":
        """The same slots for the rows of `layout`, given that this padding is of those rows with their prefixes."""
        numbers = torch.arange(layout.rows, device=self.places.device)
        rows, _ = layout.prefixed(numbers, numbers.new_full((layout.count,), -1))
        slots = [rows[some] for some in self.slots]
        filled = [own & (some >= 0) for own, some in zip(self.filled, slots, strict=True)]
        real = None if self.real is None else layout.real
        return Padding([some.clamp(min=0) for some in slots], filled, layout.without_prefixes(self.places), real)


@dataclass(frozen=True)
class Buckets:
    """Each sequence of queries with its own sequence of keys."""

    queries: Padding
    keys: Padding
    sees: list[Tensor]
    """For each bucket, which keys each query sees: (n, T or 1, S). Each sees at least one, so no softmax is NaN."""

    @staticmethod
    def of(queries: Layout, keys: Layout, bins: Bins | None = None) -> "Buckets":
        if bins:
            return Buckets._in_bins(queries, keys, bins)
        q_groups, k_groups = _groups(queries, keys)
        sees = [keys.slots(*group)[1][:, None] for group in k_groups]
        return Buckets(Padding.of(queries, q_groups), Padding.of(keys, k_groups), sees)

    @staticmethod
    def _in_bins(queries: Layout, keys: Layout, bins: Bins) -> "Buckets":
        def padding(layout: Layout) -> Padding:
            lengths = layout.lengths.new_zeros(bins.total).index_add(0, bins.of_samples, layout.lengths)
            return Padding.of(Layout.of(lengths, layout.rows, layout.longest), [(slice(None), layout.longest)])

        q, k = padding(queries), padding(keys)
        same_sample = queries.owners[q.slots[0]][:, :, None] == keys.owners[k.slots[0]][:, None]
        return Buckets(q, k, [same_sample & k.filled[0][:, None] | ~q.filled[0][:, :, None]])


def _groups(queries: Layout, keys: Layout) -> tuple[list[Group], list[Group]]:
    """For the queries and for the keys. Sequences of known lengths share a bucket if they are within a factor of 2."""
    if (q := queries.on_host) is None or (k := keys.on_host) is None:
        return [(slice(None), queries.longest)], [(slice(None), keys.longest)]
    sizes = np.ceil(np.log2(np.maximum(q, k).clip(min=32)))
    multiple = 1 if queries.lengths.is_cpu else 8  # or a GPU's attention pads its mask again in every layer
    q_groups, k_groups = list[Group](), list[Group]()
    for size in np.unique(sizes[q > 0]):
        members = np.flatnonzero((q > 0) & (sizes == size))
        sequences = to_device(members, queries.lengths.device)
        for groups, longest in ((q_groups, int(q[members].max())), (k_groups, int(k[members].max()))):
            groups.append((sequences, longest + -longest % multiple))
    return q_groups, k_groups


def _joined(buckets: list[Tensor]) -> Tensor:
    """The slots of all, end to end."""
    return torch.cat([x.flatten(0, 1) for x in buckets]) if len(buckets) > 1 else buckets[0].flatten(0, 1)


class _Gather(torch.autograd.Function):
    """`x[there]`, where row i of x counts only at `back[i]`, and only if it is `used`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, used: Tensor | None) -> Tensor:
        ctx.save_for_backward(back, used)
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        back, used = ctx.saved_tensors
        grad = grad.index_select(0, back)
        return grad if used is None else grad.mul_(used.view(-1, *[1] * (grad.dim() - 1))), None, None, None
