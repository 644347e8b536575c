"""Sequences of different lengths, end to end in one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait for the GPU."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same nest of dataclasses and tuples, with each tensor changed."""
    if isinstance(value, tuple):
        return tuple(map_tensors(change, item) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: map_tensors(change, item) for name, item in vars(value).items()})
    return change(value) if isinstance(value, Tensor) else value


def moved(value: T, device: torch.device) -> T:
    return map_tensors(lambda tensor: to_device(tensor, device), value)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def positions_of(lengths: np.ndarray) -> np.ndarray:
    """(N,): each row's position in its sequence."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """(N,): each row's sequence."""
    return np.repeat(np.arange(len(lengths)), lengths)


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

    def owners(self) -> Tensor:
        return self._here(owners_of(self.lengths))

    def padded(self) -> tuple[Tensor, Tensor]:
        """(B, L, ...) with the padding on the right, and the (B, L) mask of real slots."""
        slots, real = slots_of(starts_of(self.lengths), self.lengths)
        return self.values[self._here(slots)], self._here(real)

    def sums(self) -> Tensor:
        """(B, ...): each sequence's sum, in fp32."""
        zeros = self.values.new_zeros((len(self), *self.values.shape[1:]), dtype=torch.float32)
        return zeros.index_add(0, self.owners(), self.values.float())

    def _here(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.values.device)
