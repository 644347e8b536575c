"""Sequences of different lengths, end to end in one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait for the GPU."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def slots_of(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The packed row behind each slot of a padded (B, L) batch, and which slots are real.

    A slot of padding repeats its sequence's last row, so it needs no pad id and is never NaN.
    """
    columns = np.arange(lengths.max())
    return starts[:, None] + np.minimum(columns, lengths[:, None] - 1), columns < lengths[:, None]


@dataclass(frozen=True)
class Packed:
    values: Tensor
    """(N, ...), where N is the sum of the lengths."""
    lengths: np.ndarray
    """(B,). They stay on the host, so that no shape has to be read back from a GPU."""

    @staticmethod
    def of(arrays: Sequence[np.ndarray]) -> "Packed":
        return Packed(torch.from_numpy(np.concatenate(arrays)), np.array([len(array) for array in arrays]))

    @staticmethod
    def singles(rows: Tensor) -> "Packed":
        """Each row as a sequence of one."""
        return Packed(rows, np.ones(len(rows), int))

    @staticmethod
    def from_padded(padded: Tensor, mask: Tensor | None = None) -> "Packed":
        if mask is None:
            return Packed(padded.flatten(0, 1), np.full(len(padded), padded.shape[1]))
        return Packed(padded[mask.bool()], mask.bool().sum(1).cpu().numpy())

    def __len__(self) -> int:
        return len(self.lengths)

    def like(self, values: Tensor) -> "Packed":
        return Packed(values, self.lengths)

    def positions(self) -> Tensor:
        """(N,): each row's position in its sequence."""
        return self._here(np.arange(len(self.values)) - np.repeat(starts_of(self.lengths), self.lengths))

    def owners(self) -> Tensor:
        """(N,): each row's sequence."""
        return self._here(np.repeat(np.arange(len(self)), self.lengths))

    def padded(self) -> tuple[Tensor, Tensor]:
        """(B, L, ...) with the padding on the right, and the (B, L) mask of real slots."""
        slots, real = slots_of(starts_of(self.lengths), self.lengths)
        return self.values[self._here(slots)], self._here(real)

    def sums(self) -> Tensor:
        """(B, ...): each sequence's sum, in fp32."""
        zeros = self.values.new_zeros((len(self), *self.values.shape[1:]), dtype=torch.float32)
        return zeros.index_add(0, self.owners(), self.values.float())

    def means(self) -> Tensor:
        """(B, D): each sequence's mean, in fp32."""
        return self.sums() / self._here(self.lengths.clip(min=1))[:, None]

    def prepend(self, firsts: Tensor) -> "Packed":
        """Put one of the (B, D) rows in front of each sequence."""
        count = len(self.values)
        order = np.insert(np.arange(count), starts_of(self.lengths), count + np.arange(len(self)))
        return Packed(torch.cat([self.values, firsts]).index_select(0, self._here(order)), self.lengths + 1)

    def drop_first(self) -> "Packed":
        kept = np.delete(np.arange(len(self.values)), starts_of(self.lengths))
        return Packed(self.values.index_select(0, self._here(kept)), self.lengths - 1)

    def _here(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.values.device)
