"""The learning rate, and AdamW on one rank's shard of all the weights, which lie end to end in one vector."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from semdec.config import TrainConfig
from semdec.models.joint import ParameterGroup
from semdec.saved.checkpoint import MOMENTS
from semdec.world import World

_ALIGNMENT = 64  # a weight that starts anywhere else misses the fast product kernels


def learning_rate(step: int, steps: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly over the last fifth. Steps count from 1, and none has a rate of 0."""
    return train.lr * min(step / max(1, train.warmup_steps), 1, (steps + 1 - step) / (steps // 5 + 1))


class Flat:
    """Where each parameter lies in the vector, group after group. The ranks get equal shards."""

    def __init__(self, groups: Sequence[ParameterGroup], ranks: int) -> None:
        self.places: dict[str, tuple[int, torch.Size]] = {}
        self.groups: list[tuple[int, int, float]] = []
        """Each one's start, end and multiplier of the learning rate."""
        end = 0
        for group in groups:
            start = end
            for name, parameter in group.parameters.items():
                self.places[name] = end, parameter.shape
                end += _round_up(parameter.numel(), _ALIGNMENT)
            self.groups.append((start, end, group.lr_multiplier))
        self.size = _round_up(end, _ALIGNMENT * ranks)

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """The vector, from a tensor for each of `places`, in their order. Zeros fill the gaps."""
        parts, ends = [], [*(start for start, _ in self.places.values()), self.size][1:]
        for tensor, (start, shape), end in zip(tensors, self.places.values(), ends, strict=True):
            gap = end - start - shape.numel()
            parts += [tensor.flatten(), tensor.new_zeros(gap)] if gap else [tensor.flatten()]
        return torch.cat(parts)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of it, by name."""
        return {name: vector[start : start + shape.numel()].view(shape) for name, (start, shape) in self.places.items()}


class ShardedAdamW(torch.optim.Optimizer):
    """Clips by the global norm and skips a step that is not finite. Both are decided on the device, with no wait.

    ZeRO replaces the vector that it is given with this rank's fp32 shard of it.
    """

    def __init__(self, vector: Tensor, flat: Flat, train: TrainConfig, world: World) -> None:
        super().__init__([vector], {"lr": 0.0})
        self._train, self._world, size = train, world, flat.size // world.size
        self.moments = {key: torch.zeros(size, device=world.device) for key in MOMENTS}
        first = world.rank * size
        rates = [(slice(max(start - first, 0), min(end - first, size)), share) for start, end, share in flat.groups]
        self._rates = [(part, share) for part, share in rates if part.start < part.stop]
        self.updates = torch.zeros(len(self._rates), device=world.device)
        self.grad_norm = torch.zeros(())

    @property
    def shard(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        grad, clip = self.shard.grad, self._train.max_grad_norm
        assert grad is not None
        # In two stages, because a CPU adds up one long norm in sequence, and loses digits.
        squares = torch.linalg.vector_norm(grad.view(-1, _ALIGNMENT), dim=1).square_().sum()
        self.grad_norm = self._world.sum(squares).sqrt_()
        excess = ((self.grad_norm + 1e-6) / clip).clamp_(min=1) if clip else None
        skip = (~self.grad_norm.isfinite()).float()
        for (part, share), updates in zip(self._rates, self.updates, strict=True):
            weights, grads, means, variances = ([x[part]] for x in (self.shard, grad, *self.moments.values()))
            adamw(
                *(weights, grads, means, variances, [], [updates]),
                lr=self.param_groups[0]["lr"] * share,
                weight_decay=self._train.weight_decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                fused=True,
                grad_scale=excess,
                found_inf=skip,
            )


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
