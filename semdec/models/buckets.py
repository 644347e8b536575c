"""Padding packed queries and keys into a few batches, for the kernels that cannot take packed sequences.

A bucket is one such padded batch, of shape (n, L, ...), and a slot is one of its n * L cells. Sequences of similar
length share a bucket, so that one long sequence does not pad all the others. N is the number of packed tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout, expand_mask_dims
from semdec.device.transfer import to_device

_SMALLEST_BUCKET_LENGTH = 32  # all sequences up to this length share one bucket
_GPU_LENGTH_MULTIPLE = 8  # at other lengths, a GPU's attention kernel pads its mask again in every layer


class Bins(NamedTuple):
    """An assignment of samples to bins, which limits the padding when shapes are static.

    There is then a single bucket, whose rows are long enough for the longest sample. Each row is a bin, which is filled
    with as many consecutive samples as fit.
    """

    bin_indices: Tensor
    """The index of each sample's bin."""
    num_bins: int
    """The number of bins."""


class _BucketSpec(NamedTuple):
    """The sequences that go into one bucket, and the length that they are padded to."""

    sequences: Tensor | slice
    length: int


@dataclass(frozen=True)
class Padding:
    """A `Padding` maps packed tokens to the slots of the buckets, and back.

    Each real token fills exactly one slot. So both directions are gathers, and so are their gradients, which therefore
    need no atomic additions.
    """

    token_indices: list[Tensor]
    """For each bucket, the index of the token in each slot, (n, L). A slot that is not filled repeats some token."""
    is_filled: list[Tensor]
    """For each bucket, whether each slot is filled, as opposed to padding, (n, L)."""
    slot_indices: Tensor
    """The slot that each token fills, as an index into the flattened and concatenated buckets, (N,)."""
    token_mask: Tensor | None
    """The mask (N,) of the real tokens in a static layout, or None if all tokens are real."""

    @staticmethod
    def from_layout(layout: Layout, specs: list[_BucketSpec]) -> "Padding":
        token_indices = []
        is_filled = []
        first_slots = torch.zeros_like(layout.lengths)  # the slot of each sequence's first token
        num_slots = 0
        for sequences, length in specs:
            indices, mask = layout.padded_indices(sequences, length)
            token_indices.append(indices)
            is_filled.append(mask & (layout.lengths[sequences, None] > 0))
            first_slots[sequences] = num_slots + length * torch.arange(len(indices), device=indices.device)
            num_slots += indices.numel()
        return Padding(
            token_indices=token_indices,
            is_filled=is_filled,
            slot_indices=first_slots[layout.sequence_indices] + layout.positions,
            token_mask=None if layout.is_exact else layout.mask,
        )

    def pad(self, x: Tensor) -> list[Tensor]:
        """Pad x (N, ...) into one tensor (n, L, ...) for each bucket. No gradient flows back from unfilled slots."""
        if x.is_cpu and x.dtype == torch.bfloat16:
            x = x.float()  # attention on a CPU is four times slower in bf16
        padded = _InvertibleGather.apply(x, _concat_slots(self.token_indices), self.slot_indices, self.token_mask)
        buckets = padded.split([indices.numel() for indices in self.token_indices])
        return [bucket.unflatten(0, indices.shape) for bucket, indices in zip(buckets, self.token_indices, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        """Pack the buckets into one tensor (N, ...), which undoes `pad`."""
        return _InvertibleGather.apply(
            _concat_slots(buckets), self.slot_indices, _concat_slots(self.token_indices), _concat_slots(self.is_filled)
        )

    def remove_prefixes(self, layout: Layout) -> "Padding":
        """Convert a padding of sequences with prefixes into a padding of the same sequences without them.

        `layout` is the layout without prefixes. Every token keeps its slot, and the prefixes' slots become unfilled.
        """
        # For each token of the layout with prefixes, find its index in the layout without. A prefix gets -1.
        indices = torch.arange(layout.num_tokens, device=self.slot_indices.device)
        new_indices, _ = layout.add_prefixes(indices, indices.new_full((layout.num_sequences,), -1))
        token_indices = [new_indices[old_indices] for old_indices in self.token_indices]
        return Padding(
            token_indices=[indices.clamp(min=0) for indices in token_indices],
            is_filled=[filled & (indices >= 0) for filled, indices in zip(self.is_filled, token_indices, strict=True)],
            slot_indices=layout.remove_prefixes(self.slot_indices),
            token_mask=None if self.token_mask is None else layout.mask,
        )


@dataclass(frozen=True)
class Buckets:
    """The paddings of the queries and the keys, which put both sides of a sample in the same row of the same bucket."""

    queries: Padding
    keys: Padding
    attention_masks: list[Tensor]
    """For each bucket, which keys each query may attend to, (n, query length or 1, key length).

    Every query may attend to at least one key, so no softmax is NaN.
    """

    @staticmethod
    def from_layouts(query_layout: Layout, key_layout: Layout, bins: Bins | None = None) -> "Buckets":
        if bins:
            return Buckets._from_bins(query_layout, key_layout, bins)
        query_specs, key_specs = _group_by_length(query_layout, key_layout)
        attention_masks = []
        for sequences, length in key_specs:
            _, key_mask = key_layout.padded_indices(sequences, length)
            attention_masks.append(key_mask[:, None])
        return Buckets(
            queries=Padding.from_layout(query_layout, query_specs),
            keys=Padding.from_layout(key_layout, key_specs),
            attention_masks=attention_masks,
        )

    @staticmethod
    def _from_bins(query_layout: Layout, key_layout: Layout, bins: Bins) -> "Buckets":
        """Make a single bucket with one row for each bin, and a mask that keeps the samples in a bin apart."""

        def pad_into_bins(layout: Layout) -> Padding:
            bin_lengths = layout.lengths.new_zeros(bins.num_bins).index_add(0, bins.bin_indices, layout.lengths)
            bin_layout = Layout.from_lengths(bin_lengths, layout.num_tokens, layout.max_length)
            return Padding.from_layout(bin_layout, [_single_bucket(bin_layout)])

        queries = pad_into_bins(query_layout)
        keys = pad_into_bins(key_layout)
        query_samples = query_layout.sequence_indices[queries.token_indices[0]]
        key_samples = key_layout.sequence_indices[keys.token_indices[0]]
        is_key_of_sample = (query_samples[:, :, None] == key_samples[:, None]) & keys.is_filled[0][:, None]
        is_padding_query = ~queries.is_filled[0][:, :, None]  # such a query attends to all keys, to avoid a NaN
        return Buckets(queries, keys, [is_key_of_sample | is_padding_query])


def _group_by_length(query_layout: Layout, key_layout: Layout) -> tuple[list[_BucketSpec], list[_BucketSpec]]:
    """Group the samples into buckets, and return the buckets' specs for the queries and for the keys.

    Samples share a bucket if their lengths round up to the same power of two. The lengths of a static layout are not
    known on the host, so it gets a single bucket.
    """
    query_lengths = query_layout.host_lengths
    key_lengths = key_layout.host_lengths
    if query_lengths is None or key_lengths is None:
        return [_single_bucket(query_layout)], [_single_bucket(key_layout)]

    multiple = 1 if query_layout.lengths.is_cpu else _GPU_LENGTH_MULTIPLE

    def padded_length(lengths: np.ndarray) -> int:
        longest = int(lengths.max())
        return longest + (-longest % multiple)

    log2_lengths = np.ceil(np.log2(np.maximum(query_lengths, key_lengths).clip(min=_SMALLEST_BUCKET_LENGTH)))
    has_queries = query_lengths > 0
    query_specs = []
    key_specs = []
    for log2_length in np.unique(log2_lengths[has_queries]):
        members = np.flatnonzero(has_queries & (log2_lengths == log2_length))
        sequences = to_device(members, query_layout.lengths.device)
        query_specs.append(_BucketSpec(sequences, padded_length(query_lengths[members])))
        key_specs.append(_BucketSpec(sequences, padded_length(key_lengths[members])))
    return query_specs, key_specs


def _single_bucket(layout: Layout) -> _BucketSpec:
    return _BucketSpec(sequences=slice(None), length=layout.max_length)


def _concat_slots(buckets: list[Tensor]) -> Tensor:
    """Flatten each bucket (n, L, ...) to (n * L, ...), and concatenate them. A single bucket is not copied."""
    if len(buckets) == 1:
        return buckets[0].flatten(0, 1)
    return torch.cat([bucket.flatten(0, 1) for bucket in buckets])


class _InvertibleGather(torch.autograd.Function):
    """Compute `x[indices]` with a backward pass that is also a gather.

    The gradient of `x[i]` is the gradient of the output at `inverse_indices[i]`, or zero where `mask[i]` is False.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, inverse_indices: Tensor, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse_indices, mask)
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse_indices, mask = ctx.saved_tensors
        grad = grad.index_select(0, inverse_indices)
        if mask is not None:
            grad = grad.mul_(expand_mask_dims(mask, grad))
        return grad, None, None, None
