"""All the weights end to end in one vector, which is what DeepSpeed is given and cuts into shards."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from semdec.models.joint import ParameterGroup

ALIGNMENT = 64  # a weight that starts anywhere else misses the fast product kernels


class FlatParameters:
    """Where each parameter lies in the vector, group after group. The ranks get equal shards."""

    def __init__(self, groups: Sequence[ParameterGroup], ranks: int) -> None:
        self.offsets: dict[str, tuple[int, torch.Size]] = {}
        self.groups: list[tuple[int, int, ParameterGroup]] = []
        """Each with its start and its end."""
        self.parameters = [parameter for group in groups for parameter in group.parameters.values()]
        end = 0
        for group in groups:
            start = end
            for name, parameter in group.parameters.items():
                self.offsets[name] = end, parameter.shape
                end += _round_up(parameter.numel(), ALIGNMENT)
            self.groups.append((start, end, group))
        self.size = _round_up(end, ALIGNMENT * ranks)

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """The vector, from a tensor for each of `offsets`, in their order. Zeros fill the gaps."""
        parts, ends = [], [*(start for start, _ in self.offsets.values()), self.size][1:]
        for tensor, (start, shape), end in zip(tensors, self.offsets.values(), ends, strict=True):
            gap = end - start - shape.numel()
            parts += [tensor.flatten(), tensor.new_zeros(gap)] if gap else [tensor.flatten()]
        return torch.cat(parts)

    def view(self, vector: Tensor, parameter: Tensor) -> Tensor:
        start, shape = next(
            at for at, own in zip(self.offsets.values(), self.parameters, strict=True) if own is parameter
        )
        return vector[start : start + shape.numel()].view(shape)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of it, by name."""
        return {
            name: vector[start : start + shape.numel()].view(shape) for name, (start, shape) in self.offsets.items()
        }


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
