"""The layout of all trainable parameters in one flat vector, which is the only parameter that DeepSpeed sees."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from semdec.models.joint import ParameterGroup

ALIGNMENT = 64
"""Every parameter starts at a multiple of this many elements, which the fast matmul kernels require."""


class ParameterSpan(NamedTuple):
    """The location of one parameter in the flat vector."""

    start: int
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel()

    def view(self, vector: Tensor) -> Tensor:
        return vector[self.start : self.stop].view(self.shape)


class GroupSpan(NamedTuple):
    """The location of one parameter group in the flat vector, including its padding."""

    start: int
    stop: int
    group: ParameterGroup


class FlatParameters:
    """A `FlatParameters` records where each parameter lies in the flat vector. It does not hold the vector itself.

    The groups follow each other in order. The end is padded so that every rank gets a partition of the same size.
    """

    def __init__(self, groups: Sequence[ParameterGroup], world_size: int) -> None:
        self.parameters = [parameter for group in groups for parameter in group.parameters.values()]
        self.spans: dict[str, ParameterSpan] = {}
        """The location of each parameter by name, in the order of `parameters`."""
        self.groups: list[GroupSpan] = []
        offset = 0
        for group in groups:
            group_start = offset
            for name, parameter in group.parameters.items():
                self.spans[name] = ParameterSpan(offset, parameter.shape)
                offset += _round_up(parameter.numel(), ALIGNMENT)
            self.groups.append(GroupSpan(group_start, offset, group))
        self.size = _round_up(offset, ALIGNMENT * world_size)
        self.partition_size = self.size // world_size

        spans = list(self.spans.values())
        next_starts = [span.start for span in spans[1:]] + [self.size]
        self._paddings = [next_start - span.stop for span, next_start in zip(spans, next_starts, strict=True)]
        """The number of unused elements after each parameter."""

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """Concatenate one tensor per parameter, in the order of `parameters`, into a zero-padded flat vector."""
        pieces = []
        for tensor, padding in zip(tensors, self._paddings, strict=True):
            pieces.append(tensor.flatten())
            if padding:
                pieces.append(tensor.new_zeros(padding))
        return torch.cat(pieces)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Return a view of a flat vector for each parameter, by name."""
        return {name: span.view(vector) for name, span in self.spans.items()}

    def view(self, vector: Tensor, parameter: Tensor) -> Tensor:
        """Return the view of a flat vector that corresponds to `parameter`."""
        for candidate, span in zip(self.parameters, self.spans.values(), strict=True):
            if candidate is parameter:
                return span.view(vector)
        raise ValueError("the parameter is not in the flat vector")


def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
