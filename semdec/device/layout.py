"""Where each sequence lies in packed rows. The device works that out from the lengths."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device


@dataclass(frozen=True)
class Layout:
    """B sequences, end to end in N rows.

    An exact one has no other rows. A fixed one has sizes that do not depend on the lengths, so its last sequences may
    be empty and its last rows padding. Those stand for the first row, which keeps all that they compute finite.
    """

    lengths: Tensor
    """(B,)"""
    bounds: Tensor
    """(B + 1,): where each sequence starts, and where the last one ends."""
    owners: Tensor
    """(N,): each row's sequence,"""
    positions: Tensor
    """its position in that,"""
    real: Tensor
    """and whether it is no padding."""
    longest: int
    """No sequence is longer."""
    on_host: np.ndarray | None
    """The lengths of an exact one."""

    @staticmethod
    def of(lengths: Tensor, rows: int, longest: int, on_host: np.ndarray | None = None) -> "Layout":
        bounds, numbers = F.pad(lengths.cumsum(0), (1, 0)), torch.arange(rows, device=lengths.device)
        real = numbers < bounds[-1]
        owners = torch.searchsorted(lengths.cumsum(0), numbers, right=True) * real
        return Layout(lengths, bounds, owners, (numbers - bounds[owners]) * real, real, longest, on_host)

    @staticmethod
    def exact(lengths: np.ndarray, device: torch.device) -> "Layout":
        lengths = lengths.astype(np.int64)
        return Layout.of(to_device(lengths, device), int(lengths.sum()), int(lengths.max()), lengths)

    @property
    def count(self) -> int:
        return self.lengths.shape[0]

    @property
    def rows(self) -> int:
        return self.owners.shape[0]

    def each(self, length: int) -> "Layout":
        """As many sequences, all of this length."""
        if self.on_host is not None:
            return Layout.exact(np.full(self.count, length), self.lengths.device)
        return Layout.of(length * self.lengths.sign(), length * self.count, length)

    def with_prefixes(self) -> "Layout":
        """The same with one more row in front of each sequence."""
        if self.on_host is not None:
            return Layout.exact(self.on_host + 1, self.lengths.device)
        return Layout.of(self.lengths + self.lengths.sign(), self.rows + self.count, self.longest + 1)

    def prefixed(self, x: Tensor, prefixes: Tensor) -> tuple[Tensor, "Layout"]:
        """Rows (N, ...) with each sequence's prefix (B, ...) in front of it."""
        both = self.with_prefixes()
        order = torch.where(both.positions > 0, self.bounds[both.owners] + both.positions - 1, self.rows + both.owners)
        return torch.cat([x, prefixes]).index_select(0, order), both

    def without_prefixes(self, x: Tensor) -> Tensor:
        """The inverse of `prefixed`."""
        return x.index_select(0, self.bounds[self.owners] + self.owners + self.positions + 1)

    def masked(self, x: Tensor) -> Tensor:
        """(N, ...) with zeros for the padding, whatever stood there."""
        return x if self.on_host is not None else torch.where(self.real.view(-1, *[1] * (x.dim() - 1)), x, 0)

    def sums(self, x: Tensor) -> Tensor:
        """(B, ...): each sequence's sum, in fp32."""
        zeros = x.new_zeros((self.count, *x.shape[1:]), dtype=torch.float32)
        return zeros.index_add(0, self.owners, self.masked(x).float())

    def slots(self, sequences: Tensor | slice, longest: int) -> tuple[Tensor, Tensor]:
        """The row behind each slot of a padded batch (n, longest) of these sequences, and which slots are real.

        A slot of padding repeats a row, so it is never NaN. An empty sequence has one real slot for the same reason.
        """
        columns, lengths = torch.arange(longest, device=self.lengths.device), self.lengths[sequences, None].clamp(min=1)
        rows = self.bounds[:-1][sequences, None] + torch.minimum(columns, lengths - 1)
        return rows.clamp(max=self.rows - 1), columns < lengths

    def padded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(B, longest, ...) with the padding on the right, and the mask of real slots."""
        slots, real = self.slots(slice(None), self.longest)
        return x[slots], real


def unpadded(padded: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Layout]:
    """The real rows of a batch (B, L, ...)."""
    if mask is None:
        return padded.flatten(0, 1), Layout.exact(np.full(len(padded), padded.shape[1]), padded.device)
    return padded[mask.bool()], Layout.exact(mask.bool().sum(1).cpu().numpy(), padded.device)


def windows(values: Tensor, starts: Tensor, width: int) -> Tensor:
    """(N, width): the stretch of a vector from each of these starts."""
    if torch.compiler.is_compiling():
        return values[starts[:, None] + torch.arange(width, device=values.device)]
    return values.unfold(0, width, 1).index_select(0, starts)  # which needs no index for each element
