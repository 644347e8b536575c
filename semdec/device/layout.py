"""Packed sequences: many sequences concatenated along the first dimension of one tensor.

Shapes use B for the number of sequences, and N for the number of tokens in the packed tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device


@dataclass(frozen=True)
class Layout:
    """A `Layout` records where each sequence lies in a packed tensor. It is computed on the device from the lengths.

    An exact layout has no padding. A static layout has shapes that do not depend on the lengths, as CUDA graphs
    require, so it may end in empty sequences and in padding tokens. A padding token has the sequence index and the
    position of the very first token, which keeps everything that is computed from it finite.
    """

    lengths: Tensor
    """The length of each sequence, (B,)."""
    offsets: Tensor
    """The offset at which each sequence starts, followed by the offset at which the last one ends, (B + 1,)."""
    sequence_indices: Tensor
    """The index of each token's sequence, (N,)."""
    positions: Tensor
    """The position of each token within its sequence, (N,)."""
    mask: Tensor
    """The padding mask, which is True at real tokens, (N,)."""
    max_length: int
    """An upper bound on the lengths."""
    host_lengths: np.ndarray | None
    """A copy of the lengths on the host. A static layout has None."""

    @staticmethod
    def from_lengths(
        lengths: Tensor, num_tokens: int, max_length: int, host_lengths: np.ndarray | None = None
    ) -> "Layout":
        """Lay out sequences of these lengths in `num_tokens` tokens. Without `host_lengths` the layout is static."""
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        token_indices = torch.arange(num_tokens, device=lengths.device)
        mask = token_indices < offsets[-1]
        sequence_indices = torch.searchsorted(lengths.cumsum(0), token_indices, right=True) * mask
        positions = (token_indices - offsets[sequence_indices]) * mask
        return Layout(lengths, offsets, sequence_indices, positions, mask, max_length, host_lengths)

    @staticmethod
    def exact(lengths: np.ndarray, device: torch.device) -> "Layout":
        """Lay out sequences of these lengths with no padding."""
        lengths = lengths.astype(np.int64)
        return Layout.from_lengths(
            to_device(lengths, device), int(lengths.sum()), int(lengths.max()), host_lengths=lengths
        )

    @property
    def is_exact(self) -> bool:
        return self.host_lengths is not None

    @property
    def num_sequences(self) -> int:
        return self.lengths.shape[0]

    @property
    def num_tokens(self) -> int:
        """The number of tokens, including padding."""
        return self.sequence_indices.shape[0]

    def with_uniform_length(self, length: int) -> "Layout":
        """Return a layout with as many sequences, all of this length. In a static layout, empty ones stay empty."""
        if self.is_exact:
            return Layout.exact(np.full(self.num_sequences, length), self.lengths.device)
        return Layout.from_lengths(length * self.lengths.sign(), length * self.num_sequences, length)

    def with_stride(self, stride: int) -> "Layout":
        """Return the layout that has one token for each `stride` tokens of a sequence, and one for any left over."""
        if self.host_lengths is not None:
            return Layout.exact(-(-self.host_lengths // stride), self.lengths.device)
        num_tokens = self.num_tokens // stride + self.num_sequences
        return Layout.from_lengths(-(-self.lengths // stride), num_tokens, -(-self.max_length // stride))

    def select(self, sequences: np.ndarray) -> tuple[Tensor, "Layout"]:
        """Return the token indices that gather these sequences of an exact layout, and the layout of the result."""
        assert self.host_lengths is not None
        layout = Layout.exact(self.host_lengths[sequences], self.lengths.device)
        starts = self.offsets[to_device(sequences, self.lengths.device)]
        return starts[layout.sequence_indices] + layout.positions, layout

    def add_prefixes(self, x: Tensor, prefixes: Tensor) -> tuple[Tensor, "Layout"]:
        """Insert one of `prefixes` (B, ...) before each sequence of x (N, ...). Return the result and its layout."""
        layout = self._with_prefixes()
        # Both are indices into the concatenation of x and the prefixes.
        token_indices = self.offsets[layout.sequence_indices] + layout.positions - 1
        prefix_indices = self.num_tokens + layout.sequence_indices
        indices = torch.where(layout.positions > 0, token_indices, prefix_indices)
        return torch.cat([x, prefixes]).index_select(0, indices), layout

    def remove_prefixes(self, x: Tensor) -> Tensor:
        """Undo `add_prefixes`. Call it on the original layout, which does not have the prefixes."""
        return x.index_select(0, self.offsets[self.sequence_indices] + self.sequence_indices + self.positions + 1)

    def _with_prefixes(self) -> "Layout":
        """Return the layout in which each sequence is one token longer. In a static layout, empty ones stay empty."""
        if self.host_lengths is not None:
            return Layout.exact(self.host_lengths + 1, self.lengths.device)
        return Layout.from_lengths(
            self.lengths + self.lengths.sign(), self.num_tokens + self.num_sequences, self.max_length + 1
        )

    def zero_padding(self, x: Tensor) -> Tensor:
        """Return x (N, ...) with zeros at the padding tokens, even where they held NaN."""
        if self.is_exact:
            return x
        return torch.where(expand_mask_dims(self.mask, x), x, 0)

    def sums(self, x: Tensor) -> Tensor:
        """Sum x (N, ...) over the tokens of each sequence, giving (B, ...) in fp32."""
        zeros = x.new_zeros((self.num_sequences, *x.shape[1:]), dtype=torch.float32)
        return zeros.index_add(0, self.sequence_indices, self.zero_padding(x).float())

    def padded_indices(self, sequences: Tensor | slice, length: int) -> tuple[Tensor, Tensor]:
        """Return the token indices (n, length) that gather n `sequences` into a right-padded batch, and its mask.

        The padding repeats a real token, so it is never NaN. For the same reason, the mask of an empty sequence is True
        at its first element.
        """
        positions = torch.arange(length, device=self.lengths.device)
        lengths = self.lengths[sequences, None].clamp(min=1)
        starts = self.offsets[:-1][sequences, None]
        indices = starts + torch.minimum(positions, lengths - 1)
        return indices.clamp(max=self.num_tokens - 1), positions < lengths


def pack_arrays(sequences: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Layout]:
    """Concatenate sequences on the device, and return them with their layout."""
    lengths = np.array([len(sequence) for sequence in sequences])
    return to_device(np.concatenate(sequences), device), Layout.exact(lengths, device)


def pack_padded(padded: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Layout]:
    """Pack a padded batch (B, L, ...), keeping the tokens where `mask` (B, L) is true. Return them and their layout."""
    if mask is None:
        return padded.flatten(0, 1), Layout.exact(np.full(len(padded), padded.shape[1]), padded.device)
    mask = mask.bool()
    return padded[mask], Layout.exact(mask.sum(1).cpu().numpy(), padded.device)


def expand_mask_dims(mask: Tensor, x: Tensor) -> Tensor:
    """View a mask (N,) as (N, 1, ..., 1), so that it broadcasts against x (N, ...)."""
    trailing_dims = [1] * (x.dim() - 1)
    return mask.view(-1, *trailing_dims)


def windows(values: Tensor, starts: Tensor, width: int) -> Tensor:
    """Gather `values[start : start + width]` from a vector for each of `starts`, giving (len(starts), width)."""
    if torch.compiler.is_compiling():
        return values[starts[:, None] + torch.arange(width, device=values.device)]
    return values.unfold(0, width, 1).index_select(0, starts)  # this way needs no index for each element
